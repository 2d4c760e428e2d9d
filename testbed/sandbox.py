"""A testbed's share of the machine: a folder, a block of loopback addresses, and child processes."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed import janitor
from testbed.errors import CommandError, Error

Process = subprocess.Popen[bytes]


class Sandbox:
    """Nothing that it holds outlives this process, even if that is killed. Thread-safe."""

    def __init__(self) -> None:
        self._claim, self._block = _claim_block()
        self._hosts = itertools.count()
        self._lock = threading.Lock()
        self._children: set[Process] = set()
        self.folder = Path(tempfile.mkdtemp(prefix="ws-"))
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, self.folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def address(self) -> str:
        """A loopback address that no testbed on this machine is using."""
        high, low = divmod(next(self._hosts), 254)
        return f"127.{self._block}.{high}.{low + 1}"

    def spawn(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str], cwd: Path | None = None
    ) -> Process:
        """Starts a process group, which the caller ends with `reap`."""
        with self._lock, log.open("ab") as output:
            if self._janitor.returncode is not None:
                raise Error(f"Cannot start {command[0]}: the testbed is closed.")
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd or self.folder,
                start_new_session=True,
            )
            self._children.add(child)
            self._tell(f"+{child.pid}\n")
        return child

    def reap(self, child: Process) -> int:
        """Kills what is left of the child's group, and returns the child's status."""
        with self._lock:
            if child in self._children:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                self._children.remove(child)
                self._tell(f"-{child.pid}\n")
        return child.wait()

    def close(self) -> None:
        for child in list(self._children):
            self.reap(child)
        with self._lock:
            if self._janitor.returncode is None:
                self._janitor.communicate()
        self._claim.close()

    def _tell(self, line: str) -> None:
        assert self._janitor.stdin
        self._janitor.stdin.write(line.encode())


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None, input: str = "") -> str:
    """Runs a command that ends by itself, and returns its standard output."""
    done = subprocess.run(command, input=input, env=env, capture_output=True, text=True)
    if done.returncode != 0:
        words = " ".join([Path(command[0]).name, *map(str, command[1:])])
        raise CommandError(f"`{words}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def free_ports(address: str, count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return [holder.getsockname()[1] for holder in holders]


def _claim_block() -> tuple[socket.socket, int]:
    # An abstract socket's name has the scope of the loopback interface, and is freed with its owner.
    claim = socket.socket(socket.AF_UNIX)
    for block in range(64, 255):
        with contextlib.suppress(OSError):
            claim.bind(f"\0weightsync-testbed-{block}")
            return claim, block
    claim.close()
    raise Error("Every block of loopback addresses is taken. Stop some testbeds.")
