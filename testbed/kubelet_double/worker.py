"""The thread that takes one pod from its volumes to its deletion."""

import contextlib
import threading
import time

from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.errors import ApiError, Unreachable
from testbed.kubelet_double import features
from testbed.kubelet_double.container import Container
from testbed.kubelet_double.launch import Launch
from testbed.kubelet_double.site import Site
from testbed.kubelet_double.status import pod_status
from testbed.kubelet_double.volumes import Volumes

_TICK_SECONDS = 0.1
_REFRESH_SECONDS = 2.0


class Worker(threading.Thread):
    """The watch replaces `pod` and sets `gone`. `lock` guards the containers."""

    def __init__(self, plane: ControlPlane, pod: Object, site: Site) -> None:
        super().__init__(daemon=True)
        self._plane, self.pod, self.site = plane, pod, site
        self._name, self._namespace, self._uid = (pod["metadata"][k] for k in ("name", "namespace", "uid"))
        self.volumes = Volumes(plane.api, pod, site)
        self.containers: list[Container] = []
        self.lock = threading.RLock()
        self.gone = threading.Event()
        self.held = False
        self.waiting_for = ""
        self.failure = ""
        self._reported: Object = {}
        self._refresh_due = 0.0
        self._kill_due: float | None = None

    def run(self) -> None:
        while not self.gone.is_set():
            try:
                self._step()
            except Exception as error:
                self.failure = f"Pod {self._namespace}/{self._name} cannot run: {error}."
                self._kill()
            with contextlib.suppress(ApiError, Unreachable):
                self._report()
            self.gone.wait(_TICK_SECONDS)
        self._kill()

    def _step(self) -> None:
        if self.failure:
            return
        deleted = "deletionTimestamp" in self.pod["metadata"]
        if not deleted and time.monotonic() >= self._refresh_due:
            self._prepare()
        with self.lock:
            if deleted and self._kill_due is None:
                self._kill_due = time.monotonic() + self.pod["metadata"]["deletionGracePeriodSeconds"]
                for container in self.containers:
                    container.terminate()
            if self._kill_due is not None and time.monotonic() >= self._kill_due:
                self._kill()
            for container in self.containers:
                container.step(may_start=not deleted and not self.held)

    def _prepare(self) -> None:
        pod, site, plane = self.pod, self.site, self._plane
        features.check(pod["spec"])
        try:
            self.volumes.refresh()
        except (ApiError, Unreachable) as error:
            self.waiting_for = str(error)
            return
        self.waiting_for, self._refresh_due = "", time.monotonic() + _REFRESH_SECONDS
        env = {"KUBERNETES_SERVICE_HOST": plane.host, "KUBERNETES_SERVICE_PORT": str(plane.port)}
        self.containers = self.containers or [
            Container(
                plane.sandbox,
                spec,
                Launch(pod, spec, site, self.volumes.folders, env),
                site.ip,
                pod["spec"]["restartPolicy"],
            )
            for spec in pod["spec"]["containers"]
        ]

    def _report(self) -> None:
        api = self._plane.api
        with self.lock:
            status = pod_status(self.pod, self.site, self.containers, self._reported)
            running = any(container.running for container in self.containers)
        if self.failure:
            status |= {"phase": "Failed", "reason": "KubeletDouble", "message": self.failure}
        if status != self._reported:
            patch = {"metadata": {"uid": self._uid}, "status": status}
            api.patch("Pod", f"{self._name}/status", patch, self._namespace, strategic=True)
            self._reported = status
        if "deletionTimestamp" in self.pod["metadata"] and not running:
            api.delete(
                "Pod", self._name, self._namespace, gracePeriodSeconds=0, preconditions={"uid": self._uid}
            )
            self.gone.set()

    def _kill(self) -> None:
        with self.lock:
            for container in self.containers:
                container.kill()
