{{- /* The name differs from the service's, so that the service's selectors and network policy do not match these pods. */}}
{{- define "console.labels" -}}
app.kubernetes.io/name: afterword-console
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "console.metadata" -}}
name: {{ printf "%s-console" .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "console.labels" . | nindent 2 }}
{{- end }}

{{- /* The pod spec that the console and the harvest job share. It ends inside the container spec, which each caller extends. */}}
{{- define "console.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - name: store
    persistentVolumeClaim: { claimName: {{ printf "%s-console" .Release.Name | quote }} }
  - { name: tmp, emptyDir: {} }
containers:
  - name: afterword
    image: {{ .Values.image | quote }}
    resources: {{ toJson .Values.console.resources }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      - { name: store, mountPath: /var/lib/afterword }
      - { name: tmp, mountPath: /tmp }
{{- end }}
