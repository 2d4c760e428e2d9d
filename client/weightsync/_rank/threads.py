"""Keeps torch's copies on the calling thread."""

import ctypes

import torch

# torch.set_num_threads would change every thread of the process; OpenMP's own call changes only this one.
# torch has loaded it globally, if it was built with OpenMP.
_set_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


class OneThread:
    """A block's copy is too short to share out: more threads would spin on CPUs that the agent needs."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        self._set(1)

    def __exit__(self, *exception: object) -> None:
        self._set(self._threads)

    def _set(self, threads: int) -> None:
        if self._threads > 1 and _set_threads is not None:
            _set_threads(threads)
