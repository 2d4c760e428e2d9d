"""Nodes, and the watch that gives each of their pods a worker."""

import contextlib
import threading
from collections.abc import Mapping, Sequence

from testbed.api import Object, path_of
from testbed.control_plane import ControlPlane
from testbed.errors import ApiError, Unreachable, Unsupported
from testbed.kubelet_double.pod import Pod
from testbed.kubelet_double.site import Site
from testbed.kubelet_double.worker import Worker
from testbed.waiting import until

_CAPACITY = {"cpu": "64", "memory": "1Ti", "pods": "250"}


class KubeletDouble:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._workers: dict[str, Worker] = {}
        self._ignored: set[str] = set()

    def add_node(self, name: str, labels: Mapping[str, str] = {}, taints: Sequence[Object] = ()) -> None:
        """Registers a Ready node, and runs the pods that are bound to it."""
        ip = self._plane.sandbox.address()
        status = {
            "capacity": _CAPACITY,
            "addresses": [{"type": "InternalIP", "address": ip}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **labels}
        self._plane.api.create(
            {"kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}
        )
        # Admission has tainted it as not ready, and no node controller runs.
        self._plane.api.patch("Node", name, {"spec": {"taints": list(taints)}})
        threading.Thread(target=self._watch, args=(name, ip), daemon=True).start()

    def ignore(self, namespace: str) -> None:
        """Starts no more of its pods, which stay as the API server stored them."""
        self._ignored.add(namespace)

    def pods(self, namespace: str | None = None, labels: Mapping[str, str] = {}) -> list[Pod]:
        """Those that have started and are not being deleted. It works while the API server is down."""
        return [
            Pod(worker)
            for worker in self._all()
            if any(container.starts for container in worker.containers)
            and not worker.gone.is_set()
            and "deletionTimestamp" not in (meta := worker.pod["metadata"])
            and namespace in (None, meta["namespace"])
            and labels.items() <= meta.get("labels", {}).items()
        ]

    def pod(self, name: str, namespace: str = "default") -> Pod:
        """Waits until it has started."""

        def started() -> Pod | None:
            for worker in self._all():
                meta = worker.pod["metadata"]
                if worker.failure and (meta["name"], meta["namespace"]) == (name, namespace):
                    raise Unsupported(worker.failure)
            return next((pod for pod in self.pods(namespace) if pod.name == name), None)

        return until(started, f"pod {namespace}/{name} to start")

    def check(self) -> None:
        """Raises if there is a pod that the double could not run."""
        if failures := [worker.failure for worker in self._all() if worker.failure]:
            raise Unsupported("\n".join(failures))

    def logs(self, tail: int | None = None) -> str:
        """Of every pod so far, deleted or not. `tail` keeps that many lines of each."""
        lines = []
        for worker in self._all():
            pod = Pod(worker)
            lines.append(
                f"--- {pod.namespace}/{pod.name} on {pod.node} {worker.failure or worker.waiting_for}"
            )
            lines += pod.logs().splitlines()[-tail if tail else 0 :]
        return "\n".join(lines)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for worker in self._all():
            worker.gone.set()
        for worker in self._all():
            worker.join()

    def _all(self) -> list[Worker]:
        with self._lock:
            return list(self._workers.values())

    def _watch(self, node: str, ip: str) -> None:
        api, path, selector = self._plane.api, path_of("Pod", "", None), f"spec.nodeName={node}"
        while not self._closed.is_set():
            with contextlib.suppress(ApiError, Unreachable):
                listed = api.request("GET", f"{path}?fieldSelector={selector}")
                present = {pod["metadata"]["uid"] for pod in listed["items"]}
                for worker in self._all():
                    if worker.site.node_ip == ip and worker.pod["metadata"]["uid"] not in present:
                        worker.gone.set()
                for pod in listed["items"]:
                    self._observe(pod, ip, gone=False)
                version = listed["metadata"]["resourceVersion"]
                for event in api.watch(path, fieldSelector=selector, resourceVersion=version):
                    if event["type"] == "ERROR":
                        break
                    self._observe(event["object"], ip, gone=event["type"] == "DELETED")
            self._closed.wait(0.2)

    def _observe(self, pod: Object, node_ip: str, *, gone: bool) -> None:
        uid, sandbox = pod["metadata"]["uid"], self._plane.sandbox
        with self._lock:
            if worker := self._workers.get(uid):
                worker.pod = pod
                if gone:
                    worker.gone.set()
            elif not (gone or self._closed.is_set() or pod["metadata"]["namespace"] in self._ignored):
                site = Site(
                    folder=sandbox.folder / "pods" / str(len(self._workers)),
                    ip=node_ip if pod["spec"].get("hostNetwork") else sandbox.address(),
                    node_folder=sandbox.folder / "nodes" / pod["spec"]["nodeName"],
                    node_ip=node_ip,
                )
                self._workers[uid] = Worker(self._plane, pod, site)
                self._workers[uid].start()
