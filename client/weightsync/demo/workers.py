"""Objects that live in child processes, and are called from this one.

`multiprocessing` does not fit: it cannot start a child under a launcher such as `ip netns exec`, and its
children outlive a killed parent.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from weightsync.errors import Error, Timeout

T = TypeVar("T")


class WorkerError(Error):
    """A worker raised an exception, or died."""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


@dataclass(frozen=True)
class _Failure:
    description: str


class Worker:
    """One child process. Its first call constructs its object; later calls are methods of that object."""

    def __init__(self, name: str, launcher: Sequence[str], environment: Mapping[str, str]) -> None:
        self.name = name
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*launcher, sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C reaches only the parent, which ends its workers itself.
            )
        self._connection = Connection(ours.detach())

    def fileno(self) -> int:
        return self._connection.fileno()

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Starts a call, whose result `Workers.collect` returns."""
        try:
            # Plain pickle, because `Connection.send` would move tensors into shared memory.
            self._connection.send_bytes(pickle.dumps((function, arguments)))
        except ConnectionError:
            raise self._death() from None

    def result(self) -> Any:
        try:
            result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, _Failure):
            raise WorkerError(f"{self.name} failed: {result.description}")
        return result

    def close(self) -> None:
        with self._process, self._connection, self._output:
            self._process.kill()

    def _death(self) -> WorkerError:
        code = self._process.wait()
        if code < 0:
            cause = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            cause = f"exited with status {code}"
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return WorkerError(f"{self.name} {cause}" + (f". Its last output: {lines[-1]}" if lines else ""))


class Workers:
    """Workers that fail together: any one's death ends every wait, and leaving the block ends them all."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._all: list[Worker] = []

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._all:
            worker.close()

    def start(self, name: str, environment: Mapping[str, str], launcher: Sequence[str] = ()) -> Worker:
        self._all.append(Worker(name, launcher, environment))
        return self._all[-1]

    def collect(self, workers: Sequence[Worker]) -> list[Any]:
        """The results of the calls posted to `workers`, which must be all the calls in progress."""
        deadline = time.monotonic() + self._timeout
        results: dict[Worker, Any] = {}
        while awaited := [worker.name for worker in workers if worker not in results]:
            # An idle worker becomes readable only by dying.
            ready = wait([worker.fileno() for worker in self._all], deadline - time.monotonic())
            if not ready:
                raise Timeout(f"{' and '.join(awaited)} did not answer within {self._timeout:g} s")
            results |= {worker: worker.result() for worker in self._all if worker.fileno() in ready}
        return [results[worker] for worker in workers]

    def call(self, workers: Sequence[Worker], method: Callable[..., T], *arguments: object) -> list[T]:
        """Runs one call on all of `workers` at once."""
        for worker in workers:
            worker.post(method, *arguments)
        return self.collect(workers)


def serve(descriptor: int) -> None:
    """A worker's main function."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    instance = None
    while True:
        message = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(message)
            if instance is None:
                instance, result = function(*arguments), None
            else:
                result = function(instance, *arguments)
        except Exception as error:
            result = _Failure(describe(error))
        connection.send_bytes(pickle.dumps(result))


def _exit_with_parent() -> None:
    # The parent never writes here, so the read returns when it ends, even while the main thread is blocked.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
