{{- $vllm := list . "vllm" }}
{{- $preStopSeconds := 5 -}}
# Headless, so that each replica has a name of its own. The gateway routes to, probes and warms each one separately.
apiVersion: v1
kind: Service
metadata:
  {{- include "dedup.metadata" $vllm | nindent 2 }}
spec:
  clusterIP: None
  # The gateway checks health itself, and would otherwise wait for a cached "no such name" to expire.
  publishNotReadyAddresses: true
  selector:
    {{- include "dedup.labels" $vllm | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "dedup.metadata" $vllm | nindent 2 }}
spec:
  replicas: {{ .Values.vllm.replicas }}
  serviceName: {{ .Release.Name }}-vllm
  podManagementPolicy: Parallel
  # In an upgrade, the gateways get this long to probe and warm one replica before the next is stopped.
  minReadySeconds: 60
  # The volumes hold only caches.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels:
      {{- include "dedup.labels" $vllm | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "dedup.labels" $vllm | nindent 8 }}
    spec:
      {{- include "dedup.pod" (list . 2000 0) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $preStopSeconds .Values.vllm.drainSeconds 15 }}
      {{- with .Values.vllm.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.vllm.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ required "set vllm.image to your build of the Dockerfile's target vllm" .Values.vllm.image | quote }}
          command: [vllm, serve]
          args:
            - {{ required "set model to the Hugging Face name of the model to serve" .Values.model | quote }}
            - --host=0.0.0.0
            - --port=8000
            - --enable-prompt-tokens-details
            - {{ printf "--kv-transfer-config=%s" (include "dedup.connector" .) | quote }}
            - --shutdown-timeout={{ int .Values.vllm.drainSeconds }}
            - --middleware=vllm_drain.RefuseWhileDraining
            {{- range .Values.vllm.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # Not on a volume, so that a restarted container starts without it.
            - {name: DRAIN_FILE, value: /tmp/draining}
            {{- include "dedup.secret" (list . "VLLM_API_KEY" "vllm-key") | nindent 12 }}
            {{- include "dedup.commonEnv" . | nindent 12 }}
            {{- range .Values.vllm.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # An hour, to download and load the weights.
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          lifecycle:
            # From here on new requests get a 503, which the gateway retries on another replica. The pause lets those
            # that are already in reach the engine, which takes no more after SIGTERM.
            preStop:
              exec:
                command: [sh, -c, 'touch "$DRAIN_FILE" && sleep {{ $preStopSeconds }}']
          resources: {{ toJson .Values.vllm.resources }}
          securityContext:
            {{- include "dedup.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: vocabulary, mountPath: /var/lib/dedup}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # The connector fills this from the shared state, and keeps it current.
        - name: vocabulary
          emptyDir: {}
        # vLLM's processes talk through shared memory, and need more than a container's default.
        - name: shm
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    {{- include "dedup.claim" (list "cache" .Values.vllm.storage) | nindent 4 }}
---
# Whoever reaches a replica can choose any salt, and gets past every limit.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dedup.metadata" $vllm | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dedup.labels" $vllm | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "dedup.labels" (list . "gateway") | nindent 14 }}
      ports:
        - port: 8000
---
{{ include "dedup.disruptionBudget" $vllm }}
