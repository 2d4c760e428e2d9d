"""Real Argo CD, beside a control plane: its repository server, its application controller and Redis."""

import json
import socket
from pathlib import Path

from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.errors import Error
from testbed.sandbox import Process, free_ports
from testbed.tools import ROOT
from testbed.waiting import until

PREFIX = ROOT / "build" / "gitops"
# Argo CD 3.4 renders with Helm 3.
PACKAGES = ("argocd-cli 3.4.*", "kubernetes-helm 3.*", "redis-server 8.*", "flux 2.8.*")
BIN = PREFIX / "bin"
_NAMESPACE = "argocd"
_API = f"/apis/argoproj.io/v1alpha1/namespaces/{_NAMESPACE}"
_REFRESH = "argocd.argoproj.io/refresh"


class ArgoCd:
    """Has default settings, and runs until the control plane is closed.

    Install `PACKAGES` first, and then enter a network namespace: the controller listens on every address.
    """

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._servers: dict[str, Process] = {}
        self._configure()
        host = plane.sandbox.address()
        redis, repositories, *metrics = free_ports(host, 4)
        self._spawn("redis-server", "--bind", host, "--port", str(redis), "--protected-mode", "no")
        self._spawn(
            "argocd-repo-server",
            *(f"--redis={host}:{redis}", f"--address={host}", f"--port={repositories}", "--disable-tls"),
            *(f"--metrics-address={host}", f"--metrics-port={metrics[0]}"),
        )
        until(lambda: self._listens(host, redis) and self._listens(host, repositories), "Argo CD to listen")
        self._spawn(
            "argocd-application-controller",
            *(f"--redis={host}:{redis}", f"--repo-server={host}:{repositories}", "--repo-server-plaintext"),
            *(f"--namespace={_NAMESPACE}", f"--metrics-port={metrics[1]}"),
        )

    def add(self, name: str, repository: Path, path: str, namespace: str) -> None:
        """An Application that follows HEAD, prunes and heals, and ignores no difference."""
        spec = {
            "project": "default",
            "source": {"repoURL": repository.as_uri(), "path": path, "targetRevision": "HEAD"},
            "destination": {"server": "https://kubernetes.default.svc", "namespace": namespace},
            "syncPolicy": {"automated": {"prune": True, "selfHeal": True}},
        }
        self._create("Application", name, spec)

    def application(self, name: str) -> Object:
        self._check()
        return self._plane.api.request("GET", f"{_API}/applications/{name}")

    def refresh(self, name: str) -> Object:
        """Has it fetch and render again with no cache, and returns the status that results."""
        patch = {"metadata": {"annotations": {_REFRESH: "hard"}}}
        self._plane.api.request("PATCH", f"{_API}/applications/{name}", patch, "application/merge-patch+json")

        def refreshed() -> Object | None:
            body = self.application(name)
            return None if _REFRESH in body["metadata"].get("annotations", {}) else body["status"]

        return until(refreshed, "Argo CD to refresh", timeout=180, pause=0.5)

    def wait(self, name: str, revision: str) -> Object:
        """Returns the status once the commit has been applied, and is Synced and Healthy."""

        def settled() -> Object | None:
            body = self.application(name)
            status = body.get("status", {})
            sync, operation = status.get("sync", {}), status.get("operationState", {})
            applied = operation.get("syncResult", {}).get("revision") == sync.get("revision") == revision
            done = applied and operation["phase"] == "Succeeded" and "operation" not in body
            healthy = status.get("health", {}).get("status") == "Healthy"
            return status if done and healthy and sync["status"] == "Synced" else None

        try:
            return until(settled, f"Argo CD to apply {revision}", timeout=240, pause=0.5)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{_summary(self.application(name).get('status', {}))}") from None

    def _configure(self) -> None:
        plane = self._plane
        definitions = "".join(json.dumps(_definition(kind)) for kind in ("Application", "AppProject"))
        plane.kubectl("create", "-f", "-", input=definitions)
        plane.kubectl("wait", "--for=condition=Established", "-f", "-", input=definitions)
        plane.create_namespace(_NAMESPACE)
        common = {"namespace": _NAMESPACE, "labels": {"app.kubernetes.io/part-of": "argocd"}}
        plane.api.create({"kind": "ConfigMap", "metadata": {"name": "argocd-cm", **common}})
        key = {"server.secretkey": "unused"}
        plane.api.create(
            {"kind": "Secret", "metadata": {"name": "argocd-secret", **common}, "stringData": key}
        )
        anything = {
            "sourceRepos": ["*"],
            "destinations": [{"server": "*", "namespace": "*"}],
            "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
        }
        self._create("AppProject", "default", anything)

    def _create(self, kind: str, name: str, spec: Object) -> None:
        body = {"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self._plane.api.request("POST", f"{_API}/{kind.lower()}s", body)

    def _spawn(self, name: str, *arguments: str) -> None:
        folder = self._plane.folder / name
        folder.mkdir()
        env = {
            **self._plane.env,
            "PATH": f"{BIN}:{self._plane.env['PATH']}",
            "TMPDIR": str(folder),
            "ARGOCD_BINARY_NAME": name,
            # Makes KUBECONFIG stand for the cluster that Argo CD would run in.
            "ARGOCD_FAKE_IN_CLUSTER": "true",
            "ARGOCD_GPG_ENABLED": "false",
            "ARGOCD_ASK_PASS_SOCK": str(folder / "ask.sock"),
        }
        program = BIN / ("argocd" if name.startswith("argocd") else name)
        log = folder.with_suffix(".log")
        self._servers[name] = self._plane.sandbox.spawn([program, *arguments], log, env, folder)

    def _listens(self, host: str, port: int) -> bool:
        self._check()
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    def _check(self) -> None:
        for name, server in self._servers.items():
            if server.poll() is not None:
                log = (self._plane.folder / f"{name}.log").read_text(errors="replace")
                raise Error(f"{name} exited with {server.returncode}. Its log ends:\n{log[-2000:]}")


def _definition(kind: str) -> Object:
    """A CRD that admits any object. The package has only the program."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [version],
        },
    }


def _summary(status: Object) -> str:
    operation = status.get("operationState", {})
    summary = {
        **{key: status.get(key, {}).get("status") for key in ("sync", "health")},
        "conditions": status.get("conditions"),
        "operation": [operation.get("phase"), operation.get("message")],
        "not synced": [each for each in status.get("resources", []) if each.get("status") != "Synced"],
    }
    return json.dumps(summary, indent=1)
