"""A command that runs in a guest."""

import shlex
import socket
from collections.abc import Sequence
from pathlib import Path

from testbed.errors import CommandError

GUEST_LOGS = "/run/logs"
"""Where a guest's init mounts the folder that holds each `log`."""
_END = "weightsync-guest-exit-status "


class Process:
    """Takes over `shell`, a connection to a new shell in the guest, as its standard input and output.

    Its standard error goes to `log`, which outlasts a guest that hangs.
    """

    def __init__(self, shell: socket.socket, command: Sequence[str | Path], log: Path) -> None:
        self._words, self.log = shlex.join(map(str, command)), log
        self._shell, self._unread = shell, b""
        self._status: int | None = None
        log.touch()
        # The outer shell reads ahead, so input must wait for the inner one's first line.
        inner = shlex.quote(f"echo $$; exec {self._words}")
        self.write_line(f"sh -c {inner} 2>>{GUEST_LOGS}/{shlex.quote(log.name)}; echo {_END}$?; exit")
        self.pid = int(self.read_line(60))

    def write_line(self, line: str) -> None:
        self._shell.sendall(f"{line}\n".encode())

    def read_line(self, timeout: float) -> str:
        line = self._next_line(timeout)
        if self._status is not None:
            raise self._failure(line)
        return line

    def wait(self, timeout: float) -> tuple[int, str]:
        """Gives its status, as a shell would, and what it printed that has not been read."""
        lines = []
        while self._status is None:
            lines.append(self._next_line(timeout))
        return self._status, "\n".join(lines)

    def output(self, timeout: float) -> str:
        """As `wait`, for a command that must succeed."""
        status, output = self.wait(timeout)
        if status != 0:
            raise self._failure(output)
        return output

    def _next_line(self, timeout: float) -> str:
        self._shell.settimeout(timeout)
        while b"\n" not in self._unread:
            try:
                received = self._shell.recv(1 << 16)
            except TimeoutError:
                raise TimeoutError(
                    f"`{self._words}` was silent for {timeout:g} s:\n{self.log.read_text()}"
                ) from None
            if not received:
                raise CommandError(f"The guest's shell went away during `{self._words}`.")
            self._unread += received
        line, _, self._unread = self._unread.partition(b"\n")
        text, ended, status = line.decode(errors="replace").partition(_END)
        if ended:
            self._status = int(status)
            self._shell.close()
        return text

    def _failure(self, output: str) -> CommandError:
        return CommandError(f"`{self._words}` exited with {self._status}:\n{output}{self.log.read_text()}")
