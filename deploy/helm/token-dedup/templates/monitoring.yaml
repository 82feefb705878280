{{- define "dedup.monitoringMetadata" -}}
name: {{ .Release.Name }}-gateway
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (deepCopy .Values.monitoring.labels) (include "dedup.labels" (list . "gateway") | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "dedup.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dedup.labels" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ .Release.Name }}-admin, key: key}
      relabelings:
        # The alerts find their targets by the start of this name.
        - {action: replace, targetLabel: job, replacement: token-dedup/{{ .Release.Namespace }}/{{ .Release.Name }}}
        # A pod's name outlasts its address.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "dedup.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
