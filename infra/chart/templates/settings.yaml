{{- $peers := list }}
{{- range $index := until (int .Values.replicas) }}
{{- $peers = append $peers (printf "%s-%d.%s.%s.svc.%s:2101" $.Release.Name $index $.Release.Name $.Release.Namespace $.Values.clusterDomain) }}
{{- end }}
{{- $chartEnv := dict
  "AFTERWORD_PEERS" (join "," $peers)
  "AFTERWORD_STATE_DIR" (printf "/var/lib/afterword/%s" .Values.state.directory)
  "AFTERWORD_HTTP_ADDRESS" "0.0.0.0:9464" }}
{{- if hasKey .Values.files "afterword.toml" }}
{{- $_ := set $chartEnv "AFTERWORD_CONFIG" "/etc/afterword/afterword.toml" }}
{{- end }}
{{- if or .Values.judgeKey.secretManager .Values.judgeKey.secretName }}
{{- $_ := set $chartEnv "AFTERWORD_JUDGE_KEY_FILE" "/var/run/secrets/afterword/api-key" }}
{{- else if eq (default "anthropic" .Values.env.AFTERWORD_JUDGE_PROVIDER) "anthropic" }}
{{- fail "set judgeKey.secretManager or judgeKey.secretName, or env.AFTERWORD_JUDGE_PROVIDER=offline or vertex" }}
{{- end }}
{{- range $name, $_ := .Values.env }}
{{- if or (hasKey $chartEnv $name) (eq $name "AFTERWORD_PROCESS_INDEX") }}
{{- fail (printf "env.%s is set by the chart: remove it" $name) }}
{{- else if eq $name "AFTERWORD_CONSOLE_TOKEN" }}
{{- fail "env is not secret: remove env.AFTERWORD_CONSOLE_TOKEN and set console.tokenSecret" }}
{{- else if eq $name "ANTHROPIC_API_KEY" }}
{{- fail "env is not secret: remove env.ANTHROPIC_API_KEY and set judgeKey" }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "afterword.metadata" . | nindent 2 }}
data:
  {{- range $name, $value := merge $chartEnv .Values.env }}
  {{- /* Numbers are encoded as JSON, because Helm would format 2592000 as 2.592e+06. */}}
  {{ $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
