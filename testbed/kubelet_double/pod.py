import signal
from pathlib import Path

from testbed.api import Object
from testbed.errors import Error
from testbed.kubelet_double.container import Container
from testbed.kubelet_double.worker import Worker
from testbed.waiting import until


class Pod:
    """A test's handle on a pod that the double has started. Processes and paths are its first container's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.name: str = worker.pod["metadata"]["name"]
        self.namespace: str = worker.pod["metadata"]["namespace"]
        self.node: str = worker.pod["spec"]["nodeName"]
        self.ip = worker.site.ip

    @property
    def body(self) -> Object:
        """The pod as the API server last showed it."""
        return self._worker.pod

    @property
    def pid(self) -> int | None:
        process = self._first.process
        return process.pid if process else None

    @property
    def restarts(self) -> int:
        return max(self._first.starts - 1, 0)

    @property
    def env(self) -> dict[str, str]:
        """With paths rewritten. Changes take effect at the next start."""
        return self._first.launch.env

    def condition(self, kind: str) -> str | None:
        conditions = self.body["status"].get("conditions", [])
        return next((str(entry["status"]) for entry in conditions if entry["type"] == kind), None)

    def path(self, inside: str) -> Path:
        return self._first.launch.path(inside)

    def logs(self) -> str:
        """Both streams, of all containers and all their runs."""
        return "".join(container.log.read_text(errors="replace") for container in self._worker.containers)

    def refresh_volumes(self) -> None:
        """Does at once what otherwise happens every two seconds."""
        self._worker.volumes.refresh()

    def rotate_tokens(self) -> None:
        """The old tokens stay valid, as they do in a cluster."""
        self._worker.volumes.refresh(rotate=True)

    def signal(self, number: signal.Signals) -> None:
        """SIGSTOP freezes the process, until SIGCONT or its liveness probe."""
        if not (process := self._first.process):
            raise Error(f"Pod {self.name} has no process to signal. Its log:\n{self.logs()}")
        process.send_signal(number)

    def kill(self, *, hold: bool = False) -> None:
        """Returns once it is dead. It restarts as its policy says; with `hold`, not until `release`."""
        with self._worker.lock:
            self._worker.held = hold
            self._first.kill()

    def release(self) -> None:
        self._worker.held = False
        until(lambda: self._first.running, f"pod {self.name} to restart")

    def restart(self, **env: str) -> None:
        """`env` overrides variables from now on, as given."""
        self.kill(hold=True)
        self.env.update(env)
        self.release()

    def wait(self, timeout: float = 120) -> int:
        """The exit code, once it has ended for good."""
        until(lambda: self._first.finished, f"pod {self.name} to end", timeout)
        assert self._first.exit_code is not None
        return self._first.exit_code

    @property
    def _first(self) -> Container:
        return self._worker.containers[0]
