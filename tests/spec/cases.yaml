# What the API server and the agent must both accept and both refuse. tests/cluster/test_crd.py runs it.
#
# Each value is put `at` its path in the smallest valid spec, beside the fields in `with`. Both refusals must
# name the path's last field, and contain `says`. In text, <a*3> stands for aaa. `!list [2, x#]` stands for
# [x0, x1], and `!map [2, x]` for {k0: x, k1: x}.

# Rules
- at: trainer.expertParallel
  with: {trainer.backend: verl}
  valid: [1]
  invalid: [2, 8]
  says: "verl is supported with FSDP2 only, and expert parallelism needs backend: miles"
- at: trainer.expertParallel
  with: {trainer.backend: verl, trainer.strategy: megatron}
  invalid: [8]
  says: "expert parallelism needs backend: miles"
- at: trainer.expertParallel
  with: {trainer.backend: miles, trainer.strategy: megatron}
  valid: [8]
- at: trainer.strategy
  with: {trainer.backend: verl}
  valid: [fsdp2, null]
  invalid: [ddp, fsdp1, zero3, megatron]
  says: "verl is supported with FSDP2 only; set strategy: fsdp2"
- at: trainer.strategy
  with: {trainer.backend: trl}
  valid: [ddp, fsdp1, fsdp2, zero3]
  invalid: [megatron]
  says: "trl has no Megatron trainer; set strategy: ddp, fsdp1, fsdp2 or zero3"
- at: transfer.detector
  with: {transfer.mode: Full}
  valid: [Snapshot]
  invalid: [AdamW]
  says: "AdamW finds deltas, so it needs mode: Delta"
- at: checker.verifyEvery
  with: {transfer.detector: AdamW}
  valid: [1, null]
  invalid: [0, 2]
  says: "only verification catches a change that the AdamW detector missed; set verifyEvery: 1"
- at: checker.scope
  valid: [Auto, All]
  invalid: [Adapter]
  says: "Adapter needs spec.lora.mode: Adapter"
- {at: checker.scope, with: {lora.mode: Merged}, invalid: [Adapter], says: Adapter needs}
- {at: checker.scope, with: {lora.mode: Adapter}, valid: [Adapter, All]}

# Objects and enums
- {at: transfer, valid: [{}, null], invalid: [[], Delta, {Mode: Delta}]}
- {at: transfer.mode, valid: [null], invalid: [delta, "Delta ", "", 1, [Delta]]}
- {at: trainer.strategy, invalid: ["", FSDP2, fsdp]}
- {at: lora.mode, invalid: [none, false]}

# Whole numbers
- {at: trainer.expertParallel, valid: [2147483647], invalid: [0, 2147483648]}
- {at: rollouts.0.minReplicas, valid: [0, 2147483647], invalid: [-1, 2147483648]}
- {at: checker.verifyEvery, valid: [0, 2147483647], invalid: [-1, 2147483648]}
- {at: checker.auditEvery, valid: [1, 2147483647], invalid: [0, 2147483648]}
- at: transfer.fullEvery
  valid: [0, 2.0, 2147483647]
  invalid: [-1, 2147483648, 18446744073709551616, 1.5, "1", true]

# Durations
- at: transfer.timeout
  valid: [100ms, 0.1s, 720h, 43200m, 1h30m, 30s1m, 1.5h, 1.000001s, 05m, 719h59m59s1000ms, <0*30>1s]
  invalid: [99.999999ms, 720h0.000001ms, 0s, "0", "", "30", 1d, 5M, 5 m, " 5m", "5m\n", -5m, +5m, .5h, 5.m,
            1.0000001s, 500000us, 1e3s, inf, <9*20>h, ５m]
  says: must be a duration such as "30s" or "5m", from 100ms to 720h
- {at: transfer.timeout, invalid: [30, <0*31>1s]}
- at: rollouts.0.staleAfter
  valid: ["0", 0s, 720h]
  invalid: [-1s, 720h1ms, "00", "10"]
  says: must be a duration such as "30s" or "5m", from 0 to 720h
- {at: checker.keepFailedSnapshot, valid: ["0", 720h], invalid: [-1s, 721h], says: from 0 to 720h}
- {at: checker.rejectNonFinite, valid: [true, false], invalid: ["true", 1]}

