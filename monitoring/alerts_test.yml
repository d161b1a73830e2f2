# For `promtool test rules`. Each alert has a series that must fire, and one that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'ckptd_run_failing{run="/full",rank="0"}', values: "0 1 1 1"}
      - {series: 'ckptd_run_failing{run="/recovered",rank="0"}', values: "1 1 0 0"}
    alert_rule_test:
      - eval_time: 3m
        alertname: CkptdSavesFailing
        exp_alerts:
          - exp_labels: {severity: critical, run: /full, rank: "0"}
            exp_annotations:
              summary: Saves of /full (rank 0) are failing
              description: No later save has become durable. ckptctl status shows the error.

  - interval: 1m
    input_series:
      - {series: 'ckptd_run_damaged_checkpoints{run="/rotten",rank="0"}', values: "0 2 2"}
      - {series: 'ckptd_run_damaged_checkpoints{run="/mended",rank="0"}', values: "1 1 0"}
    alert_rule_test:
      - eval_time: 2m
        alertname: CkptdCheckpointDamaged
        exp_alerts:
          - exp_labels: {severity: critical, run: /rotten, rank: "0"}
            exp_annotations:
              summary: Damage was found in 2 of the checkpoints of /rotten
              description: ckptctl verify --repair names the files, and mends what it can. Check the disk.

  - interval: 1m
    input_series:
      - {series: 'ckptd_run_unsaved_since_timestamp_seconds{run="/idle",rank="0"}', values: 0+0x40}
      - {series: 'ckptd_run_unsaved_since_timestamp_seconds{run="/busy",rank="0"}', values: 0+60x40}
      - {series: 'ckptd_run_unsaved_since_timestamp_seconds{run="/dead",rank="0"}', values: 0+0x40}
      - {series: 'ckptd_run_open{run="/idle",rank="0"}', values: 1+0x40}
      - {series: 'ckptd_run_open{run="/busy",rank="0"}', values: 1+0x40}
      - {series: 'ckptd_run_open{run="/dead",rank="0"}', values: 0+0x40}
      - {series: 'ckptd_run_died{run="/dead",rank="0"}', values: 1+0x40}
      - {series: 'ckptd_run_died{run="/busy",rank="0"}', values: 1+0x5 0+0x34}
    alert_rule_test:
      - {eval_time: 29m, alertname: CkptdCheckpointOverdue, exp_alerts: []}
      - eval_time: 35m
        alertname: CkptdCheckpointOverdue
        exp_alerts:
          - exp_labels: {severity: warning, run: /idle, rank: "0"}
            exp_annotations:
              summary: /idle (rank 0) has gone 30 minutes without a checkpoint
      - eval_time: 11m
        alertname: CkptdTrainerDied
        exp_alerts:
          - exp_labels: {severity: warning, run: /dead, rank: "0"}
            exp_annotations:
              summary: The trainer of /dead (rank 0) died, and no job has resumed here

  - interval: 1m
    input_series:
      - {series: 'ckptd_run_stall_seconds_total{run="/slow",rank="0"}', values: 0+6x60}
      - {series: 'ckptd_run_stall_seconds_total{run="/fast",rank="0"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 50m
        alertname: CkptdStallsCostly
        exp_alerts:
          - exp_labels: {severity: warning, run: /slow, rank: "0"}
            exp_annotations:
              summary: /slow (rank 0) spends over 5% of its time in saves
              description: If ckptd_run_busy_waits_total rises too, it saves faster than the disk writes.

  - interval: 1m
    input_series:
      - {series: 'ckptd_memory_granted_bytes{user="alice"}', values: 95+0x20}
      - {series: 'ckptd_memory_budget_bytes{user="alice"}', values: 100+0x20}
      - {series: 'ckptd_memory_granted_bytes{user="bob"}', values: 50+0x20}
      - {series: 'ckptd_memory_budget_bytes{user="bob"}', values: 100+0x20}
      - {series: 'ckptd_metrics_timestamp_seconds{user="alice"}', values: 0+60x20}
      - {series: 'ckptd_metrics_timestamp_seconds{user="bob"}', values: 0+0x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: CkptdMemoryBudgetFull
        exp_alerts:
          - exp_labels: {severity: warning, user: alice}
            exp_annotations:
              summary: The daemon of alice has granted over 90% of its memory
              description: The next job may get one slot only, or save in windows.
      - eval_time: 5m
        alertname: CkptdMetricsStale
        exp_alerts:
          - exp_labels: {severity: critical, user: bob}
            exp_annotations:
              summary: The daemon of bob has stopped writing its metrics file
              description: It has crashed or hangs, or the file's disk is full.
