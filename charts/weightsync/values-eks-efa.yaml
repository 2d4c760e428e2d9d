# EKS, with GPU nodes that have EFA interfaces and run the EKS-optimized AL2023 NVIDIA AMI.
#
# - Give each WeightSync `transfer.transport: RDMA`, and run all its ranks on these nodes. EFA then carries its weights,
#   outside TLS. Under Auto they stay on TCP.
# - Leave agent.trustedFabric off. With it Auto would prefer NCCL, which takes sockets here: the image has no
#   aws-ofi-nccl.
# - The nodes must be in one Availability Zone, and in a security group that allows all traffic to and from itself.

agent:
  pools:
    efa:
      # The EFA device plug-in chooses its nodes by type too.
      nodeLabel: node.kubernetes.io/instance-type
      nodeLabelValues:
        - p4d.24xlarge
        - p4de.24xlarge
        - p5.48xlarge
        - p5e.48xlarge
        - p5en.48xlarge
        - p6-b200.48xlarge
        - p6-b300.48xlarge
      # Size the agent's memory with `weightsync plan`. It needs no huge pages, as it sets FI_EFA_FORK_SAFE.
      # resources: {requests: {cpu: 2, memory: 64Gi}, limits: {memory: 64Gi}}
      # The device plug-in gives each EFA device to one pod, and jobs claim them all. A privileged agent shares them
      # without a claim, and may lock memory. If your jobs leave a device free, this replaces `privileged`:
      # rdma: {resources: {vpc.amazonaws.com/efa: 1}, lockMemory: true}
      privileged: true
      # NVIDIA's runtime is this AMI's default, so there is no runtime class.
      gpu:
        visibleDevices: all
      env:
        # The AMI has no libfabric, so the agent uses the image's 1.17. For a newer one, add it to the image and
        # name it in WEIGHTSYNC_FABRIC_LIBRARY.
        - {name: FI_PROVIDER, value: efa}
        # Otherwise 1.17 emulates reads on p4d and p4de. This aborts the agent where EFA cannot read, as on p3dn
        # and g4dn, so check an instance type before you add it above.
        - {name: FI_EFA_USE_DEVICE_RDMA, value: "1"}
    # GPU nodes of any other type. The AMI sets this label from Kubernetes 1.35; before that, set it on the node group.
    gpu:
      nodeLabel: nvidia.com/gpu.present
      nodeLabelValues: ["true"]
      gpu:
        visibleDevices: all
