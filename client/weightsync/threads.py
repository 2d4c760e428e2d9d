"""Keeps torch's copies on the calling thread."""

import ctypes

import torch

# torch.set_num_threads would change every thread of the process; OpenMP's own call changes only this one.
# torch has loaded it globally, if it was built with OpenMP.
_set_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


def use_one_thread() -> int:
    """A block's copy is too short to share out: more threads would spin on CPUs that the agent needs."""
    threads = torch.get_num_threads()
    if threads > 1 and _set_threads is not None:
        _set_threads(1)
    return threads


def restore_threads(threads: int) -> None:
    if threads > 1 and _set_threads is not None:
        _set_threads(threads)
