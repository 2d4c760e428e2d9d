# For `promtool test rules`. Each alert stays quiet through what is routine, then fires, and then clears.
# test_monitoring.py adds the rules as the chart renders them.
evaluation_interval: 1m
tests:
  - name: WeightSyncCheckFailed
    interval: 1m
    input_series:
      - {series: 'weightsync_checks_total{sync="a", kind="verify", result="passed"}', values: 0+5x60}
      - {series: 'weightsync_checks_total{sync="a", kind="finite", result="failed"}', values: 0x9 1x50}
      - {series: 'weightsync_replica_check_failed{sync="b", group="g", replica="r"}', values: 0x9 1x29 0x20}
    promql_expr_test:
      - {eval_time: 9m, expr: &failed 'count by (sync) (ALERTS{alertname="WeightSyncCheckFailed", alertstate="firing"})'}
      - {eval_time: 10m, expr: *failed, exp_samples: [{labels: '{sync="a"}', value: 1}, {labels: '{sync="b"}', value: 1}]}
      - {eval_time: 35m, expr: *failed, exp_samples: [{labels: '{sync="b"}', value: 1}]}
      - {eval_time: 41m, expr: *failed}

  - name: WeightSyncReplicaLagging
    interval: 1m
    input_series:
      - {series: 'weightsync_replica_lag_seconds{sync="a", group="g", replica="busy"}', values: 30x40}
      - {series: 'weightsync_replica_lag_seconds{sync="a", group="g", replica="stuck"}', values: 0+60x19 0x20}
    alert_rule_test:
      - {eval_time: 11m, alertname: WeightSyncReplicaLagging}
      - eval_time: 13m
        alertname: WeightSyncReplicaLagging
        exp_alerts:
          - exp_labels: {severity: warning, sync: a, group: g, replica: stuck}
            exp_annotations:
              summary: Replica g/stuck of sync a is behind.
              description: It has taken no version for 13m 0s. `weightsync status` says why.
              runbook_url: docs/alerts.md#weightsyncreplicalagging
      - {eval_time: 21m, alertname: WeightSyncReplicaLagging}

  - name: WeightSyncReplicasMissing
    interval: 1m
    input_series:
      - {series: 'weightsync_replica_state{sync="a", group="lost", replica="r", state="lost"}', values: 1x14 stale}
      - {series: 'weightsync_replicas{sync="a", group="few"}', values: 0x14 2x20}
      - {series: 'weightsync_min_replicas{sync="a", group="few"}', values: 2x35}
      - {series: 'weightsync_trainer_ranks{sync="a"}', values: 8x35}
      - {series: 'weightsync_version{sync="a"}', values: 5x35}
      - {series: 'weightsync_replicas{sync="ended", group="g"}', values: 0x35}
      - {series: 'weightsync_min_replicas{sync="ended", group="g"}', values: 2x35}
      - {series: 'weightsync_trainer_ranks{sync="ended"}', values: 0x35}
      - {series: 'weightsync_version{sync="ended"}', values: 5x35}
    promql_expr_test:
      - {eval_time: 9m, expr: &missing 'count by (group) (ALERTS{alertname="WeightSyncReplicasMissing", alertstate="firing"})'}
      - {eval_time: 11m, expr: *missing, exp_samples: [{labels: '{group="lost"}', value: 1}, {labels: '{group="few"}', value: 1}]}
      - {eval_time: 16m, expr: *missing}

  - name: WeightSyncStalled
    interval: 1m
    input_series:
      - {series: 'weightsync_publish_pending_seconds{sync="busy"}', values: 40x40}
      - {series: 'weightsync_publish_pending_seconds{sync="a"}', values: 0+60x19 0x20}
      - {series: 'weightsync_coordinator_connected{sync="b", instance="n0"}', values: 1x40}
      - {series: 'weightsync_coordinator_connected{sync="b", instance="n1"}', values: 1 1 0x17 1x20}
    promql_expr_test:
      - {eval_time: 6m, expr: &stalled 'count by (sync) (ALERTS{alertname="WeightSyncStalled", alertstate="firing"})'}
      - {eval_time: 8m, expr: *stalled, exp_samples: [{labels: '{sync="a"}', value: 1}, {labels: '{sync="b"}', value: 1}]}
      - {eval_time: 21m, expr: *stalled}

  - name: WeightSyncMemoryPressure
    interval: 1m
    input_series:
      - {series: 'weightsync_host_memory_pressure{sync="a", instance="refused"}', values: 0 1 1 0 1x15 0x20}
      - {series: 'weightsync_host_memory_limit_bytes{sync="a", instance="full"}', values: 1000x40}
      - {series: 'weightsync_host_memory_headroom_bytes{sync="a", instance="full"}', values: 60x3 0x15 500x20}
    promql_expr_test:
      - {eval_time: 8m, expr: &pressure 'count by (instance) (ALERTS{alertname="WeightSyncMemoryPressure", alertstate="firing"})'}
      - eval_time: 10m
        expr: *pressure
        exp_samples: [{labels: '{instance="refused"}', value: 1}, {labels: '{instance="full"}', value: 1}]
      - {eval_time: 21m, expr: *pressure}

  - name: WeightSyncSnapshotRetained
    interval: 1m
    input_series:
      - {series: 'weightsync_host_memory_bytes{sync="a", instance="n0", tag="store"}', values: 1024x60}
      - {series: 'weightsync_host_memory_bytes{sync="a", instance="n0", tag="checker"}', values: 2048x4 0x4 2048x29 0x20}
    alert_rule_test:
      - {eval_time: 24m, alertname: WeightSyncSnapshotRetained}
      - eval_time: 26m
        alertname: WeightSyncSnapshotRetained
        exp_alerts:
          - exp_labels: {severity: warning, sync: a, instance: n0}
            exp_annotations:
              summary: Sync a keeps a checker's snapshot on n0.
              description: It holds 2kiB. A comparison failed, or was never made.
              runbook_url: docs/alerts.md#weightsyncsnapshotretained
      - {eval_time: 41m, alertname: WeightSyncSnapshotRetained}

  - name: WeightSyncFallbackLasting
    interval: 1m
    input_series:
      - {series: 'weightsync_fallbacks_total{sync="a", reason="relay"}', values: 0 8x90}
      - {series: 'weightsync_fallbacks_total{sync="a", reason="budget"}', values: 0+1x50 50x40}
    promql_expr_test:
      - {eval_time: 30m, expr: &fallback 'count by (reason) (ALERTS{alertname="WeightSyncFallbackLasting", alertstate="firing"})'}
      - {eval_time: 32m, expr: *fallback, exp_samples: [{labels: '{reason="budget"}', value: 1}]}
      - {eval_time: 66m, expr: *fallback}

  - name: WeightSyncOomKill
    interval: 1m
    input_series:
      - {series: 'weightsync_cgroup_oom_kills_total{instance="n0"}', values: 3x9 4x30}
    promql_expr_test:
      - {eval_time: 9m, expr: &killed 'count by (instance) (ALERTS{alertname="WeightSyncOomKill", alertstate="firing"})'}
      - {eval_time: 10m, expr: *killed, exp_samples: [{labels: '{instance="n0"}', value: 1}]}
      - {eval_time: 26m, expr: *killed}
