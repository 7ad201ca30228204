{{- if .Values.podMonitoring }}
# This object's name becomes the label `job`, which the alert rules select on.
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata: {{- include "afterword.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "afterword.labels" . | nindent 6 }}
  endpoints:
    - { port: http, path: /metrics, interval: 30s }
{{- end }}
