# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  # The scrape target itself goes away, as with a pod that cannot be scheduled.
  - interval: 1m
    input_series:
      - { series: 'up{job="redoubt",instance="a"}', values: 1x2 stale }
    alert_rule_test:
      - { alertname: RedoubtDown, eval_time: 5m, exp_alerts: [] }
      - alertname: RedoubtDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Redoubt does not answer
              description: No recovery can be started or watched. Check the daemon's log.
  - interval: 1m
    input_series:
      - { series: 'redoubt_lease_held', values: 1 0 1 0x5 }
    alert_rule_test:
      - { alertname: RedoubtLeaseLost, eval_time: 2m, exp_alerts: [] }
      - alertname: RedoubtLeaseLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A replica cannot reach the shared job store
              description: It runs no job and no relay until it can. If all replicas say so, the store is down and no binlog is being copied.
  - interval: 1m
    input_series:
      - { series: 'redoubt_jobs_interrupted', values: 1x60 0x9 }
    alert_rule_test:
      - { alertname: RedoubtRecoveryInterrupted, eval_time: 62m, exp_alerts: [] }
      - alertname: RedoubtRecoveryInterrupted
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: An interrupted recovery was not resumed
              description: Its target may be partial. `redoubt jobs list --state interrupted` finds it. Resume or cancel it.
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
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_stage{relay="shop",stage="failed"}', values: 0x4 1x30 }
      - { series: 'redoubt_relay_stage{relay="fine",stage="failed"}', values: 0x35 }
    alert_rule_test:
      - { alertname: RedoubtRelayFailed, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRelayFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, relay: shop, stage: failed }
            exp_annotations:
              summary: An error has paused relay shop
              description: Nothing is being copied. `redoubt relays status shop` gives the cause and the next step.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_stage{relay="shop",stage="paused"}', values: 1x90 }
    alert_rule_test:
      - { alertname: RedoubtRelayPaused, eval_time: 50m, exp_alerts: [] }
      - alertname: RedoubtRelayPaused
        eval_time: 70m
        exp_alerts:
          - exp_labels: { severity: warning, relay: shop, stage: paused }
            exp_annotations:
              summary: Relay shop has been paused for an hour
              description: Resume it before its source purges binlogs that it lacks, or stop it.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_connected{relay="shop"}', values: 1 0x30 }
      - { series: 'redoubt_relay_stage{relay="shop",stage="running"}', values: 1x30 }
      - { series: 'redoubt_relay_connected{relay="stopped"}', values: 0x30 }
      - { series: 'redoubt_relay_stage{relay="stopped",stage="running"}', values: 0x30 }
    alert_rule_test:
      - { alertname: RedoubtRelayDisconnected, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRelayDisconnected
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, relay: shop }
            exp_annotations:
              summary: Relay shop cannot reach its source
              description: It keeps trying, and its status has the reason. After a failover, reload it with the new primary.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_lag_seconds{relay="shop"}', values: 0+60x30 }
    alert_rule_test:
      - { alertname: RedoubtRelayBehind, eval_time: 8m, exp_alerts: [] }
      - alertname: RedoubtRelayBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, relay: shop }
            exp_annotations:
              summary: Relay shop is over five minutes behind its source
              description: Losing the source now would lose that much. Check the network and the relay's disk.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_archive_lag_seconds{relay="shop"}', values: 0+60x30 }
      - { series: 'redoubt_relay_stage{relay="shop",stage="running"}', values: 1x30 }
    alert_rule_test:
      - { alertname: RedoubtRelayArchiveBehind, eval_time: 4m, exp_alerts: [] }
      - alertname: RedoubtRelayArchiveBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, relay: shop }
            exp_annotations:
              summary: The archive of relay shop is over a minute behind
              description: What it lacks is only on the source and the relay's disk. The relay's status has the fault.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_gaps{relay="shop"}', values: 0x4 1x30 }
      - { series: 'redoubt_relay_gaps{relay="old"}', values: 1x35 }
    alert_rule_test:
      - { alertname: RedoubtRelayGap, eval_time: 3m, exp_alerts: [] }
      - alertname: RedoubtRelayGap
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, relay: shop }
            exp_annotations:
              summary: Relay shop has a new gap
              description: A recovery cannot cross it. Take a new backup of the source.
  - interval: 1m
    input_series:
      - { series: 'redoubt_relay_disk_available_bytes{relay="shop"}', values: 20-1x19 1x20 }
      - { series: 'redoubt_relay_disk_capacity_bytes{relay="shop"}', values: 100x40 }
      - { series: 'redoubt_relay_stage{relay="shop",stage="running"}', values: 1x40 }
    alert_rule_test:
      - { alertname: RedoubtRelayDiskFilling, eval_time: 15m, exp_alerts: [] }
      - alertname: RedoubtRelayDiskFilling
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, relay: shop }
            exp_annotations:
              summary: The disk of relay shop is nine tenths full
              description: A full disk pauses the relay. Purge it, set keep or min_free, or finish the jobs that pin its files.
  - interval: 1m
    input_series:
      - { series: 'redoubt_protected_ready{server="shop"}', values: 1x4 0x40 }
      - { series: 'redoubt_protected_loss_seconds{server="shop"}', values: 0+60x45 }
      - { series: 'redoubt_protected_backup_age_seconds{server="shop"}', values: 0+60x45 }
      - { series: 'redoubt_protected_backup_every_seconds{server="shop"}', values: 300x45 }
      - { series: 'redoubt_protected_trial_passed{server="shop"}', values: 1x20 0x25 }
    alert_rule_test:
      - { alertname: RedoubtNotRecoverable, eval_time: 15m, exp_alerts: [] }
      - { alertname: RedoubtWouldLoseData, eval_time: 15m, exp_alerts: [] }
      - { alertname: RedoubtBackupOverdue, eval_time: 15m, exp_alerts: [] }
      - { alertname: RedoubtDrillFailed, eval_time: 15m, exp_alerts: [] }
      - alertname: RedoubtNotRecoverable
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, server: shop }
            exp_annotations:
              summary: Server shop could not be recovered now
              description: The dashboard's first page has the cause and the next step.
      - alertname: RedoubtWouldLoseData
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, server: shop }
            exp_annotations:
              summary: Losing server shop now could lose over a quarter of an hour
              description: Its log has stopped growing. Look at its relay or its changefeed.
      - alertname: RedoubtBackupOverdue
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, server: shop }
            exp_annotations:
              summary: Server shop has missed a backup
              description: A restore takes longer with every hour of log. The last backup job has the cause.
      - alertname: RedoubtDrillFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, server: shop }
            exp_annotations:
              summary: The last drill or dry run of server shop has failed
              description: A real recovery may fail in the same way. The job has the cause.
