"""What a kubelet reports about a pod."""

from testbed.api import Object
from testbed.kubelet_double.container import Container, now
from testbed.kubelet_double.site import Site


def pod_status(pod: Object, site: Site, containers: list[Container], previous: Object) -> Object:
    """A strategic merge patch, which leaves other writers' conditions alone."""
    phase = "Running" if any(container.starts for container in containers) else "Pending"
    if containers and all(container.finished for container in containers):
        phase = "Failed" if any(container.exit_code for container in containers) else "Succeeded"
    ready = bool(containers) and all(container.ready for container in containers)
    observed = {entry["type"]: entry["status"] for entry in pod["status"].get("conditions", [])}
    gates = all(
        observed.get(gate["conditionType"]) == "True" for gate in pod["spec"].get("readinessGates", [])
    )
    since = {(c["type"], c["status"]): c["lastTransitionTime"] for c in previous.get("conditions", [])}
    wanted = {"Initialized": True, "ContainersReady": ready, "Ready": ready and gates}
    return {
        "phase": phase,
        "startTime": previous.get("startTime", now()),
        "hostIP": site.node_ip,
        "podIP": site.ip,
        "podIPs": [{"ip": site.ip}],
        "containerStatuses": [container.status() for container in containers],
        "conditions": [
            {"type": kind, "status": str(value), "lastTransitionTime": since.get((kind, str(value)), now())}
            for kind, value in wanted.items()
        ],
    }
