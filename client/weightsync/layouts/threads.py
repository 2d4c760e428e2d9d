"""Carries a dispatch mode, which torch keeps for one thread, to the threads that it gives work to."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_local = threading.local()


class _Patch:
    """It is in place while any thread is inside `on_every_thread`, and changes nothing for the others."""

    lock = threading.Lock()
    users = 0
    undo = contextlib.ExitStack()


@contextlib.contextmanager
def on_every_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """A thread that is started inside stays in the mode until it ends. A pool's does so for each task."""
    with _Patch.lock:
        _Patch.users += 1
        if _Patch.users == 1:
            for owner, name, hook in (
                (threading.Thread, "start", _start),
                (ThreadPoolExecutor, "submit", _submit),
            ):
                original = getattr(owner, name)
                _Patch.undo.callback(setattr, owner, name, original)
                setattr(owner, name, functools.partialmethod(hook, original))
    try:
        with _passing_on(mode), mode:
            yield
    finally:
        with _Patch.lock:
            _Patch.users -= 1
            if _Patch.users == 0:
                _Patch.undo.close()


@contextlib.contextmanager
def _passing_on(mode: TorchDispatchMode | None) -> Iterator[TorchDispatchMode | None]:
    before, _local.mode = getattr(_local, "mode", None), mode
    try:
        yield before
    finally:
        _local.mode = before


def _within(mode: TorchDispatchMode, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Entering a mode also sets flags of the whole process, which threads would restore out of order.
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        with _passing_on(mode):
            return work(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _start(thread: threading.Thread, start: Callable[..., Any]) -> None:
    if (mode := getattr(_local, "mode", None)) is not None:
        vars(thread)["run"] = functools.partial(_within, mode, thread.run)
    start(thread)


def _submit(pool: Any, submit: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _passing_on(None) as mode:  # The pool may start a thread, and outlive the mode.
        return submit(pool, work if mode is None else functools.partial(_within, mode, work), *args, **kwargs)
