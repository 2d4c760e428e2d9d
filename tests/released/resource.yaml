apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  creationTimestamp: "2026-12-31T09:58:17Z"
  generation: 1
  name: released
  namespace: default
  resourceVersion: "284"
  uid: 786386f5-0e9e-4835-9bb3-9f2154c94ca1
spec:
  checker:
    audit: Startup
    auditEvery: 100
    keepFailedSnapshot: 1h
    onFailure: Repair
    rejectNonFinite: false
    scope: Auto
    skip: []
    verifyEvery: 1
  lora:
    mode: None
  rollouts:
  - keepBase: Auto
    minReplicas: 1
    name: default
    selector:
      matchLabels:
        job: released
        role: rollout
    staleAfter: 10s
  trainer:
    backend: torch
    expertParallel: 1
    selector:
      matchLabels:
        job: released
        role: trainer
  transfer:
    detector: Snapshot
    exclude: []
    fullEvery: 0
    mode: Delta
    timeout: 20s
    transport: Auto
status:
  conditions:
  - lastTransitionTime: "2026-12-31T09:58:18Z"
    message: every group has minReplicas that keep up with the trainer.
    observedGeneration: 1
    reason: Current
    status: "True"
    type: Ready
  - lastTransitionTime: "2026-12-31T09:58:18Z"
    message: the last replica to be read back matched the trainer's fingerprints.
    observedGeneration: 1
    reason: Passed
    status: "True"
    type: Verified
  - lastTransitionTime: "2026-12-31T09:58:17Z"
    message: ""
    observedGeneration: 1
    reason: WithinLimit
    status: "False"
    type: MemoryPressure
  - lastTransitionTime: "2026-12-31T09:58:17Z"
    message: ""
    observedGeneration: 1
    reason: NoFallback
    status: "False"
    type: GpuFallback
  - lastTransitionTime: "2026-12-31T09:58:17Z"
    message: ""
    observedGeneration: 1
    reason: Healthy
    status: "False"
    type: Degraded
  coordinator:
    address: 127.64.0.3:7410
    node: node-0
  hostMemory:
    bytes: 11898880
    fullestNode: node-0
    fullestNodeBytes: 11898880
    limitBytes: 12636768256
  lastAudit:
    message: |-
      The layout is unproven, as the engine did not start from the trainer's weights, and only the synced version passed the audit: in rank 0 of replica "default/a", 3 tensors differ from the engine's own load:
        count: 1 of 1 element, first at [], max error 1, mean error 1
        big: 1227680 of 1228800 elements, first at [0, 0], max error 6.875, mean error 1.12983
        small: 300 of 300 elements, first at [0], max error 4.39062, mean error 1.14064
    replica: default/a
    result: Unproven
    time: "2026-12-31T09:58:17Z"
    version: 1
  lastCheck:
    replica: default/a
    result: Passed
    time: "2026-12-31T09:58:18Z"
    version: 2
  lastUpdate:
    mode: Delta
    time: "2026-12-31T09:58:18Z"
    version: 2
    wireBytes: 25394
  observedGeneration: 1
  repairs: 0
  replicas: 1/1
  rollouts:
  - current: 1
    joined: 1
    name: default
    pods: 1
  trainer:
    pods: 1
    ranks: 1
    worldSize: 1
  version: 2
