"""A real Kubernetes control plane on loopback, with a double in place of the kubelet."""
