"""Makes the ranks of a replica fail to follow their engine together, so that none waits for another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from weightsync.errors import LayoutError
from weightsync.layouts.loading import NotFollowed

Gather = Callable[[Any], list[Any]]
"""Gives every rank of a replica the values of all of them, in their order."""


def alone(value: Any) -> list[Any]:
    return [value]


@contextlib.contextmanager
def on_all_ranks(gather: Gather) -> Iterator[None]:
    """If the block fails on some rank, it raises on all. A lack of memory says nothing of the engine."""
    reason = shortage = ""
    try:
        yield
    except NotFollowed as error:
        reason = str(error)
    except torch.OutOfMemoryError as error:
        shortage = f"{type(error).__name__}: {error}"
    reasons, shortages = zip(*gather((reason, shortage)), strict=True)
    if shortage := next(filter(None, shortages), ""):
        raise LayoutError(
            "There is no room on the device to try out how the engine repacks a module, which takes about "
            f"five copies of its largest. Leave more memory free, as with a smaller KV cache. ({shortage})"
        )
    if reason := next(filter(None, reasons), ""):
        raise NotFollowed(reason)
