"""Which parts of a pod's spec the double accepts."""

from testbed.api import Object
from testbed.errors import Unsupported

_POD = {
    *("containers", "volumes", "restartPolicy", "readinessGates", "terminationGracePeriodSeconds"),
    *("hostNetwork", "nodeName", "serviceAccount", "serviceAccountName"),
    # Admission and the scheduler have acted on these.
    *("affinity", "automountServiceAccountToken", "nodeSelector", "preemptionPolicy", "priority"),
    *("priorityClassName", "schedulerName", "tolerations", "topologySpreadConstraints"),
    # These need a container runtime, and are not enforced.
    *("dnsPolicy", "enableServiceLinks", "imagePullSecrets", "securityContext"),
}
_CONTAINER = {
    *("name", "command", "args", "env", "ports", "volumeMounts", "readinessProbe", "livenessProbe"),
    # These need a container runtime, and are not enforced.
    *("image", "imagePullPolicy", "resources", "securityContext"),
    *("terminationMessagePath", "terminationMessagePolicy"),
}
_PROBE = {
    *("httpGet", "initialDelaySeconds", "periodSeconds", "timeoutSeconds"),
    *("failureThreshold", "successThreshold"),
}


def only(part: Object, known: set[str], where: str) -> None:
    if unknown := sorted(set(part) - known):
        raise Unsupported(f"the kubelet double does not imitate {', '.join(unknown)} in {where}")


def check(spec: Object) -> None:
    """Volumes and variables are checked as they are made."""
    only(spec, _POD, "a pod")
    for container in spec["containers"]:
        only(container, _CONTAINER, "a container")
        if not container.get("command"):
            raise Unsupported(f"container {container['name']} needs a command, because there are no images")
        for mount in container.get("volumeMounts", []):
            only(mount, {"name", "mountPath", "readOnly"}, "a volume mount")
        for probe in filter(None, map(container.get, ("readinessProbe", "livenessProbe"))):
            only(probe, _PROBE, "a probe")
            only(probe["httpGet"], {"path", "port", "scheme"}, "a probe")
            if probe["httpGet"]["scheme"] != "HTTP" or probe["successThreshold"] != 1:
                raise Unsupported("the kubelet double's probes are plain HTTP, and pass on one success")
