# docs/kubernetes.md walks through an install. No secret belongs in this file: they go in the Secret RELEASE-secrets.

# Required. The Hugging Face name of the model that every replica serves.
model: ""

imagePullSecrets: []

gateway:
  # Required. Built from the Dockerfile's target `gateway`.
  image: ""
  replicas: 2
  # The settings file, as YAML: see docs/reference/settings.md. The chart adds `backends`, `db`, `host` and `port`.
  # Helm sorts a map's keys, so if the order of `model_aliases` matters, give a list of NAME=MODEL.
  settings:
    # The pod's grace period follows from this.
    drain_seconds: 60
  # More variables, as in a pod's `env`.
  env: []
  # The limit covers one worker with the default budgets for bodies, replies and tenants' history.
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}
  # For the vocabulary file and the tokenizer. It must be a block device, since SQLite is not safe on NFS.
  storage: {size: 5Gi, className: ""}

vllm:
  # Required. Built from the Dockerfile's target `vllm`.
  image: ""
  replicas: 2
  # More flags for `vllm serve`, such as [--max-model-len=32768, --enable-auto-tool-choice, --tool-call-parser=hermes].
  args: []
  # The connector's options: see docs/reference/settings.md. The chart adds `db`.
  connector: {}
  # How long a replica that is stopped may take to finish its replies.
  drainSeconds: 60
  env: []
  # If you limit memory, allow for the connector's `memory_bytes` (4 GiB) for each GPU.
  resources:
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations: []
  # For the weights and vLLM's compiled kernels.
  storage: {size: 100Gi, className: ""}

valkey:
  # With false, put the URL of your own Valkey or Redis in the Secret, as `shared-state-url`.
  enabled: true
  image: valkey/valkey:9.1.0
  # Past this, the least recently used KV blocks are dropped. Keep it well below the container's limit.
  maxmemory: 4gb
  resources:
    requests: {cpu: 100m, memory: 1Gi}
    limits: {memory: 6Gi}

# These need the Prometheus Operator.
monitoring:
  # Scrape the gateways, with the key in the Secret RELEASE-admin.
  serviceMonitor: false
  # The alerts cover every release that a Prometheus scrapes, so turn them on in only one.
  alerts: false
  # The labels by which your Prometheus selects those two.
  labels: {}
