"""`weightsync apply` and `weightsync delete`: configuring agents without Kubernetes."""
