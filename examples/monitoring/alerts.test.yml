# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="redoubt",instance="a"}', values: 1 0x30 }
    alert_rule_test:
      - { alertname: RedoubtDown, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: redoubt, instance: a }
            exp_annotations:
              summary: Redoubt does not answer
              description: No recovery can be started or watched. Check the daemon's log.
  - interval: 1m
    input_series:
      - { series: 'redoubt_jobs_ended_total{mode="apply",state="failed"}', values: 0x4 1x30 }
      - { series: 'redoubt_jobs_ended_total{mode="apply",state="succeeded"}', values: 0+1x30 }
    alert_rule_test:
      - { alertname: RedoubtRecoveryFailed, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRecoveryFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, mode: apply, state: failed }
            exp_annotations:
              summary: A recovery failed or needs an answer
              description: Its target may be partial. `redoubt jobs list --state failed,needs-input` finds it, and its status gives the next step.
  - interval: 1m
    input_series:
      - { series: 'redoubt_jobs_ended_total{mode="dry_run",state="failed"}', values: 0x4 1x30 }
    alert_rule_test:
      - { alertname: RedoubtCheckFailed, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtCheckFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, mode: dry_run, state: failed }
            exp_annotations:
              summary: A dry run or a verification failed
              description: A real recovery would meet the same problem. Read the job's error.
  - interval: 1m
    input_series:
      - { series: 'redoubt_longest_stall_seconds', values: 0+60x30 }
    alert_rule_test:
      - { alertname: RedoubtJobStalled, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtJobStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A job has made no progress for five minutes
              description: Its status names the fault that is being retried, or the table that is stuck.
  - interval: 1m
    input_series:
      - { series: 'redoubt_longest_ddl_seconds', values: 0+60x60 }
    alert_rule_test:
      - { alertname: RedoubtLongDdl, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtLongDdl
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A DDL has run for half an hour
              description: Check on the target that it is working, and not waiting for a lock.
  - interval: 1m
    input_series:
      - { series: 'redoubt_retries_total', values: 0+10x30 }
    alert_rule_test:
      - { alertname: RedoubtRetrying, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRetrying
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A storage or a target keeps failing
              description: The job gives up at its retry deadline. Its status shows the reason.
  - interval: 1m
    input_series:
      - { series: 'redoubt_longest_wait_seconds', values: 0+60x30 }
    alert_rule_test:
      - { alertname: RedoubtJobWaiting, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtJobWaiting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A job has been queued for fifteen minutes
              description: Cancel the jobs ahead of it, or raise memory_limit or max_running_jobs.
  - interval: 1m
    input_series:
      - { series: 'redoubt_memory_resident_bytes', values: 2000000000x30 }
      - { series: 'redoubt_memory_limit_bytes', values: 1000000000x30 }
    alert_rule_test:
      - { alertname: RedoubtMemoryOverQuota, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtMemoryOverQuota
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The daemon uses far more memory than its quota
              description: Its container may be killed. Leave it more room, and report this fault.
  - interval: 1m
    input_series:
      - { series: 'redoubt_requests_denied_total{reason="token"}', values: 0+10x30 }
    alert_rule_test:
      - { alertname: RedoubtRequestsDenied, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRequestsDenied
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, reason: token }
            exp_annotations:
              summary: Requests keep being turned away
              description: A client has an old token or the wrong role, or someone is guessing.
