"""One instance of the rank library: the memory that it maps, its executors, and the bound tensors."""

import ctypes
import itertools
import os
import weakref

from weightsync import errors
from weightsync._rank import devices, native
from weightsync._rank.executors import portable
from weightsync._rank.executors.portable import Bound as Bound
from weightsync._rank.executors.portable import TorchCopier
from weightsync._rank.executors.table import EMPTY, Measured

NOTHING = Bound(EMPTY, list)


def _close(handle: int, owner: int, _buffers: object) -> None:
    if os.getpid() == owner:  # A forked child has none of the mappings, and must not touch the driver.
        native.library().ws_close(handle)


class Runner:
    """A device that has no executor is left to torch. Its methods raise `Unavailable`."""

    def __init__(self, *, writable: bool) -> None:
        self.writable = writable
        self.executors: set[int] = set()
        """The devices that have a native executor."""
        self._library = native.library()
        self._copier = copier = TorchCopier()
        simd = os.fsencode(os.environ.get("WEIGHTSYNC_SIMD", ""))
        self._handle = self._library.ws_open(
            writable, simd, copier.inbound.data_ptr(), copier.outbound.data_ptr()
        )
        if not self._handle:
            raise errors.SpecError(str(native.failure())) if simd else native.failure()
        weakref.finalize(self, _close, self._handle, os.getpid(), copier).atexit = False
        self._copy = native.Copy()
        self.bound = NOTHING
        self._marks: bytes | None = None

    def map(self, memory: int, descriptor: int, size: int, *, writable: bool) -> None:
        native.check(self._library.ws_map(self._handle, memory, descriptor, 0, size, writable))

    def import_window(self, gpu: int, descriptor: int, size: int) -> None:
        native.check(self._library.ws_import(self._handle, gpu, descriptor, size))

    def unmap(self, memory: int) -> None:
        native.check(self._library.ws_unmap(self._handle, memory))

    def add_executor(self, device: int) -> None:
        cuda_driver = (None, None) if device == native.CPU else devices.cuda_driver()
        native.check(self._library.ws_add_executor(self._handle, device, *cuda_driver))
        self.executors.add(device)

    def drop_executor(self, device: int) -> None:
        self.executors.discard(device)
        native.check(self._library.ws_drop_executor(self._handle, device))

    def unpinned(self, gpu: int) -> str:
        cause: bytes = self._library.ws_unpinned(self._handle, gpu)
        return cause.decode(errors="replace")

    def bind(self, bound: Bound) -> None:
        """What is run from now on comes after what this thread has queued on each GPU's current stream."""
        table = bound.table
        marks = None if bound.marks is None else bound.marks.table(table.size)
        self._library.ws_bind(self._handle, table.shards, marks, table.size)
        self.bound, self._marks = bound, marks
        for device in table.held:
            if device != native.CPU and device in self.executors:
                native.check(self._library.ws_follow(self._handle, device, devices.current_stream(device)))

    def run(self, memory: int, offset: int, size: int) -> None:
        """Carries out the list at `offset` in the mapped `memory`."""
        bound, copy = self.bound, self._copy
        if native.check(self._library.ws_run(self._handle, memory, offset, size, copy)) == native.OK:
            return
        tensors = bound.tensors()
        while True:
            self._copier.copy(copy, bound, tensors)
            if native.check(self._library.ws_resume(self._handle, copy)) == native.OK:
                return

    def measure(self, measured: Measured) -> None:
        """Fills the tables of boxes of the bound shards."""
        left = ctypes.create_string_buffer(count := len(measured.boxes))
        if native.check(self._library.ws_measure(self._handle, measured.packed, count, left)) == native.COPY:
            portable.measure(self.bound, [*itertools.compress(measured.boxes, left.raw)])
