# A whole configuration for Prometheus. Put the admin key in the file admin.key, beside it.
global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: token-dedup
    authorization: {credentials_file: admin.key}
    static_configs:
      # Every server's own address, and not a load balancer's: each has its own counters.
      - targets: ["127.0.0.1:8000"]
