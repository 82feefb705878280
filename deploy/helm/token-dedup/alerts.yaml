# Prometheus alerts for `dedup serve`. docs/monitoring.md explains them.
# Each job is one service, and its name must start with token-dedup.
groups:
  - name: token-dedup-scraping
    rules:
      - alert: DedupNotScraped
        expr: absent(up{job=~"token-dedup.*"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no token-dedup target, so the other alerts may never fire.
          remedy: Give the scrape job a name that starts with token-dedup. With the chart, create the Secret RELEASE-admin.

      - alert: DedupServerDown
        expr: up{job=~"token-dedup.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't be scraped."
          remedy: If the target's error is a 401, give Prometheus the current admin key. Otherwise read the server's log, and restart it.

      # Any caller but the admin gets dedup_up and nothing else.
      - alert: DedupScrapedWithoutAdminKey
        expr: dedup_up unless dedup_queued
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hides its metrics from Prometheus."
          remedy: Send the admin key as the scrape's bearer token.

  - name: token-dedup-serving
    rules:
      - alert: DedupNoBackend
        expr: max by (job, instance) (dedup_backend_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no backend that takes requests."
          remedy: /admin/fleet gives each backend's problem. Start the backends, or correct their URLs or backend_key.

      # Long enough for a replica to restart and load its weights.
      - alert: DedupBackendDown
        expr: min by (job, backend) (dedup_backend_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} takes no requests."
          remedy: Read that backend's log, and restart it. If it is gone for good, remove it from backends.

      - alert: DedupBackendNotIsolated
        expr: max by (job) (dedup_problems{kind="not_isolated"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A backend is not known to keep tenants apart on some route, so tenants are refused there.
          remedy: Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report. For an engine without salts, set the backend's trust_group.

      # The probes' routes are left out, since /ready answers 503 in every shutdown.
      - alert: DedupRefusingRequests
        expr: |
          sum by (job) (rate(dedup_responses_total{route=~"/v1/.*", status="503"}[5m]))
            / sum by (job) (rate(dedup_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 503."
          remedy: The response's code names the cause. For overloaded, add replicas, or raise max_queued and max_bytes_in_flight.

      # A stream that breaks has status 200, so statuses would miss it.
      - alert: DedupRepliesFailing
        expr: |
          sum by (job) (rate(dedup_failures_total{kind="error"}[5m]))
            / sum by (job) (rate(dedup_responses_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in an error."
          remedy: Read the engine's log. On a gateway, dedup_retries_total shows which backend fails.

      - alert: DedupSharedStateStale
        expr: time() - dedup_shared_state_in_step_timestamp_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is out of step with the shared state, so a key that was revoked elsewhere still works there."
          remedy: Restore Valkey, or the way to it. Until then, revoke keys on every server, and keep each server's vocabulary file.

      - alert: DedupWorkersRestarting
        expr: increase(dedup_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} keep dying, and each death cuts its connections."
          remedy: Read the gateway's log. If the kernel kills them, raise the memory limit or lower tenant_memory_bytes.

      - alert: DedupWorkersSaturated
        expr: avg by (job, instance) (rate(dedup_worker_cpu_seconds_total[5m])) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} are {{ $value | humanizePercentage }} busy."
          remedy: Add workers, each with a core, or add gateways. vLLM's --stream-interval makes each stream cheaper.

  # Requests still succeed under all of these, but more of each prompt is computed.
  - name: token-dedup-saving
    rules:
      - alert: DedupWarmUpsFailing
        expr: max by (job, kind) (dedup_problems{kind=~"no_connector|warm_up_failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A replica can't be warmed ({{ $labels.kind }}), so each tenant computes published text there."
          remedy: The admin page names the replica. Start it with the connector, and with the gateway's vocabulary or shared state.

      - alert: DedupTokenizerWrong
        expr: max by (job, kind) (dedup_problems{kind=~"no_tokenizer|tokenizer_differs|template_differs"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gateway can't tokenise prompts as a replica does ({{ $labels.kind }})."
          remedy: Set the gateway's tokenizer to the model, revision and chat template that vLLM has loaded. Then publish the openings again.

      - alert: DedupChunksDoNotFit
        expr: max by (job) (dedup_problems{kind="chunks_no_room"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A replica has no room for some of the published chunks.
          remedy: Remove unused chunks, raise the connector's pinned_share, or lower vLLM's --max-model-len.

      - alert: DedupOpeningStoppedMatching
        expr: max by (job) (dedup_problems{kind="family_stopped_matching"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prompts have stopped matching a published opening, as when an agent gets a new version.
          remedy: The admin page names the opening. Approve the nominee of its new version, or analyse a fresh log and import the candidates.

      # A missing tokenizer has the alert above, and a prompt that can't be read is its sender's fault.
      - alert: DedupPlansMissing
        expr: |
          sum by (job) (rate(dedup_unplanned_total{cause=~"slow|fault"}[5m]))
            / sum by (job) (rate(dedup_routed_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed without a plan, so they may miss their cache."
          remedy: If the cause in dedup_unplanned_total is slow, add workers or raise plan_seconds. If it is fault, read the gateway's log.

      - alert: DedupNomineesWaiting
        expr: max by (job) (dedup_nominees) > 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: Text that several tenants send has waited a day for approval.
          remedy: Read the nominees on the admin page, and approve or reject each.
