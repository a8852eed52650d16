rule_files:
  - alerts.yml

scrape_configs:
  # The RedoubtDown alert looks for a job whose name holds "redoubt".
  - job_name: redoubt
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:7420"]
    # For a daemon with TLS and tokens:
    # scheme: https
    # authorization:
    #   credentials_file: /etc/prometheus/redoubt-viewer.token
