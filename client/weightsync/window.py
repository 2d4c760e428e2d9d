"""A rank's end of its windows: carries out the agent's copy lists with plain torch calls."""

import math
import mmap
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from weightsync import devices, driver, errors
from weightsync._proto import window_pb2 as pb
from weightsync.threads import restore_threads, use_one_thread

# Bytes that need no cast move as integers: every bit survives, and so does a dtype that torch can hold
# but not compute with.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Takes a box of a shard and its offset there, and gives the values to send in its place, in the box's dtype.
Merge = Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor]
# Takes a shard's number, and a box's offset and extent in it. Writes that box's marks, eight to a byte, into
# a CPU tensor.
WriteMarks = Callable[[int, tuple[int, ...], tuple[int, ...], torch.Tensor], None]
# By shard number.
Tensors = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]
_ALIGNMENT = 64
_MOST_BLOCKS = 4096
# Protobuf looks each one up anew.
_FILL, _DRAIN, _FILL_MARKED = pb.Batch.FILL, pb.Batch.DRAIN, pb.Batch.FILL_MARKED
_PATCH, _SET = pb.Batch.PATCH, pb.Batch.SET
_ON_DEVICE = (pb.Batch.DEVICE_FILL, pb.Batch.DEVICE_DRAIN)
_WRITES = (_DRAIN, _PATCH, _SET, pb.Batch.DEVICE_DRAIN)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a CPU they are made in order. Empties the lists."""
    if targets:
        torch._foreach_copy_(targets, sources)
        targets.clear()
        sources.clear()


class _Region(NamedTuple):
    shard: int
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    dtype: torch.dtype  # in a slot
    strides: tuple[int, ...]  # in a slot


class _Slots:
    """One window's memory."""

    def __init__(self, memory: torch.Tensor, slot_bytes: int) -> None:
        dtypes = [*_INTEGERS.values(), torch.float16, torch.bfloat16, torch.float32, torch.float64]
        self.memory = memory
        self.slot_bytes = slot_bytes
        self._typed = {dtype: memory.view(dtype) for dtype in dtypes}
        self._blocks: dict[object, torch.Tensor] = {}

    def block(self, dtype: torch.dtype, region: _Region, at: int) -> torch.Tensor:
        """Regions of a few shapes go through a few places, again and again."""
        key = dtype, region.extent, at
        if (block := self._blocks.get(key)) is None:
            if len(self._blocks) >= _MOST_BLOCKS:
                self._blocks.clear()
            block = self._typed[dtype].as_strided(region.extent, region.strides, at // dtype.itemsize)
            self._blocks[key] = block
        return block

    def row(self, dtype: torch.dtype, count: int, at: int) -> torch.Tensor:
        return self._typed[dtype].as_strided((count,), (1,), at // dtype.itemsize)


class Window:
    """Holds the rank's tensors only between `bind` and `unbind`, so that it keeps no memory alive."""

    def __init__(self, descriptor: int, slots: int, slot_bytes: int) -> None:
        with torch.inference_mode(False):
            memory = torch.frombuffer(mmap.mmap(descriptor, slots * slot_bytes), dtype=torch.uint8)
            self._host = _Slots(memory, slot_bytes)
        self._device: _Slots | None = None
        self._gpu = 0  # the ordinal that was last claimed
        self._pinned: driver.Pinned | str | None = None  # or why it is not
        self._regions: list[_Region] = []
        self._tensors: Tensors = ()
        self._merges: Mapping[int, Merge] = {}
        self._write_marks: WriteMarks | None = None
        self._devices: set[torch.device] = set()
        # The shard of the last step, which is most often the next one's too, with its strides and offset.
        self._last: tuple[object, torch.Tensor, tuple[int, ...], int] | None = None

    @property
    def uses_driver(self) -> bool:
        return self._device is not None or isinstance(self._pinned, driver.Pinned)

    def claim(self, gpu: int) -> pb.DeviceClaim:
        """Names the rank's GPU to the agent. The first time, it also pins the host window."""
        try:
            claim = pb.DeviceClaim(uuid=driver.uuid_of(gpu))
        except driver.DriverError as error:
            return pb.DeviceClaim(failure=str(error))
        self._gpu = gpu
        if self._pinned is None:
            memory = self._host.memory
            try:
                self._pinned = driver.Pinned(gpu, memory.data_ptr(), memory.nbytes, memory)
            except driver.DriverError as error:
                self._pinned = str(error)
        if isinstance(self._pinned, str):
            claim.unpinned = self._pinned
        return claim

    def drop_device(self) -> None:
        self._device = None

    def map_device(self, window: pb.DeviceWindow, descriptor: int) -> None:
        """On the GPU that was last claimed."""
        with torch.inference_mode(False):
            memory = devices.as_tensor(driver.Imported(self._gpu, descriptor, window.bytes), self._gpu)
            self._device = _Slots(memory, window.slot_bytes)

    def bind(
        self,
        tensors: Tensors,
        merges: Mapping[int, Merge] | None = None,
        write_marks: WriteMarks | None = None,
    ) -> None:
        self._tensors, self._merges, self._write_marks = tensors, merges or {}, write_marks
        self._last = None
        in_use = [*(tensors.values() if isinstance(tensors, Mapping) else tensors)]
        in_use += [self._device.memory] if self._device else []
        self._devices = {device for device in {tensor.device for tensor in in_use} if device.type != "cpu"}
        # The framework's own streams may still be working on the weights.
        self._synchronize()

    def unbind(self) -> None:
        self._tensors, self._merges, self._write_marks = (), {}, None
        self._last = None

    def forget_regions(self) -> None:
        self._regions.clear()

    def learn_regions(self, batch: pb.Batch) -> None:
        if batch.forget:
            self.forget_regions()
        for region in batch.regions:
            extent = tuple(region.extent)
            strides = tuple(math.prod(extent[axis + 1 :]) for axis in range(len(extent)))
            dtype = getattr(torch, region.dtype, None)
            if not isinstance(dtype, torch.dtype):
                raise errors.Unavailable(f"an engine wants {region.dtype!r}, which this torch does not have.")
            self._regions.append(_Region(region.shard, tuple(region.offset), extent, dtype, strides))

    def run(self, batch: pb.Batch, *, writable: bool) -> None:
        """When this returns, the agent may have the slot back."""
        threads = use_one_thread()
        try:
            self._run(batch.slot, batch.steps[:], writable)
        finally:
            restore_threads(threads)
        self._synchronize()

    def _run(self, slot: int, steps: list[int], writable: bool) -> None:
        """A copy pushes the interpreter out of the CPU's cache, so plain ones are made in one call."""
        host = self._host
        base = slot * host.slot_bytes
        plain = not self._merges and not self._devices
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        numbers = iter(steps)
        viewed = None
        for op, number, offset, count in zip(numbers, numbers, numbers, numbers, strict=True):
            if number != viewed:  # A write is followed by the read of the same region.
                viewed, region = number, self._regions[number]
                view = self._view(region)
            if op in _WRITES and not writable:
                raise errors.Unavailable("the agent asked to write to the trainer's tensors.")
            if plain and op == _FILL:
                dtype = region.dtype if view.is_floating_point() else view.dtype
                targets.append(host.block(dtype, region, base + offset))
                sources.append(view)
            elif plain and op == _DRAIN:
                targets.append(view)
                sources.append(host.block(view.dtype, region, base + offset))
            else:
                _copy(targets, sources)
                self._step(op, view, region, slot, offset, count)
        _copy(targets, sources)

    def _step(self, op: int, view: torch.Tensor, region: _Region, slot: int, offset: int, count: int) -> None:
        slots = self._device if op in _ON_DEVICE else self._host
        if slots is None:
            raise errors.Unavailable("the agent used a device window that this rank does not have.")
        at = slot * slots.slot_bytes + offset
        if op in (_PATCH, _SET):
            self._patch(view, at, count, add=op == _PATCH)
        elif op in _WRITES:
            view.copy_(slots.block(view.dtype, region, at))
        else:
            self._fill(view, region, slots, at)
            if op == _FILL_MARKED:
                self._fill_marks(region, at)

    def _view(self, region: _Region) -> torch.Tensor:
        shard, offset, extent, dtype, _ = region
        if self._last is None or self._last[0] != (shard, dtype):
            tensor = self._tensors[shard]
            if tensor.dtype is dtype:
                tensor = tensor.view(_INTEGERS[dtype.itemsize])
            if tensor.shape == extent and not any(offset):
                return tensor
            self._last = (shard, dtype), tensor, tensor.stride(), int(tensor.storage_offset())
        _, tensor, strides, start = self._last
        return tensor.as_strided(extent, strides, start + sum(map(operator.mul, offset, strides)))

    def _fill(self, view: torch.Tensor, region: _Region, slots: _Slots, at: int) -> None:
        if merge := self._merges.get(region.shard):
            view = merge(view.view(self._tensors[region.shard].dtype), region.offset)
            if view.dtype == region.dtype:
                view = view.view(_INTEGERS[view.itemsize])
        dtype = region.dtype if view.is_floating_point() else view.dtype
        if self._devices and slots is self._host:
            view = view.to(dtype)  # on the device, so that only the narrower bytes cross the bus
        slots.block(dtype, region, at).copy_(view)

    def _fill_marks(self, region: _Region, values_at: int) -> None:
        if self._write_marks is None:
            raise errors.Unavailable("the agent asked for marks that this rank does not keep.")
        count = math.prod(region.extent)
        at = values_at + -(-count * region.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        marks = self._host.row(torch.uint8, -(-count // 8), at)
        self._write_marks(region.shard, region.offset, region.extent, marks)

    def _patch(self, view: torch.Tensor, at: int, count: int, *, add: bool) -> None:
        positions = self._host.row(torch.int64, count, at)
        numbers = self._host.row(view.dtype, count, at + 8 * count)
        if self._devices:
            positions, numbers = positions.to(view.device), numbers.to(view.device)
        dense = view.contiguous()
        (torch.Tensor.scatter_add_ if add else torch.Tensor.scatter_)(dense.view(-1), 0, positions, numbers)
        if dense is not view:
            view.copy_(dense)

    def _synchronize(self) -> None:
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)
