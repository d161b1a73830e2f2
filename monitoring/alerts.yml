# Example Prometheus rules for ckptd's metrics. Fit the limits to how often your jobs save.
groups:
  - name: ckptd
    rules:
      - alert: CkptdSavesFailing
        expr: ckptd_run_failing == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Saves of {{ $labels.run }} (rank {{ $labels.rank }}) are failing"
          description: "No later save has become durable. ckptctl status shows the error."

      - alert: CkptdCheckpointDamaged
        expr: ckptd_run_damaged_checkpoints > 0
        labels:
          severity: critical
        annotations:
          summary: "Damage was found in {{ $value }} of the checkpoints of {{ $labels.run }}"
          description: "ckptctl verify --repair names the files, and mends what it can. Check the disk."

      # A run that its trainer closed has no such series, so it is never overdue.
      - alert: CkptdCheckpointOverdue
        expr: time() - ckptd_run_unsaved_since_timestamp_seconds > 30 * 60 and ckptd_run_open == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} (rank {{ $labels.rank }}) has gone 30 minutes without a checkpoint"

      - alert: CkptdTrainerDied
        expr: ckptd_run_died == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The trainer of {{ $labels.run }} (rank {{ $labels.rank }}) died, and no job has resumed here"

      - alert: CkptdStallsCostly
        expr: rate(ckptd_run_stall_seconds_total[30m]) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} (rank {{ $labels.rank }}) spends over 5% of its time in saves"
          description: "If ckptd_run_busy_waits_total rises too, it saves faster than the disk writes."

      - alert: CkptdMemoryBudgetFull
        expr: ckptd_memory_granted_bytes / ckptd_memory_budget_bytes > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The daemon of {{ $labels.user }} has granted over 90% of its memory"
          description: "The next job may get one slot only, or save in windows."

      - alert: CkptdMetricsStale
        expr: time() - ckptd_metrics_timestamp_seconds > 120
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The daemon of {{ $labels.user }} has stopped writing its metrics file"
          description: "It has crashed or hangs, or the file's disk is full."
