{{- if .Values.console.tokenSecret }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "console.metadata" . | nindent 2 }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "console.metadata" . | nindent 2 }}
  # Labels and cases exist only on this volume, and cannot be regenerated.
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.state.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .Values.console.size }} }
---
apiVersion: v1
kind: Service
metadata: {{- include "console.metadata" . | nindent 2 }}
spec:
  selector: {{- include "console.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 8470, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "console.metadata" . | nindent 2 }}
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "console.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "console.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ printf "%s-console" .Release.Name | quote }}
      {{- include "console.pod" . | nindent 6 }}
          command: [afterword, console, /var/lib/afterword, --subscribe, --address, "0.0.0.0:8470"]
          envFrom:
            - configMapRef: { name: {{ .Release.Name | quote }} }
          env:
            - name: AFTERWORD_CONSOLE_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.console.tokenSecret }}, key: token }
            # `erase` writes a temporary copy of the whole database.
            - { name: SQLITE_TMPDIR, value: /var/lib/afterword }
          ports:
            - { name: http, containerPort: 8470 }
          readinessProbe:
            tcpSocket: { port: http }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ printf "%s-harvest" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "console.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.console.harvestSchedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 3600
      template:
        spec:
          restartPolicy: Never
          # The volume attaches to one node, and SQLite's locks work only within one node.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {{- include "console.labels" . | nindent 22 }}
          {{- include "console.pod" . | nindent 10 }}
              command: [afterword, harvest, /var/lib/afterword]
{{- end }}
