groups:
  - name: redoubt
    rules:
      - alert: RedoubtDown
        expr: up{job=~".*redoubt.*"} == 0 or absent(up{job=~".*redoubt.*"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Redoubt does not answer
          description: No recovery can be started or watched. Check the daemon's log.
      - alert: RedoubtLeaseLost
        expr: redoubt_lease_held == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A replica cannot reach the shared job store
          description: It runs no job and no relay until it can. If all replicas say so, the store is down and no binlog is being copied.
      - alert: RedoubtRecoveryFailed
        expr: increase(redoubt_jobs_ended_total{mode="apply",state=~"failed|needs_input"}[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: A recovery failed or needs an answer
          description: Its target may be partial. `redoubt jobs list --state failed,needs-input` finds it, and its status gives the next step.
      - alert: RedoubtRecoveryInterrupted
        expr: redoubt_jobs_interrupted > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: An interrupted recovery was not resumed
          description: Its target may be partial. `redoubt jobs list --state interrupted` finds it. Resume or cancel it.
      - alert: RedoubtCheckFailed
        expr: increase(redoubt_jobs_ended_total{mode!="apply",state=~"failed|needs_input"}[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: A dry run or a verification failed
          description: A real recovery would meet the same problem. Read the job's error.
      - alert: RedoubtJobStalled
        expr: redoubt_longest_stall_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: A job has made no progress for five minutes
          description: Its status names the fault that is being retried, or the table that is stuck.
      - alert: RedoubtLongDdl
        expr: redoubt_longest_ddl_seconds > 1800
        labels:
          severity: warning
        annotations:
          summary: A DDL has run for half an hour
          description: Check on the target that it is working, and not waiting for a lock.
      - alert: RedoubtRetrying
        expr: rate(redoubt_retries_total[2m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A storage or a target keeps failing
          description: The job gives up at its retry deadline. Its status shows the reason.
      - alert: RedoubtJobWaiting
        expr: redoubt_longest_wait_seconds > 900
        labels:
          severity: warning
        annotations:
          summary: A job has been queued for fifteen minutes
          description: Cancel the jobs ahead of it, or raise memory_limit or max_running_jobs.
      - alert: RedoubtMemoryOverQuota
        expr: redoubt_memory_resident_bytes > redoubt_memory_limit_bytes + 256 * 1024 * 1024
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The daemon uses far more memory than its quota
          description: Its container may be killed. Leave it more room, and report this fault.
      - alert: RedoubtRequestsDenied
        expr: rate(redoubt_requests_denied_total[5m]) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests keep being turned away
          description: A client has an old token or the wrong role, or someone is guessing.
  - name: redoubt-relays
    rules:
      - alert: RedoubtRelayFailed
        expr: redoubt_relay_stage{stage="failed"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: An error has paused relay {{ $labels.relay }}
          description: Nothing is being copied. `redoubt relays status {{ $labels.relay }}` gives the cause and the next step.
      - alert: RedoubtRelayPaused
        expr: redoubt_relay_stage{stage="paused"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Relay {{ $labels.relay }} has been paused for an hour
          description: Resume it before its source purges binlogs that it lacks, or stop it.
      - alert: RedoubtRelayDisconnected
        expr: redoubt_relay_connected == 0 and on (instance, relay) redoubt_relay_stage{stage="running"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Relay {{ $labels.relay }} cannot reach its source
          description: It keeps trying, and its status has the reason. After a failover, reload it with the new primary.
      - alert: RedoubtRelayBehind
        expr: redoubt_relay_lag_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Relay {{ $labels.relay }} is over five minutes behind its source
          description: Losing the source now would lose that much. Check the network and the relay's disk.
      - alert: RedoubtRelayArchiveBehind
        expr: redoubt_relay_archive_lag_seconds > 60 and on (instance, relay) redoubt_relay_stage{stage="running"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The archive of relay {{ $labels.relay }} is over a minute behind
          description: What it lacks is only on the source and the relay's disk. The relay's status has the fault.
      - alert: RedoubtRelayGap
        expr: delta(redoubt_relay_gaps[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: Relay {{ $labels.relay }} has a new gap
          description: A recovery cannot cross it. Take a new backup of the source.
      - alert: RedoubtRelayDiskFilling
        expr: redoubt_relay_disk_available_bytes / redoubt_relay_disk_capacity_bytes < 0.1 and on (instance, relay) redoubt_relay_stage{stage="running"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The disk of relay {{ $labels.relay }} is nine tenths full
          description: A full disk pauses the relay. Purge it, set keep or min_free, or finish the jobs that pin its files.
  - name: redoubt-readiness
    rules:
      - alert: RedoubtNotRecoverable
        expr: redoubt_protected_ready == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: Server {{ $labels.server }} could not be recovered now
          description: The dashboard's first page has the cause and the next step.
      - alert: RedoubtWouldLoseData
        expr: redoubt_protected_loss_seconds > 900
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Losing server {{ $labels.server }} now could lose over a quarter of an hour
          description: Its log has stopped growing. Look at its relay or its changefeed.
      - alert: RedoubtBackupOverdue
        expr: redoubt_protected_backup_age_seconds > 2 * redoubt_protected_backup_every_seconds
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Server {{ $labels.server }} has missed a backup
          description: A restore takes longer with every hour of log. The last backup job has the cause.
      - alert: RedoubtDrillFailed
        expr: redoubt_protected_trial_passed == 0
        labels:
          severity: critical
        annotations:
          summary: The last drill or dry run of server {{ $labels.server }} has failed
          description: A real recovery may fail in the same way. The job has the cause.
