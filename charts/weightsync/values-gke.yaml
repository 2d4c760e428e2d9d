# GKE Standard, with GKE's own driver installer and device plug-in. Autopilot refuses the agent's host folders.
# Where the GPU Operator manages the GPUs instead, use values-gpu-operator.yaml.

agent:
  # NCCL between nodes does not encrypt, so transport Auto takes it only with this.
  # trustedFabric: true
  pools:
    gpu:
      # GKE sets it to the GPU's type. Other nodes get the plain agent.
      nodeLabel: cloud.google.com/gke-accelerator
      # Size the agent's memory with `weightsync plan`.
      # resources: {requests: {cpu: 2, memory: 64Gi}, limits: {memory: 64Gi}}
      # GPU node pools may have more taints than nvidia.com/gpu, such as that of queued provisioning.
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      # GKE's runtime ignores NVIDIA_VISIBLE_DEVICES. Only a privileged container sees GPUs that it has not claimed.
      privileged: true
      volumes:
        - name: nvidia
          hostPath: {path: /home/kubernetes/bin/nvidia, type: DirectoryOrCreate}
        # On a new node the agent starts before the driver. A container's own /dev would never get the GPUs' files.
        - name: dev
          hostPath: {path: /dev, type: Directory}
      volumeMounts:
        - {name: nvidia, mountPath: /usr/local/nvidia, readOnly: true}
        - {name: dev, mountPath: /dev}
      env:
        # GKE's GPUDirect installers put NCCL's libraries in this folder too. Those come before the image's.
        - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
