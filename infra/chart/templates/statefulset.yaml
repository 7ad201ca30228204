{{- $key := .Values.judgeKey }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "afterword.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ .Release.Name | quote }}
  # The dataflow runs only once every process has started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "afterword.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "afterword.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum | quote }}
        # The service reloads afterword.toml without a restart.
        checksum/files: {{ toJson (omit .Values.files "afterword.toml") | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The service's drain times out after 18 s. `sleep`, as PID 1, ignores SIGTERM.
      terminationGracePeriodSeconds: {{ .Values.paused | ternary 1 30 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: afterword
          image: {{ required "set image to the one that you built from the Dockerfile" .Values.image | quote }}
          command: {{ .Values.paused | ternary "[sleep, infinity]" "[afterword, run]" }}
          envFrom:
            - configMapRef: { name: {{ .Release.Name | quote }} }
          env:
            - name: AFTERWORD_PROCESS_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
          ports:
            - { name: http, containerPort: 9464 }
            - { name: cluster, containerPort: 2101 }
          {{- if not .Values.paused }}
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          # A pod is ready before its peers connect. Otherwise a rollout would block on the first pod.
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
          {{- end }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/afterword }
            {{- if or $key.secretManager $key.secretName }}
            - { name: judge-key, mountPath: /var/run/secrets/afterword, readOnly: true }
            {{- end }}
            {{- if .Values.files }}
            - { name: files, mountPath: /etc/afterword, readOnly: true }
            {{- end }}
      volumes:
        {{- if .Values.files }}
        - name: files
          configMap: { name: {{ printf "%s-files" .Release.Name | quote }} }
        {{- end }}
        {{- if $key.secretName }}
        - name: judge-key
          secret: { secretName: {{ quote $key.secretName }} }
        {{- else if $key.secretManager }}
        - name: judge-key
          csi:
            driver: secrets-store-gke.csi.k8s.io
            readOnly: true
            volumeAttributes: { secretProviderClass: {{ .Release.Name | quote }} }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.state.size }} }
