{{- $gateway := list . "gateway" }}
{{- $settings := include "dedup.settings" . }}
{{- $preStopSeconds := 5 -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dedup.metadata" $gateway | nindent 2 }}
data:
  dedup.toml: |
    {{- $settings | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "dedup.metadata" $gateway | nindent 2 }}
spec:
  selector:
    {{- include "dedup.labels" $gateway | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The gateways' files are the only lasting copies of the keys and chunks, so each gateway has a volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "dedup.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  serviceName: {{ .Release.Name }}-gateway
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "dedup.labels" $gateway | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "dedup.labels" $gateway | nindent 8 }}
      annotations:
        # Settings are read only at start, so a change must replace the pods.
        checksum/settings: {{ sha256sum $settings | quote }}
    spec:
      {{- include "dedup.pod" (list . 1000 1000) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $preStopSeconds .Values.gateway.settings.drain_seconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "dedup.labels" $gateway | nindent 14 }}
      containers:
        - name: gateway
          image: {{ required "set gateway.image to your build of the Dockerfile's target gateway" .Values.gateway.image | quote }}
          command: [dedup, serve]
          env:
            # Not a flag, so that `dedup tenant` and `dedup vocab` find the same file under `kubectl exec`.
            - {name: DEDUP_CONFIG, value: /etc/dedup/dedup.toml}
            {{- include "dedup.secret" (list . "DEDUP_BACKEND_KEY" "vllm-key") | nindent 12 }}
            {{- if .Values.gateway.settings.tenant_header }}
            {{- include "dedup.secret" (list . "DEDUP_PROXY_KEY" "proxy-key") | nindent 12 }}
            {{- end }}
            {{- include "dedup.commonEnv" . | nindent 12 }}
            {{- range .Values.gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the tokenizer is loaded and the replicas that are up have been probed.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /ready, which fails while no replica is up. A restart would not mend that.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # SIGTERM makes it refuse new requests, so the Service must have stopped sending them by then.
            preStop:
              sleep: {seconds: {{ $preStopSeconds }}}
          resources: {{ toJson .Values.gateway.resources }}
          securityContext:
            {{- include "dedup.unprivileged" . | nindent 12 }}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: settings, mountPath: /etc/dedup, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}-gateway}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    {{- include "dedup.claim" (list "data" .Values.gateway.storage) | nindent 4 }}
---
{{ include "dedup.disruptionBudget" $gateway }}
