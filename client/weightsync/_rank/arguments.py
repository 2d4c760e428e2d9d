"""Checks the constructors' arguments, and finds their defaults."""

import operator
import os
from typing import Any

from weightsync.errors import SpecError

DEFAULT_SOCKET = "/run/weightsync/agent.sock"
MAX_WORLD_SIZE = 1 << 16


class _Unset(str):
    """A default that reads as its value, and that an equal argument is not mistaken for."""


DEFAULT_SYNC: str = _Unset("default")
SocketPath = str | os.PathLike[str] | None


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise SpecError(f"{name} must be a whole number, not {value!r}.") from None
    if not least <= number <= most:
        raise SpecError(f"{name} must be from {least} to {most}, not {number}.")
    return number


def version(name: str, value: Any) -> int:
    return whole_number(name, value, 0, 2**63 - 1)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value or value != value.encode(errors="replace").decode():
        raise SpecError(f"{name} must be text that is not empty, not {value!r}.")
    return str(value)


def sync_name(sync: str) -> str:
    return text("sync", (sync is DEFAULT_SYNC and os.environ.get("WEIGHTSYNC_SYNC")) or sync)


def socket_path(socket: SocketPath) -> str:
    if socket is None:
        return os.environ.get("WEIGHTSYNC_SOCKET") or DEFAULT_SOCKET
    if not isinstance(socket, str | os.PathLike):
        raise SpecError(f"socket must be a path, not {socket!r}.")
    return os.fspath(socket)


def place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    import torch.distributed as dist

    distributed = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if distributed else 1
    world_size = whole_number("world_size", world_size, 1, MAX_WORLD_SIZE)
    if rank is None:
        rank = dist.get_rank() if distributed and world_size > 1 else 0
    return whole_number("rank", rank, 0, world_size - 1), world_size
