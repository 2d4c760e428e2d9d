"""A small Kubernetes client, much quicker than starting kubectl."""

import http.client
import json
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from testbed.errors import ApiError, Unreachable

Object = dict[str, Any]

_GROUPS = {
    "apps/v1": ("DaemonSet", "Deployment", "ReplicaSet"),
    "batch/v1": ("Job",),
    "coordination.k8s.io/v1": ("Lease",),
    "events.k8s.io/v1": ("Event",),
    "rbac.authorization.k8s.io/v1": ("Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"),
    "weightsync.io/v1alpha1": ("WeightSync",),
}
_CLUSTER_SCOPED = ("Namespace", "Node", "PersistentVolume", "ClusterRole", "ClusterRoleBinding")


def version_of(kind: str) -> str:
    return next((version for version, kinds in _GROUPS.items() if kind in kinds), "v1")


def path_of(kind: str, name: str = "", namespace: str | None = "default") -> str:
    """`name` may end in a subresource, as in `trainer/status`. No namespace means all."""
    version = version_of(kind)
    scope = f"/namespaces/{namespace}" if namespace and kind not in _CLUSTER_SCOPED else ""
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{kind.lower()}s/{name}".rstrip("/")


class Api:
    """Thread-safe. Raises `ApiError` when refused, and `Unreachable` when not answered."""

    def __init__(self, host: str, port: int, authority: Path, token: str) -> None:
        self._address = host, port
        self._context = ssl.create_default_context(cafile=authority)
        self._headers = {"Authorization": f"Bearer {token}"}
        self._lock = threading.Lock()
        self._idle: list[http.client.HTTPSConnection] = []

    def get(self, kind: str, name: str, namespace: str = "default") -> Object:
        return self.request("GET", path_of(kind, name, namespace))

    def find(self, kind: str, namespace: str | None = "default", labels: str = "") -> list[Object]:
        query = urlencode({"labelSelector": labels})
        items: list[Object] = self.request("GET", f"{path_of(kind, '', namespace)}?{query}")["items"]
        return items

    def create(self, body: Object) -> Object:
        """`apiVersion` may be left out."""
        path = path_of(body["kind"], "", body["metadata"].get("namespace", "default"))
        body = {"apiVersion": version_of(body["kind"]), **body}
        return self.request("POST", f"{path}?fieldValidation=Strict", body)

    def patch(
        self, kind: str, name: str, patch: Object, namespace: str = "default", *, strategic: bool = False
    ) -> Object:
        content = f"application/{'strategic-' if strategic else ''}merge-patch+json"
        return self.request("PATCH", path_of(kind, name, namespace), patch, content)

    def delete(self, kind: str, name: str, namespace: str = "default", **options: Any) -> None:
        """`options` are fields of DeleteOptions, such as `gracePeriodSeconds`."""
        self.request("DELETE", path_of(kind, name, namespace), {"propagationPolicy": "Background", **options})

    def token(self, pod: Object, audience: str | None = "weightsync", seconds: int = 3600) -> str:
        """A token bound to a stored pod. With no audience, it is for the API server."""
        meta = pod["metadata"]
        spec = {
            "audiences": [audience] if audience else [],
            "expirationSeconds": seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]},
        }
        path = path_of("ServiceAccount", f"{pod['spec']['serviceAccountName']}/token", meta["namespace"])
        return str(self.request("POST", path, {"spec": spec})["status"]["token"])

    def request(
        self, method: str, path: str, body: Object | None = None, content: str = "application/json"
    ) -> Object:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        reused, connection = connection is not None, connection or self._connect(timeout=60)
        try:
            payload = None if body is None else json.dumps(body).encode()
            connection.request(method, path, payload, {**self._headers, "Content-Type": content})
            response = connection.getresponse()
            text = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            # The server may have closed the connection while it was idle.
            if reused and not isinstance(error, TimeoutError):
                return self.request(method, path, body, content)
            raise Unreachable(f"{method} {path} got no answer: {error}") from error
        with self._lock:
            self._idle.append(connection)
        reply: Object = json.loads(text) if text.startswith("{") else {"message": text}
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {path} got {response.status}: {reply.get('message')}")
        return reply

    def watch(self, path: str, **query: str) -> Iterator[Object]:
        """Yields events until the server ends the watch."""
        try:
            with closing(self._connect(timeout=None)) as connection:
                connection.request("GET", f"{path}?{urlencode({'watch': 1, **query})}", None, self._headers)
                response = connection.getresponse()
                if response.status >= 400:
                    raise ApiError(response.status, f"Watching {path} got {response.status}.")
                yield from map(json.loads, response)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unreachable(f"The watch of {path} broke: {error}") from error

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _connect(self, timeout: float | None) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(*self._address, timeout=timeout, context=self._context)
