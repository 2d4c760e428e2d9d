"""What a root pod can do to its node's socket."""

import pytest

from testbed.errors import ApiError
from testbed.guest.container_images import EXAMPLES_IMAGE
from testbed.guest.node import PATIENCE
from testbed.waiting import until

SCRIPT = "id -u; cd /run/weightsync && test -S agent.sock && ! rm agent.sock && ! touch other"


def root_pod(**claim):
    container = {
        "name": "root",
        "image": EXAMPLES_IMAGE,
        "command": ["sh", "-c", SCRIPT],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "socket", "mountPath": "/run/weightsync", "readOnly": False}],
    }
    volume = {"name": "socket", "persistentVolumeClaim": {"claimName": "weightsync-socket", **claim}}
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": [volume]}
    # The label gives this one the socket, beside the pod's own volume.
    look = ["test", "-S", "/run/weightsync/agent.sock"]
    spec["initContainers"] = [{"name": "look", "image": EXAMPLES_IMAGE, "command": look}]
    metadata = {"name": "root", "namespace": "lax", "labels": {"weightsync.io/sync": "any"}}
    return {"kind": "Pod", "metadata": metadata, "spec": spec}


def test_root_in_a_labelled_namespace_sees_the_socket_and_cannot_replace_it(cluster):
    cluster.install()
    cluster.create_namespace("lax", enforce="baseline")
    cluster.kubectl("label", "namespace", "lax", "weightsync.io/client=true")
    with pytest.raises(ApiError, match="may only be read"):
        cluster.api.create(root_pod())

    cluster.api.create(root_pod(readOnly=True))
    phase = lambda: cluster.api.get("Pod", "root", "lax")["status"]["phase"]  # noqa: E731
    until(lambda: phase() in ("Succeeded", "Failed"), "the pod to end", PATIENCE, pause=1)
    lines = cluster.kubectl("logs", "root", "--namespace=lax", "--container=root").splitlines()
    assert phase() == "Succeeded", lines
    assert "0" in lines
    assert sum(line.endswith("Read-only file system") for line in lines) == 2
    cluster.kubectl("delete", "namespace", "lax")
