# For Prometheus's rule_files. docs/monitoring.md lists the metrics. Every server reports the same gauges.
groups:
  - name: ranksnap
    rules:
      - alert: RanksnapGpuLockedTooLong
        expr: max by (ranksnap_job) (ranksnap_job_gpu_lock_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "GPUs of job {{ $labels.ranksnap_job }} have been locked for over five minutes"
          description: "See `ranksnap audit locks --held`."
      - alert: RanksnapBandwidthDegraded
        expr: max by (ranksnap_job) (ranksnap_job_bandwidth_degraded) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.ranksnap_job }} has less bandwidth than before its last operation"
          description: "See `ranksnap audit bandwidth --job {{ $labels.ranksnap_job }}`."
      - alert: RanksnapNoRecentCheckpoint
        expr: max by (ranksnap_job) (ranksnap_job_unsaved_seconds) > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.ranksnap_job }} has run for six hours with no checkpoint"
          description: "See `ranksnap audit rollbacks --job {{ $labels.ranksnap_job }}`."
      - alert: RanksnapRankNeedsAttention
        # A verify fails when its workflow is terminated, but it never touches the job.
        expr: sum(increase(ranksnap_operations_total{outcome="failed", kind!="verify"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "An operation lost a rank, or could not confirm its undo"
          description: "See `ranksnap audit --outcome failed --since 1h`."
      - alert: RanksnapLedgerAway
        expr: max(ranksnap_ledger_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No server reaches PostgreSQL, so no operation can begin"
      - alert: RanksnapLedgerBehind
        expr: max(ranksnap_ledger_behind) == 1
        labels: {severity: critical}
        annotations:
          summary: "The ledger has lost events, so nothing is restored or removed"
          description: "See `ranksnap recover`."
      - alert: RanksnapLogNotCopied
        expr: min(ranksnap_log_copy_failing) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No server can copy the event log to the store"
          description: "The servers' logs say why."