# Quantities
- at: hostMemory.limit
  valid: [64Gi, 1.5G, .5Ti, 1.Gi, 1k, 1E, "1", 1, 0.5Ki, "12e6", "1E+9", "4e18", "1e09", 4Ei, 4096Pi,
          "4611686018427387904", 4611686018427387904, <0*17>1Gi]
  invalid: [0, -1, "0", 0.0Gi, -1Gi, +1Gi, "", Gi, ., 64GB, 64gi, 64K, 64ki, 500m, 64 Gi, " 1Gi", "1,5Gi", "1e-3",
            "1e", "1e19", "1e999999999", 1e3Gi, "0x10", nan, 4.000000001Ei, 16Ei, "4611686018427387905",
            4611686018427387905, <9*18>Ei]
  says: must be a positive quantity of bytes, such as "64Gi", up to 4Ei
- {at: hostMemory.limit, invalid: [1.5, true, [1], <0*18>1Gi]}

# Groups
- at: rollouts.0.name
  valid: [a, Actors 2, <a*253>, <é*126>a, null]
  invalid: ["", <é*127>]
  says: must have 1 to 253 bytes
- {at: rollouts.0.name, invalid: [<a*254>, 1]}
- at: rollouts
  valid:
    - [{selector: {}}, {name: Default, selector: {}}]
    - !list [64, {name: g#, selector: {}}]
  invalid:
    - []
    - [null]
    - {selector: {}}
    - [{selector: {}}, {selector: {}}]
    - [{selector: {}}, {name: default, selector: {}}]
    - [{name: a, selector: {}}, {name: b, selector: {}}, {name: a, selector: {}}]
- {at: rollouts, invalid: [!list [65, {name: g#, selector: {}}]], says: must have at most 64 items}

# Globs
- at: transfer.exclude
  valid: [[], ["*.inv_freq", "*.inv_freq"], [""], [<a*1024>], [<é*512>], !list [4096, a#]]
  invalid: [a, [1], [null], [<a*1025>]]
- {at: transfer.exclude, invalid: [[<é*512>a]], says: must have at most 1024 bytes}
- {at: transfer.exclude, invalid: [!list [4097, a]], says: must have at most 4096 items}
- {at: checker.skip, valid: [[<a*1024>], !list [4096, a]], invalid: [[<é*513>], !list [4097, a]]}

# Selectors
- {at: trainer.selector, valid: [{matchLabels: {}, matchExpressions: []}], invalid: [{job: grpo}, job=grpo]}
- at: trainer.selector.matchLabels
  valid: [{A-b_c.9: x}, {app.kubernetes.io/name: x}, {<a*63>: x}, {<a*253>/<b*63>: x}]
  invalid: [{"": x}, {<a*64>: x}, {<a*254>/b: x}, {/a: x}, {a/: x}, {a/b/c: x}, {A/b: x}, {a_b/c: x}, {a..b/c: x},
            {a-.b/c: x}, {-a: x}, {a.: x}, {a b: x}, {é: x}, {"a\n": x}]
  says: "each key must be a label key: an optional DNS prefix and '/', then up to 63 letters, digits"
- at: trainer.selector.matchLabels
  valid: [{a: ""}, {a: null}, {a: A-b_c.9}, {a: <a*63>}, !map [64, x]]
  invalid: [{a: <a*64>}, {a: a/b}, {a: -a}, {a: a_}, {a: "*"}, {a: "a\n"}, {a: 1}, {a: true}, [a], !map [65, x]]
- at: trainer.selector.matchExpressions
  valid:
    - [{key: a, operator: In, values: [""]}, {key: a, operator: NotIn, values: [b, b]}]
    - [{key: a, operator: Exists}, {key: a, operator: DoesNotExist, values: []}]
  invalid:
    - [{key: a, operator: In}]
    - [{key: a, operator: NotIn, values: []}]
    - [{key: a, operator: Exists, values: [b]}]
    - [{key: a, operator: DoesNotExist, values: [""]}]
  says: In and NotIn need values, and Exists and DoesNotExist take none
- at: trainer.selector.matchExpressions
  valid: [!list [64, {key: a, operator: Exists}]]
  invalid: [[{key: a}], [{operator: Exists}], [{key: a, operator: Gt, values: ["1"]}], [null],
            !list [65, {key: a, operator: Exists}]]
- at: rollouts.0.selector.matchExpressions.0.key
  with: {rollouts.0.selector.matchExpressions: [{operator: Exists}]}
  valid: [a.b/C, <a*253>/<b*63>]
  invalid: ["", <a*64>, <a*254>/b, A/b, a/b/c, a b]
- at: rollouts.0.selector.matchExpressions.0.values
  with: {rollouts.0.selector.matchExpressions: [{key: a, operator: In}]}
  valid: [[<a*63>], !list [1024, v#]]
  invalid: [[<a*64>], [a b], [1], [null], a, !list [1025, v#]]
