"""A whole cluster, on which the chart can be installed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed import release
from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.kubelet_double.kubelet import KubeletDouble
from testbed.kubelet_double.launch import PAUSE
from testbed.kubelet_double.pod import Pod
from testbed.release import CHART, NAMESPACE
from testbed.waiting import until


class Cluster(ControlPlane):
    """A control plane with its controllers, and nodes named node-0, node-1 and so on."""

    def __init__(self, nodes: int = 2, *, flags: Sequence[str] = (), audit: bool = False) -> None:
        super().__init__(flags=flags, controllers=True, audit=audit)
        self.kubelet = KubeletDouble(self)
        self.nodes = [f"node-{number}" for number in range(nodes)]
        try:
            for node in self.nodes:
                self.kubelet.add_node(node)
        except BaseException:
            self.close()
            raise

    def install(self, values: Object | None = None, chart: Path = CHART) -> str:
        """Installs or upgrades with exactly these values, waits for the pods, and returns the notes."""
        notes = release.install(self, values, chart)
        self.wait_for_release()
        return notes

    def wait_for_release(self) -> None:
        try:
            until(self._rolled_out, "the agents and operators to be ready")
        except TimeoutError as error:
            raise TimeoutError(f"{error} The pods' logs end:\n{self.kubelet.logs(tail=10)}") from None

    def agents(self) -> list[Pod]:
        pods = self.kubelet.pods(NAMESPACE, {"app.kubernetes.io/component": "agent"})
        return sorted(pods, key=lambda pod: pod.node)

    def agent(self, node: str) -> Pod:
        return until(lambda: next((p for p in self.agents() if p.node == node), None), f"an agent on {node}")

    def operators(self) -> list[Pod]:
        return self.kubelet.pods(NAMESPACE, {"app.kubernetes.io/component": "operator"})

    def run(self, manifest: Object) -> Pod:
        """Creates a pod, and waits until it has started."""
        meta = self.api.create(manifest)["metadata"]
        return self.kubelet.pod(meta["name"], meta["namespace"])

    def close(self) -> None:
        self.kubelet.close()
        super().close()

    def _rolled_out(self) -> bool:
        self.kubelet.check()
        return release.rolled_out(self)


def rank_pod(
    name: str,
    node: str,
    labels: Mapping[str, str],
    *,
    namespace: str = "default",
    command: Sequence[str] = (PAUSE,),
    env: Mapping[str, str] = {},
    gate: bool = False,
) -> Object:
    """A pod that can reach its agent, and that Pod Security `restricted` admits.

    By default it runs no process, and a test joins in its name with the paths in `Pod.env`.
    """
    container = {
        "name": "rank",
        "image": "rank",
        "command": list(command),
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "socket", "mountPath": "/run/weightsync", "readOnly": True},
            {"name": "token", "mountPath": "/var/run/secrets/weightsync.io", "readOnly": True},
        ],
    }
    token = {"serviceAccountToken": {"audience": "weightsync", "path": "token"}}
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "readinessGates": [{"conditionType": "weightsync.io/current"}] if gate else [],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [
            {"name": "socket", "persistentVolumeClaim": {"claimName": "weightsync-socket", "readOnly": True}},
            {"name": "token", "projected": {"sources": [token]}},
        ],
    }
    metadata = {"name": name, "namespace": namespace, "labels": dict(labels)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
