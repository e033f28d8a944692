# For a Prometheus on the head, or at the near end of `ray attach cluster.yaml -p 9464`.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: ulpfuzz
    static_configs:
      - targets: ["127.0.0.1:9464"]
