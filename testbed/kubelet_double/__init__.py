"""A double of the kubelet, which runs containers' commands as plain processes.

It has no images, mounts, users, cgroups or network namespaces. It refuses a pod that depends on anything
else that it cannot imitate.
"""
