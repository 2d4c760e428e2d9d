"""What an installed chart is asked, whichever tool installed it."""

from testbed.cluster import rank_pod
from testbed.release import NAMESPACE


def lasting(cluster):
    """The identity and content of what no upgrade may replace."""
    kinds = {"Secret": NAMESPACE, "PersistentVolume": None, "PersistentVolumeClaim": "default"}
    found = {
        body["metadata"]["name"]: (body["metadata"]["uid"], body.get("data"), body.get("spec"))
        for kind, namespace in kinds.items()
        for body in cluster.api.find(kind, namespace, "app.kubernetes.io/name=weightsync")
        if "deletionTimestamp" not in body["metadata"]
    }
    assert len(found) == 4, sorted(found)
    return found


def injects(cluster):
    """Whether a pod with the label and no volume is given the socket and a token."""
    manifest = rank_pod("labelled", "node-0", {"weightsync.io/sync": "policy"})
    del manifest["spec"]["volumes"], manifest["spec"]["containers"][0]["volumeMounts"]
    spec = cluster.api.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", manifest)["spec"]
    return {volume["name"] for volume in spec.get("volumes", [])} == {"weightsync-socket", "weightsync-token"}
