"""The client's part of an offload."""
