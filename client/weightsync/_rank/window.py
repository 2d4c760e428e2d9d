"""A rank's end of its windows: chooses an executor for each device, which carries out the agent's lists."""

import os

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import devices, native
from weightsync._rank.executors import self_test
from weightsync._rank.executors.lists import DEVICE_WINDOW, HOST_WINDOW
from weightsync._rank.executors.runner import NOTHING, Bound, Runner
from weightsync._rank.executors.table import Measured, Table


def _wants_native() -> bool:
    chosen = os.environ.get("WEIGHTSYNC_EXECUTOR") or "native"
    if chosen not in ("native", "torch"):
        raise errors.SpecError(f"WEIGHTSYNC_EXECUTOR is {chosen!r}. Set it to native or torch, or unset it.")
    return chosen == "native"


class Window:
    """Holds the rank's tensors only between `bind` and `unbind`, so that it keeps no memory alive."""

    def __init__(self, descriptor: int, size: int, *, writable: bool) -> None:
        self._native = _wants_native()
        self._runner = Runner(writable=writable)
        self._runner.map(HOST_WINDOW, descriptor, size, writable=True)
        self._failures: dict[int, str] = {}  # why a device has no executor
        self._gpu = 0  # the ordinal that was last claimed
        self.executor = "cpu" if self._native else "torch"
        """The executor of the device that held most of the tensors at the last `bind`."""

    @property
    def uses_cuda(self) -> bool:
        return bool(self._runner.executors - {native.CPU})

    def announce(self, table: Table, call: pb.Call) -> None:
        """Tells the agent which executors the call will have."""
        self._equip(table)
        if self._native:
            foreign = (f"there is no native executor for {device.type}." for device in table.foreign)
            failures = (self._failures[device] for device in table.held if device in self._failures)
            call.executor_failure = next(failures, "") or next(foreign, "")
        if (device := table.main_device) >= 0 and device in self._runner.executors:
            self._gpu = device
            call.device.CopyFrom(devices.identify(device))
            call.device.unpinned = self._runner.unpinned(device)

    def map_device(self, window: pb.DeviceWindow, descriptor: int) -> None:
        """Maps the agent's window on the GPU that `announce` last named."""
        self._runner.import_window(self._gpu, descriptor, window.bytes)

    def drop_device(self) -> None:
        self._runner.unmap(DEVICE_WINDOW)

    def share(self, share: pb.Share, descriptor: int) -> None:
        self._runner.map(share.memory, descriptor, share.bytes, writable=share.writable)

    def unshare(self, unshare: pb.Unshare) -> None:
        for memory in unshare.memories:
            self._runner.unmap(memory)

    def bind(self, bound: Bound) -> None:
        table, executors = bound.table, self._runner.executors
        self._equip(table)
        self._runner.bind(bound)
        # torch's copies may be made from another thread, whose current stream is another.
        copied = [
            torch.device("cuda", gpu)
            for gpu in table.held
            if gpu >= 0 and (bound.computed or gpu not in executors)
        ]
        for device in (*copied, *table.foreign):
            devices.await_stream(device)
        if table.held:
            main = table.main_device
            self.executor = "torch" if main not in executors else "cpu" if main == native.CPU else "cuda"

    def unbind(self) -> None:
        self._runner.bind(NOTHING)

    def run(self, batch: pb.Batch) -> None:
        """When this returns, the agent may have the slot back."""
        self._runner.run(HOST_WINDOW, batch.list_offset, batch.list_bytes)

    def measure(self, bound: Bound, measured: Measured) -> None:
        """Writes the largest size in each block to its table. It then binds what was bound before."""
        before = self._runner.bound
        try:
            self.bind(bound)
            self._runner.measure(measured)
        finally:
            self._runner.bind(before)

    def _equip(self, table: Table) -> None:
        """Gives each device its executor when it is first used, if that passes its test."""
        runner = self._runner
        for device in table.held if self._native else ():
            if device == native.OTHER or device in runner.executors or device in self._failures:
                continue
            try:
                runner.add_executor(device)
                self_test.check(runner, device)
                if device != native.CPU:
                    devices.identify(device)
            except BaseException as error:
                runner.drop_executor(device)
                if not isinstance(error, errors.Unavailable):
                    raise
                self._failures[device] = str(error)
