"""The CPU time of other processes, from the scheduler's own count in nanoseconds."""

import ctypes
import os
import time

_LIBC = ctypes.CDLL(None)


def seconds(pid: int) -> float:
    """In user space and in the kernel, over all the threads that the process has had."""
    clock = ctypes.c_int()
    if error := _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"cannot read the CPU time of process {pid}: {os.strerror(error)}")
    return time.clock_gettime(clock.value)
