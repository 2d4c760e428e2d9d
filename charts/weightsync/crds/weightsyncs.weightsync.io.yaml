# The spec's fields, defaults, bounds and rules are also in common/spec*.cc, for use without Kubernetes.
# tests/cluster/test_crd.py holds the two equal.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: weightsyncs.weightsync.io
spec:
  group: weightsync.io
  scope: Namespaced
  names:
    kind: WeightSync
    listKind: WeightSyncList
    plural: weightsyncs
    singular: weightsync
    shortNames: [ws]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Version, type: integer, jsonPath: .status.version}
        - {name: Replicas, type: string, jsonPath: .status.readyReplicas}
        - {name: Verified, type: string, jsonPath: '.status.conditions[?(@.type=="Verified")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Current, type: string, priority: 1, jsonPath: .status.replicas}
        - {name: Mode, type: string, priority: 1, jsonPath: .status.lastUpdate.mode}
        - {name: Step, type: integer, priority: 1, jsonPath: .status.lastUpdate.step}
        - {name: Updated, type: date, priority: 1, jsonPath: .status.lastUpdate.time}
        - {name: Coordinator, type: string, priority: 1, jsonPath: .status.coordinator.node}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            A WeightSync carries each version of a model's weights from the pods of one trainer to the pods of
            its rollout engines, and verifies that it arrived. Ranks join it by its name.
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              description: Which pods take part, and how weights move and are checked. A change takes effect between versions.
              required: [trainer, rollouts]
              x-kubernetes-validations:
                - rule: self.transfer.detector != 'AdamW' || self.transfer.mode == 'Delta'
                  fieldPath: .transfer.detector
                  message: "AdamW finds deltas, so it needs mode: Delta"
                - rule: self.transfer.detector != 'AdamW' || self.checker.verifyEvery == 1
                  fieldPath: .checker.verifyEvery
                  message: "only verification catches a change that the AdamW detector missed; set verifyEvery: 1"
                - rule: self.checker.scope != 'Adapter' || self.lora.mode == 'Adapter'
                  fieldPath: .checker.scope
                  message: "Adapter needs spec.lora.mode: Adapter"
              properties:
                trainer:
                  type: object
                  description: The ranks that publish versions.
                  required: [selector]
                  x-kubernetes-validations:
                    - rule: self.backend != 'verl' || self.expertParallel <= 1
                      fieldPath: .expertParallel
                      message: "verl is supported with FSDP2 only, and expert parallelism needs backend: miles"
                    - rule: self.backend != 'verl' || !has(self.strategy) || self.strategy == 'fsdp2'
                      fieldPath: .strategy
                      message: "verl is supported with FSDP2 only; set strategy: fsdp2"
                    - rule: self.backend != 'trl' || !has(self.strategy) || self.strategy != 'megatron'
                      fieldPath: .strategy
                      message: "trl has no Megatron trainer; set strategy: ddp, fsdp1, fsdp2 or zero3"
                  properties:
                    selector:
                      type: object
                      description: The pods of this namespace that may join as trainer ranks. An empty selector matches all of them.
                      x-kubernetes-map-type: atomic
                      properties: &selector
                        matchLabels:
                          type: object
                          description: Labels that a pod must have, with these values.
                          maxProperties: 64
                          x-kubernetes-validations:
                            - rule: >-
                                self.all(key, key.indexOf('/') <= 253 && key.matches(
                                r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$'))
                              message: "each key must be a label key: an optional DNS prefix and '/', then up to 63 letters, digits, '-', '_' and '.'"
                          additionalProperties:
                            type: string
                            # Without a default, a label whose value is null is dropped, and more pods match.
                            default: ""
                            maxLength: 63
                            pattern: &labelValue ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        matchExpressions:
                          type: array
                          description: Requirements that a pod's labels must all meet.
                          maxItems: 64
                          x-kubernetes-list-type: atomic
                          items:
                            type: object
                            required: [key, operator]
                            x-kubernetes-validations:
                              - rule: (self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)
                                message: In and NotIn need values, and Exists and DoesNotExist take none
                            properties:
                              key:
                                type: string
                                description: The label's key.
                                maxLength: 317
                                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$
                                x-kubernetes-validations:
                                  - rule: self.indexOf('/') <= 253
                                    message: "must be a label key: its prefix has at most 253 bytes"
                              operator:
                                type: string
                                description: How the label relates to the values. NotIn also matches a pod without the label.
                                enum: [In, NotIn, Exists, DoesNotExist]
                              values:
                                type: array
                                description: At least one for In and NotIn, and none for Exists and DoesNotExist.
                                maxItems: 1024
                                x-kubernetes-list-type: atomic
                                items: {type: string, maxLength: 63, pattern: *labelValue}
                    backend:
                      type: string
                      description: >-
                        The training framework. verl is supported with FSDP2 only and without expert parallelism, which
                        needs miles. trl has no megatron strategy. The default is torch.
                      enum: [torch, trl, verl, miles, areal]
                      default: torch
                    strategy:
                      type: string
                      description: >-
                        How the trainer shards the model. A module that shows another strategy is refused when it joins.
                        If unset, any that the backend supports.
                      enum: [ddp, fsdp1, fsdp2, zero3, megatron]
                    expertParallel:
                      type: integer
                      description: How many ranks share out the experts of a layer. The default is 1.
                      minimum: 1
                      maximum: 2147483647
                      default: 1
                rollouts:
                  type: array
                  description: The groups of engine replicas that receive versions. Groups may differ in layout and dtype.
                  minItems: 1
                  maxItems: 64
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [selector]
                    properties:
                      name:
                        type: string
                        description: The group's name, which no other group may have. The default is "default".
                        maxLength: 253
                        default: default
                        x-kubernetes-validations:
                          - rule: self != '' && size(bytes(self)) <= 253
                            message: must have 1 to 253 bytes
                      selector:
                        type: object
                        description: >-
                          The pods of this namespace that may join as this group's engine ranks. It may overlap the
                          trainer's, for colocated jobs. An empty selector matches all of them.
                        x-kubernetes-map-type: atomic
                        properties: *selector
                      minReplicas:
                        type: integer
                        description: How many replicas the first publish waits for, and Ready needs to be current. The default is 1.
                        minimum: 0
                        maximum: 2147483647
                        default: 1
                      staleAfter:
                        type: string
                        description: >-
                          How long a replica may stay behind the newest version before it stops counting for Ready and its
                          pods' readiness gate weightsync.io/current turns False. From 0s to 720h. The default is 10s.
                        maxLength: 32
                        default: 10s
                        x-kubernetes-validations: &durationFromZero
                          - rule: >-
                              self.matches(r'^(0|([0-9]+(\.[0-9]{1,6})?(h|m|s|ms))+)$') && duration(self) <= duration('720h')
                            message: must be a duration such as "30s" or "5m", from 0 to 720h
                      keepBase:
                        type: string
                        description: >-
                          Whether the group's nodes keep a host copy of the weights. Auto keeps one only when an engine
                          needs it. The default is Auto.
                        enum: [Auto, Always, Never]
                        default: Auto
                transfer:
                  type: object
                  description: How weights move.
                  default: {}
                  properties:
                    mode:
                      type: string
                      description: >-
                        Delta sends what changed, and keeps one host copy of the model on the trainer's nodes. Full sends
                        everything and keeps no copy between updates. The default is Delta.
                      enum: [Delta, Full]
                      default: Delta
                    detector:
                      type: string
                      description: >-
                        How changes are found. Snapshot compares with the host copy. AdamW works them out from the
                        optimizer's state. The default is Snapshot.
                      enum: [Snapshot, AdamW]
                      default: Snapshot
                    fullEvery:
                      type: integer
                      description: Send everything whole after this many deltas; 0 is never. The default is 0.
                      minimum: 0
                      maximum: 2147483647
                      default: 0
                    transport:
                      type: string
                      description: >-
                        How pieces travel between nodes. Host is TCP. RDMA reads them through libfabric, and fails if it
                        cannot. NCCL takes those that a paused engine fetches from GPU to GPU, and fails if it cannot.
                        Auto takes the fastest that works, and falls back to Host. RDMA and NCCL do not encrypt, so Auto
                        takes them only if the chart's agent.trustedFabric is set. The default is Auto.
                      enum: [Auto, NCCL, Host, RDMA]
                      default: Auto
                    timeout:
                      type: string
                      description: >-
                        How long a call waits for the other ranks and the version. It has as long again for its work.
                        From 100ms to 720h. The default is 5m.
                      maxLength: 32
                      default: 5m
                      x-kubernetes-validations:
                        - rule: >-
                            self.matches(r'^(0|([0-9]+(\.[0-9]{1,6})?(h|m|s|ms))+)$') &&
                            duration(self) >= duration('100ms') && duration(self) <= duration('720h')
                          message: must be a duration such as "30s" or "5m", from 100ms to 720h
                    exclude:
                      type: array
                      description: Globs of canonical tensor names that are not synced. A * also matches dots.
                      maxItems: 4096
                      default: []
                      x-kubernetes-list-type: atomic
                      items: &glob
                        type: string
                        maxLength: 1024
                        x-kubernetes-validations:
                          - rule: size(bytes(self)) <= 1024
                            message: must have at most 1024 bytes
                lora:
                  type: object
                  description: How a LoRA adapter is treated.
                  default: {}
                  properties:
                    mode:
                      type: string
                      description: >-
                        None syncs an adapter like any other tensors. Adapter syncs it over a frozen base, and Merged adds
                        it into the base. The default is None.
                      enum: [None, Adapter, Merged]
                      default: None
                checker:
                  type: object
                  description: How the engines' memory is checked.
                  default: {}
                  properties:
                    verifyEvery:
                      type: integer
                      description: Read the engine back on every Nth update, and after a failed one; 0 is never. The default is 1.
                      minimum: 0
                      maximum: 2147483647
                      default: 1
                    audit:
                      type: string
                      description: >-
                        When to snapshot, reset, sync and compare an engine: in its first update, against its own load, or
                        every auditEvery versions. The default is Never.
                      enum: [Never, Startup, Periodic]
                      default: Never
                    auditEvery:
                      type: integer
                      description: The versions that a replica takes between Periodic audits. The default is 100.
                      minimum: 1
                      maximum: 2147483647
                      default: 100
                    scope:
                      type: string
                      description: What an audit covers. Auto is Adapter under lora.mode Adapter, and otherwise All. The default is Auto.
                      enum: [Auto, All, Adapter]
                      default: Auto
                    skip:
                      type: array
                      description: Globs of tensors that an audit neither resets nor compares.
                      maxItems: 4096
                      default: []
                      x-kubernetes-list-type: atomic
                      items: *glob
                    onFailure:
                      type: string
                      description: >-
                        Repair sends a piece that failed verification again. Halt raises CheckError in the engine. The
                        default is Repair.
                      enum: [Repair, Halt]
                      default: Repair
                    keepFailedSnapshot:
                      type: string
                      description: How long the snapshot of a failed audit is kept. From 0s to 720h. The default is 1h.
                      maxLength: 32
                      default: 1h
                      x-kubernetes-validations: *durationFromZero
                    rejectNonFinite:
                      type: boolean
                      description: >-
                        Which numbers keep a version from being committed. Unset, NaNs, overflows and new infinities in
                        parameters are refused, and tables that hold infinities from the start pass. With true, any NaN
                        or infinity in a parameter is refused. With false, nothing is.
                hostMemory:
                  type: object
                  description: The host memory that this sync may use.
                  properties:
                    limit:
                      x-kubernetes-int-or-string: true
                      description: Bytes for this sync on each node, windows included, such as 64Gi. If unset, the agent's own limit.
                      maxLength: 20
                      x-kubernetes-validations:
                        - rule: >-
                            type(self) == int ? self > 0 && self <= 4611686018427387904 :
                            self.matches(r'^(\d+\.?\d*|\.\d+)([KMGTPE]i|[kMGTPE]|[eE]\+?(0?\d|1[0-8]))?$') &&
                            quantity(self).isGreaterThan(quantity('0')) && !quantity(self).isGreaterThan(quantity('4Ei'))
                          message: must be a positive quantity of bytes, such as "64Gi", up to 4Ei
            status:
              type: object
              description: What the operator last observed.
              properties:
                observedGeneration: {type: integer, format: int64, description: The metadata.generation that this status describes.}
                version: {type: integer, format: int64, description: The newest committed version.}
                replicas:
                  type: string
                  description: The replicas of all groups, as "current/joined".
                  maxLength: 64
                readyReplicas:
                  type: string
                  description: The same as "ready/joined". A ready replica is current, or has been behind for less than staleAfter.
                  maxLength: 64
                coordinator:
                  type: object
                  description: The agent that keeps the membership and commits versions.
                  properties:
                    node: {type: string, maxLength: 253, description: Its node.}
                    address: {type: string, maxLength: 512, description: Its host and port.}
                trainer:
                  type: object
                  description: The trainer's pods and ranks.
                  properties:
                    pods: {type: integer, format: int64, description: The pods that the selector matches.}
                    ranks: {type: integer, format: int64, description: The ranks that have joined.}
                    worldSize: {type: integer, format: int64, description: The ranks that the trainer says it has.}
                rollouts:
                  type: array
                  description: Each group's pods and replicas.
                  maxItems: 64
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, maxLength: 253, description: The group's name.}
                      pods: {type: integer, format: int64, description: The pods that the selector matches.}
                      joined: {type: integer, format: int64, description: The replicas whose ranks have all joined.}
                      current: {type: integer, format: int64, description: The replicas that hold the newest version.}
                lastUpdate:
                  type: object
                  description: The last version that the trainer published.
                  properties:
                    version: {type: integer, format: int64, description: Its number.}
                    step: {type: integer, format: int64, description: The step that the trainer passed.}
                    mode: {type: string, enum: [Delta, Full], description: How most of its elements went.}
                    reason: {type: string, maxLength: 32768, description: "Why pieces went whole, if any did."}
                    wireBytes: {type: integer, format: int64, description: The encoded weight bytes that it produced.}
                    time: {type: string, format: date-time, maxLength: 64, description: When it was committed.}
                lastCheck:
                  type: object
                  description: The last time that a replica was read back and compared with the trainer's fingerprints.
                  properties:
                    version: {type: integer, format: int64, description: The version that was checked.}
                    result: {type: string, enum: [Passed, Repaired, Failed], description: Repaired means that it passed once pieces were sent again.}
                    replica: {type: string, maxLength: 1024, description: The replica that was checked.}
                    message: {type: string, maxLength: 32768, description: "What differed, if anything did."}
                    time: {type: string, format: date-time, maxLength: 64, description: When the check ended.}
                lastAudit:
                  type: object
                  description: The last time that a replica was snapshotted, reset, synced and compared.
                  properties:
                    version: {type: integer, format: int64, description: The version that was audited.}
                    result:
                      type: string
                      enum: [Passed, Repaired, Unproven, Skipped, Failed]
                      description: Unproven means that the synced version passed, and the engine's own load was of other weights.
                    replica: {type: string, maxLength: 1024, description: The replica that was audited.}
                    message: {type: string, maxLength: 32768, description: "What differed, or why it was skipped."}
                    time: {type: string, format: date-time, maxLength: 64, description: When the audit ended.}
                repairs: {type: integer, format: int64, description: The updates that repaired a piece since the coordinator started.}
                hostMemory:
                  type: object
                  description: The host memory that this sync holds.
                  properties:
                    bytes: {type: integer, format: int64, description: The bytes on all nodes together.}
                    fullestNode: {type: string, maxLength: 253, description: The fullest node.}
                    fullestNodeBytes: {type: integer, format: int64, description: The bytes on that node.}
                    limitBytes: {type: integer, format: int64, description: The limit on that node.}
                conditions:
                  type: array
                  description: >-
                    Ready, Verified, MemoryPressure, GpuFallback, CopiesDiffer, DetectorFallback and Degraded. When nothing
                    progresses, Ready says why.
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316, description: The condition's name.}
                      status: {type: string, enum: ["True", "False", Unknown], description: Whether it holds.}
                      reason:
                        type: string
                        description: The cause, as one word in CamelCase.
                        maxLength: 1024
                        pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      message: {type: string, maxLength: 32768, description: "The cause, and what to do about it."}
                      lastTransitionTime: {type: string, format: date-time, maxLength: 64, description: When the status last changed.}
                      observedGeneration: {type: integer, format: int64, minimum: 0, description: The metadata.generation that it was computed from.}
