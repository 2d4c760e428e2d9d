"""Keeps torch's copies on the calling thread."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

# torch.set_num_threads would change every thread of the process; OpenMP's own call changes only this one.
# torch has loaded it globally, if it was built with OpenMP.
_set_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """A block's copy is too short to share out: more threads would spin on CPUs that the agent needs."""
    threads = torch.get_num_threads()
    if threads == 1 or _set_threads is None:
        yield
        return
    _set_threads(1)
    try:
        yield
    finally:
        _set_threads(threads)
