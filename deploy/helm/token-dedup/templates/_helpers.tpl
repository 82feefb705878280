{{/* The labels of a component. Takes (list $ COMPONENT). They are selectors too, so none changes with a version. */}}
{{- define "dedup.labels" -}}
app.kubernetes.io/name: token-dedup
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The name and labels of a component's objects. Takes (list $ COMPONENT). */}}
{{- define "dedup.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "dedup.labels" . | nindent 2 }}
{{- end }}

{{/* What every pod has, which meets the Pod Security Standard `restricted`. Takes (list $ USER GROUP). */}}
{{- define "dedup.pod" -}}
# Or a Service named `dedup` or `vllm` would set DEDUP_PORT or VLLM_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 1 }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "dedup.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* A variable from the release's Secret. Takes (list $ VARIABLE KEY), and then "optional" if the key may be absent. */}}
{{- define "dedup.secret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ (first .).Release.Name }}-secrets, key: {{ index . 2 }}, optional: {{ eq (last .) "optional" }}}
{{- end }}

{{/* The variables that a gateway and a replica both need. */}}
{{- define "dedup.commonEnv" -}}
{{ include "dedup.secret" (list . "HF_TOKEN" "hf-token" "optional") }}
{{ if .Values.valkey.enabled -}}
{{ include "dedup.secret" (list . "VALKEY_PASSWORD" "valkey-password") }}
- name: DEDUP_SHARED_STATE
  value: redis://:$(VALKEY_PASSWORD)@{{ .Release.Name }}-valkey.{{ .Release.Namespace }}.svc:6379
{{- else -}}
{{ include "dedup.secret" (list . "DEDUP_SHARED_STATE" "shared-state-url") }}
{{- end }}
{{- end }}

{{/* A StatefulSet's claim. Takes (list NAME STORAGE). */}}
{{- define "dedup.claim" -}}
- metadata: {name: {{ first . }}}
  spec:
    accessModes: [ReadWriteOnce]
    {{- with (last .).className }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests: {storage: {{ (last .).size | quote }}}
{{- end }}

{{/* Lets a node's drain take one pod of a component at a time. Takes (list $ COMPONENT). */}}
{{- define "dedup.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "dedup.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "dedup.labels" . | nindent 6 }}
{{- end }}

{{/* The gateway's settings file. */}}
{{- define "dedup.settings" -}}
{{- $backends := list }}
{{- range until (int .Values.vllm.replicas) }}
  {{- $backends = append $backends (printf "http://%s-vllm-%d.%[1]s-vllm.%[3]s.svc:8000" $.Release.Name . $.Release.Namespace) }}
{{- end }}
{{- toToml (merge (dict "backends" $backends "db" "/data/dedup.db" "host" "0.0.0.0" "port" 8000) .Values.gateway.settings) }}
{{- end }}

{{/* vLLM's --kv-transfer-config. The connector must tokenise as the gateway does. */}}
{{- define "dedup.connector" -}}
{{- $options := merge (dict "db" "/var/lib/dedup/dedup.db") (deepCopy .Values.vllm.connector) (pick .Values.gateway.settings "tokenizer") }}
{{- toJson (dict "kv_connector" "DedupConnector" "kv_connector_module_path" "service.connector" "kv_role" "kv_both" "kv_connector_extra_config" $options) }}
{{- end }}
