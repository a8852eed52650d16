groups:
  - name: redoubt
    rules:
      - alert: RedoubtDown
        expr: up{job=~".*redoubt.*"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Redoubt does not answer
          description: No recovery can be started or watched. Check the daemon's log.
      - alert: RedoubtRecoveryFailed
        expr: increase(redoubt_jobs_ended_total{mode="apply",state=~"failed|needs_input"}[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: A recovery failed or needs an answer
          description: Its target may be partial. `redoubt jobs list --state failed,needs-input` finds it, and its status gives the next step.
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
