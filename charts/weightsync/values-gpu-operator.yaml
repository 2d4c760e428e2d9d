# Any cluster whose GPUs NVIDIA's GPU Operator manages.

agent:
  # RDMA and NCCL between nodes do not encrypt, so transport Auto takes them only with this.
  # trustedFabric: true
  pools:
    gpu:
      # The GPU Operator sets it. Other nodes get the plain agent, since they cannot run NVIDIA's runtime class.
      # The agent keeps GPUs open, which can hold up a driver upgrade. From GPU Operator 26.7, the label
      # nvidia.com/gpu.deploy.client instead makes it stop this agent meanwhile.
      nodeLabel: nvidia.com/gpu.present
      nodeLabelValues: ["true"]
      # Size the agent's memory with `weightsync plan`.
      # resources: {requests: {cpu: 2, memory: 64Gi}, limits: {memory: 64Gi}}

      # These two show the agent every GPU without claiming one.
      runtimeClassName: nvidia
      gpu:
        visibleDevices: all
      # With the NRI plug-in that runtime class does not exist. Replace both with this annotation, and add the
      # release's namespace to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES in the GPU Operator's toolkit.env.
      # podAnnotations: {nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all}

      # If the toolkit ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers:
      # privileged: true

      # With the Network Operator's shared RDMA devices, under the name that your NicClusterPolicy gives them. The
      # agent also needs an address on each: the node's, or one from rdma.networks.
      # rdma: {resources: {rdma/rdma_shared_device_a: 1}, lockMemory: true}
      # hostNetwork: true
