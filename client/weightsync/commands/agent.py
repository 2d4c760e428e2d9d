"""Asks the agent's binary for what needs gRPC or the planner."""

import subprocess
from collections.abc import Sequence

from weightsync.cluster import agent_binary
from weightsync.errors import Error, SpecError, Unavailable

_BAD_INPUT = 2


def start(arguments: Sequence[str]) -> "subprocess.Popen[bytes]":
    command = [agent_binary(), "--log-format=text", *arguments]
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}.") from None


def failure(code: int, stderr: bytes) -> Error:
    cause = stderr.decode(errors="replace").strip() or f"weightsync-agent ended with code {code}."
    return (SpecError if code == _BAD_INPUT else Unavailable)(cause)


def reaching(agents: Sequence[str], tls_dir: str | None) -> list[str]:
    """The flags with which the agent's binary reaches these agents."""
    return ["--agents", ",".join(agents), *([] if tls_dir is None else ["--tls-dir", tls_dir])]
