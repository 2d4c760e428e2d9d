"""Real etcd and kube-apiserver, and optionally the controller manager and scheduler."""

import contextlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from testbed import servers
from testbed.api import Api, Object
from testbed.certificates import Authority
from testbed.errors import ApiError, Error, Unreachable
from testbed.sandbox import Process, Sandbox, free_ports, run
from testbed.tools import tool
from testbed.waiting import until

Self = TypeVar("Self", bound="ControlPlane")


class ControlPlane:
    """Serving once constructed, with RBAC and Pod Security admission. `flags` go to the API server.

    It listens on loopback, or on `host` for real kubelets.
    """

    def __init__(
        self,
        *,
        flags: Sequence[str] = (),
        controllers: bool = False,
        audit: bool = False,
        host: str | None = None,
    ) -> None:
        self.sandbox = Sandbox()
        # On an address of its own, the port stays free while the API server is stopped.
        self.host = host or self.sandbox.address()
        self.folder = self.sandbox.folder
        self.kubeconfig = self.folder / "kubeconfig"
        self._audit_log = self.folder / "audit.log"
        self._servers: dict[str, Process] = {}
        self._controllers: dict[str, list[str]] = {}
        try:
            self._start(
                [*flags, *(servers.audit(self._audit_log) if audit else [])], controllers, host is not None
            )
        except BaseException:
            self.sandbox.close()
            raise

    def _start(self, flags: list[str], controllers: bool, real_nodes: bool) -> None:
        self.port, *etcd_ports = free_ports(self.host, 3)
        etcd, peer = (f"http://{self.host}:{port}" for port in etcd_ports)
        self._spawn("etcd", servers.etcd(self.folder, etcd, peer))

        self.authority = Authority(self.folder / "ca")
        ca, token = self.authority.certificate, secrets.token_hex()
        # Also valid for 127.0.0.1, so that a test's proxy can serve with it.
        self.tls = self.authority.issue(
            self.folder / "tls", f"IP:{self.host}", "IP:127.0.0.1", f"IP:{servers.API_SERVICE}"
        )
        servers.write_kubeconfig(self.kubeconfig, f"https://{self.host}:{self.port}", ca, token)
        self.api = Api(self.host, self.port, ca, token)
        self._flags = [*servers.api_server(self.folder, self.host, self.port, etcd, self.tls, token), *flags]
        if controllers:
            self._controllers["kube-controller-manager"] = servers.controller_manager(
                self.kubeconfig, ca, real_nodes
            )
            self._controllers["kube-scheduler"] = servers.scheduler(self.kubeconfig)
        self.start_api_server()
        self.create_namespace("default")

    def start_api_server(self) -> None:
        self._spawn("kube-apiserver", self._flags)
        until(self._ready, "the API server to be ready", timeout=120)
        for name, arguments in self._controllers.items():
            self._spawn(name, arguments)

    def stop_api_server(self) -> None:
        """Kills it. `start_api_server` brings it back with the same address and data.

        The controllers go with it. Left running, they would back off for up to a minute after its return.
        """
        for name in (*self._controllers, "kube-apiserver"):
            self.sandbox.reap(self._servers.pop(name))

    def kubectl(self, *arguments: str | Path, input: str = "") -> str:
        return run([tool("kubectl"), *arguments], self.env, input)

    def helm(self, *arguments: str | Path, input: str = "") -> str:
        return run([tool("helm"), *arguments], self.env, input)

    @property
    def env(self) -> dict[str, str]:
        """The whole environment of kubectl and Helm, which keeps them from the user's own clusters."""
        return {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder), "PATH": "/usr/bin:/bin"}

    def create_namespace(self, name: str, enforce: str | None = None) -> None:
        """Makes it ready for pods, if it is not. `enforce` is a Pod Security level."""
        for body in (
            {"kind": "Namespace", "metadata": {"name": name}},
            {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
        ):
            try:
                self.api.create(body)
            except ApiError as error:
                if error.code != 409:
                    raise
        if enforce:
            labels = {"pod-security.kubernetes.io/enforce": enforce}
            self.api.patch("Namespace", name, {"metadata": {"labels": labels}})

    def requests(self, user: str) -> list[Object]:
        """The audit events of a user, one for each request so far. Needs `audit=True`."""
        # The last line may be half written.
        events = map(json.loads, self._audit_log.read_text().split("\n")[:-1])
        return list({e["auditID"]: e for e in events if e["user"].get("username") == user}.values())

    def close(self) -> None:
        self.api.close()
        self.sandbox.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self, name: str, arguments: list[str]) -> None:
        self._servers[name] = self.sandbox.spawn([tool(name), *arguments], self.folder / f"{name}.log", {})

    def _ready(self) -> bool:
        for name, server in self._servers.items():
            if server.poll() is not None:
                log = (self.folder / f"{name}.log").read_text(errors="replace")
                raise Error(f"{name} exited with {server.returncode}. Its log ends:\n{log[-2000:]}")
        with contextlib.suppress(ApiError, Unreachable):
            return bool(self.api.request("GET", "/readyz"))
        return False
