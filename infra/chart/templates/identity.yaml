# Terraform grants IAM roles to this service account, identified by the release's name and namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "afterword.metadata" . | nindent 2 }}
{{- if and .Values.judgeKey.secretManager (not .Values.judgeKey.secretName) }}
---
apiVersion: secrets-store.csi.x-k8s.io/v1
kind: SecretProviderClass
metadata: {{- include "afterword.metadata" . | nindent 2 }}
spec:
  provider: gke
  parameters:
    secrets: |
      - resourceName: {{ quote .Values.judgeKey.secretManager }}
        path: api-key
{{- end }}
