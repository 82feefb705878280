{{- /* Refuses what values.schema.json could refuse only without saying why. It renders nothing. */}}

{{- $secret := printf "the Secret %s-secrets" .Release.Name }}
{{- range $setting, $key := dict "backend_key" "vllm-key" "proxy_key" "proxy-key" "shared_state" "shared-state-url" }}
  {{- if hasKey $.Values.gateway.settings $setting }}
    {{- fail (printf "gateway.settings.%s would be readable in a ConfigMap: put it in %s, as %s" $setting $secret $key) }}
  {{- end }}
{{- end }}

{{- range list "backends" "db" "host" "port" "model" }}
  {{- if hasKey $.Values.gateway.settings . }}
    {{- fail (printf "gateway.settings.%s is the chart's to set: remove it" .) }}
  {{- end }}
{{- end }}

{{- range .Values.vllm.args }}
  {{- $flag := splitList "=" . | first | replace "_" "-" }}
  {{- if has $flag (list "--api-key" "--hf-token") }}
    {{- fail (printf "%s would be readable in vLLM's arguments: put it in %s, as vllm-key or hf-token" $flag $secret) }}
  {{- else if has $flag (list "--host" "--port" "--model" "--kv-transfer-config" "--shutdown-timeout" "--middleware") }}
    {{- fail (printf "%s is the chart's to set: remove it from vllm.args" $flag) }}
  {{- end }}
{{- end }}

{{- if gt (len .Release.Name) 44 }}
  {{- fail "the release's name may have at most 44 characters, or its pods' labels would be too long" }}
{{- end }}
