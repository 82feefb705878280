{{- if .Values.valkey.enabled }}
{{- $valkey := list . "valkey" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "dedup.metadata" $valkey | nindent 2 }}
spec:
  selector:
    {{- include "dedup.labels" $valkey | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
# It keeps nothing on disk. The gateways serve on without it, and fill it again when it returns.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dedup.metadata" $valkey | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each have a part of the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "dedup.labels" $valkey | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "dedup.labels" $valkey | nindent 8 }}
    spec:
      {{- include "dedup.pod" (list . 999 999) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          # The settings go through standard input, so that the password is in no process's arguments.
          command:
            - sh
            - -c
            - |
              exec valkey-server - <<END
              requirepass "${VALKEY_PASSWORD:?}"
              save ""
              maxmemory {{ .Values.valkey.maxmemory }}
              maxmemory-policy volatile-lru
              END
          env:
            {{- include "dedup.secret" (list . "VALKEY_PASSWORD" "valkey-password") | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson .Values.valkey.resources }}
          securityContext:
            {{- include "dedup.unprivileged" . | nindent 12 }}
            readOnlyRootFilesystem: true
---
# Whoever can write to the shared state can become the admin.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dedup.metadata" $valkey | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dedup.labels" $valkey | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range list "gateway" "vllm" }}
        - podSelector:
            matchLabels:
              {{- include "dedup.labels" (list $ .) | nindent 14 }}
        {{- end }}
      ports:
        - port: 6379
{{- end }}
