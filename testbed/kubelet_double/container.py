"""One container's process, through its restarts."""

import time

from testbed.api import Object
from testbed.kubelet_double.launch import PAUSE, Launch
from testbed.kubelet_double.probe import Probe
from testbed.sandbox import Process, Sandbox

_LONGEST_BACK_OFF = 5.0


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Container:
    """Not thread-safe: its pod's lock guards it."""

    def __init__(self, sandbox: Sandbox, spec: Object, launch: Launch, ip: str, restart_policy: str) -> None:
        self._sandbox, self._spec, self._ip, self._policy = sandbox, spec, ip, restart_policy
        self.name: str = spec["name"]
        self.launch = launch
        self.log = launch.home.with_suffix(".log")
        self.process: Process | None = None
        self.running = self.ready = False
        self.starts = 0
        self.exit_code: int | None = None
        self._started_at = self._finished_at = ""
        self._start_due = self._back_off = 0.0
        self._probes: dict[str, Probe] = {}
        launch.home.mkdir(parents=True, exist_ok=True)
        self.log.touch()

    @property
    def finished(self) -> bool:
        """It has exited, and its policy does not restart it."""
        if self.running or self.exit_code is None:
            return False
        return self._policy == "Never" or (self._policy == "OnFailure" and self.exit_code == 0)

    def step(self, *, may_start: bool) -> None:
        if self.process and (self.process.poll() is not None or not self._passes("livenessProbe")):
            self.kill()
        if may_start and not self.running and not self.finished and time.monotonic() >= self._start_due:
            self._start()
        self.ready = self.running and self._passes("readinessProbe")

    def terminate(self) -> None:
        self._policy = "Never"
        if self.process:
            self.process.terminate()
        else:
            self.kill()

    def kill(self) -> None:
        if not self.running:
            return
        code = self._sandbox.reap(self.process) if self.process else 0
        self.exit_code, self._finished_at = code if code >= 0 else 128 - code, now()
        self.process, self.running, self.ready = None, False, False
        crashing = time.monotonic() < self._start_due + _LONGEST_BACK_OFF
        self._back_off = min(2 * self._back_off + 0.1, _LONGEST_BACK_OFF) if crashing else 0
        self._start_due = time.monotonic() + self._back_off

    def status(self) -> Object:
        state: Object = {"waiting": {"reason": "CrashLoopBackOff" if self.starts else "ContainerCreating"}}
        if self.running:
            state = {"running": {"startedAt": self._started_at}}
        elif self.finished:
            times = {"startedAt": self._started_at, "finishedAt": self._finished_at}
            reason = "Error" if self.exit_code else "Completed"
            state = {"terminated": {"exitCode": self.exit_code, "reason": reason, **times}}
        return {
            "name": self.name,
            "image": self._spec["image"],
            "imageID": "",
            "ready": self.ready,
            "started": self.running,
            "restartCount": max(self.starts - 1, 0),
            "state": state,
        }

    def _start(self) -> None:
        if self.launch.command[0] != PAUSE:
            self.process = self._sandbox.spawn(
                self.launch.command, self.log, self.launch.env, self.launch.home
            )
        self.running, self._started_at, self._start_due = True, now(), time.monotonic()
        self.starts += 1
        self._probes = {
            kind: Probe(self._spec[kind], self._spec.get("ports", []), self._ip, passing=at_first)
            for kind, at_first in (("livenessProbe", True), ("readinessProbe", False))
            if kind in self._spec
        }

    def _passes(self, kind: str) -> bool:
        return kind not in self._probes or self._probes[kind].passing()
