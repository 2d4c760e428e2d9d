# Prometheus rules. The chart wraps them in a PrometheusRule; without Kubernetes, list this file in rule_files.
groups:
  - name: weightsync
    rules:
      - alert: WeightSyncCheckFailed
        expr: |
          max by (sync) (weightsync_replica_check_failed) > 0
          or sum by (sync) (increase(weightsync_checks_total{result="failed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Weights failed a check in sync {{ $labels.sync }}.
          description: Stop using that replica's rollouts. The agent's log and `weightsync status` name it and the tensor.
          runbook_url: docs/alerts.md#weightsynccheckfailed

      - alert: WeightSyncReplicaLagging
        expr: max by (sync, group, replica) (weightsync_replica_lag_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.group }}/{{ $labels.replica }} of sync {{ $labels.sync }} is behind.
          description: It has taken no version for {{ $value | humanizeDuration }}. `weightsync status` says why.
          runbook_url: docs/alerts.md#weightsyncreplicalagging

      - alert: WeightSyncReplicasMissing
        expr: |
          max by (sync, group) (weightsync_replica_state{state="lost"})
          or (
            max by (sync, group) (weightsync_replicas < weightsync_min_replicas)
            and on (sync) weightsync_trainer_ranks > 0
            and on (sync) weightsync_version > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} of sync {{ $labels.sync }} is missing replicas.
          description: One was lost and not replaced, or there are fewer than minReplicas. `weightsync status` says who has gone.
          runbook_url: docs/alerts.md#weightsyncreplicasmissing

      - alert: WeightSyncStalled
        expr: |
          max by (sync) (weightsync_publish_pending_seconds) > 60
          or min by (sync) (weightsync_coordinator_connected) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Sync {{ $labels.sync }} has stalled.
          description: The trainer cannot publish, or a node cannot reach the coordinator. `weightsync status` says who is awaited.
          runbook_url: docs/alerts.md#weightsyncstalled

      - alert: WeightSyncMemoryPressure
        expr: |
          max by (sync, instance) (weightsync_host_memory_pressure) > 0
          or max by (sync, instance) (
            weightsync_host_memory_headroom_bytes < 0.05 * weightsync_host_memory_limit_bytes
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Sync {{ $labels.sync }} is short of host memory on {{ $labels.instance }}.
          description: Updates stay right, and get slower. `weightsync status` lists the holders.
          runbook_url: docs/alerts.md#weightsyncmemorypressure

      - alert: WeightSyncSnapshotRetained
        expr: max by (sync, instance) (weightsync_host_memory_bytes{tag="checker"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sync {{ $labels.sync }} keeps a checker's snapshot on {{ $labels.instance }}.
          description: It holds {{ $value | humanize1024 }}B. A comparison failed, or was never made.
          runbook_url: docs/alerts.md#weightsyncsnapshotretained

      - alert: WeightSyncFallbackLasting
        expr: sum by (sync, reason) (increase(weightsync_fallbacks_total{reason!="fast_link"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Sync {{ $labels.sync }} keeps falling back, for the reason {{ $labels.reason }}.
          description: Updates are right, and slower than they should be. Each report's `reason` has the cause.
          runbook_url: docs/alerts.md#weightsyncfallbacklasting

      - alert: WeightSyncOomKill
        expr: sum by (instance) (increase(weightsync_cgroup_oom_kills_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A process in the agent's cgroup on {{ $labels.instance }} was killed for want of memory.
          description: Something outside the ledger grew. Leave it more room.
          runbook_url: docs/alerts.md#weightsyncoomkill
