# docs/kubernetes.md describes each value.

image:
  repository: weightsync
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where trainers and engines run. Each must exist, and gets the claim `weightsync-socket`.
# So does any namespace with the label weightsync.io/client=true.
clientNamespaces: [default]

# Where the cluster serves MutatingAdmissionPolicy, pods with the label weightsync.io/sync get the socket and a token.
injectPods: true

logLevel: info

# Your own two Secrets, each with tls.crt, tls.key and ca.crt. With neither, the chart generates them.
tls:
  agentSecret: ""
  operatorSecret: ""
  # Has cert-manager issue and renew them, from an authority of their own.
  certManager:
    enabled: false

agent:
  # With limits.memory, the agent keeps weights within that less memoryHeadroom.
  # Without it, within half the node's memory. Either way it takes only what the node has available.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  memoryHeadroom: 1Gi
  hostNetwork: false
  # RDMA and NCCL do not encrypt. With true, transport Auto may use them between nodes.
  trustedFabric: false
  # The pod's interfaces that TCP sends weights by, such as [net1, net2] or ["ib*"]. With none, that of the pod's address.
  interfaces: []
  tcpConnections: 4
  port: 7410
  metricsPort: 7411
  # Folders on each node. socketDir cannot change while the chart is installed.
  socketDir: /run/weightsync
  stateDir: /var/lib/weightsync
  updateStrategy:
    type: RollingUpdate
    maxUnavailable: 1
  # Empty means system-node-critical.
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
  podLabels: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  seLinuxOptions: {}
  runtimeClassName: ""
  privileged: false
  gpu:
    # `all` shows the agent every NVIDIA GPU without claiming one.
    visibleDevices: ""
    driverCapabilities: compute,utility
    # What the agent may allocate on each GPU that has a rank. Its context and NCCL take more.
    memoryLimit: 1Gi
  rdma:
    resources: {}
    networks: []
    lockMemory: false
  # Nodes whose agents differ from the rest, such as
  # {gpu: {nodeLabel: nvidia.com/gpu.present, runtimeClassName: nvidia}}
  pools: {}

operator:
  replicas: 2
  leaseSeconds: 15
  metricsPort: 7411
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}

monitoring:
  # For the PodMonitor and the PrometheusRule, if your Prometheus selects them by label.
  labels: {}
  # These two need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    # Where your people read docs/alerts.md.
    runbookUrl: docs/alerts.md
    disabled: []
    # By alert, such as {WeightSyncReplicaLagging: {for: 1h}}.
    overrides: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: true
    namespace: ""
    labels: {grafana_dashboard: "1"}
