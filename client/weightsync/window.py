"""A rank's end of its windows: carries out the agent's copy lists with plain torch calls."""

import itertools
import math
import mmap
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from weightsync import devices, driver, errors
from weightsync._proto import window_pb2 as pb
from weightsync.layouts.parts import PLAIN_FLOATS, Ints
from weightsync.slots import INTEGERS, Form, Slots, box
from weightsync.threads import OneThread

# Takes a box of a shard and its offset there, and gives the values to send in its place, in the box's dtype.
Merge = Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor]
# Takes a shard's number, and a box's offset and extent in it. Writes that box's marks, eight to a byte, into
# a CPU tensor.
WriteMarks = Callable[[int, tuple[int, ...], tuple[int, ...], torch.Tensor], None]
# By shard number.
Tensors = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]
_ALIGNMENT = 64
_IS_CPU = operator.attrgetter("is_cpu")
# Protobuf looks each one up anew.
_FILL, _DRAIN, _FILL_MARKED = pb.Batch.FILL, pb.Batch.DRAIN, pb.Batch.FILL_MARKED
_PATCH, _SET = _PATCHES = pb.Batch.PATCH, pb.Batch.SET
_ON_DEVICE = (pb.Batch.DEVICE_FILL, pb.Batch.DEVICE_DRAIN)
_WRITES = {_DRAIN, _PATCH, _SET, pb.Batch.DEVICE_DRAIN}


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a CPU they are made in order. Empties the lists."""
    if targets:
        torch._foreach_copy_(targets, sources)
        targets.clear()
        sources.clear()


def _view(tensor: torch.Tensor, corner: Ints, form: Form, on_cpu: bool) -> tuple[torch.Tensor, torch.dtype]:
    """A box of a shard, and the dtype of its place in a slot.

    Bytes that need no cast move as integers: every bit survives, and so does a dtype that torch can hold but
    not compute with. A CPU's copy is known to keep the bits of plain floats, which saves a call for each box.
    """
    dtype, extent = form.dtype, form.extent
    if tensor.dtype is dtype and not (on_cpu and dtype in PLAIN_FLOATS):
        tensor = tensor.view(dtype := INTEGERS[dtype.itemsize])
    if corner:
        strides = tensor.stride()
        start = tensor.storage_offset() + sum(map(operator.mul, corner, strides))
        return tensor.as_strided(extent, strides, start), dtype
    return tensor if tensor.shape == extent else tensor.as_strided(extent, tensor.stride()), dtype


class Window:
    """Holds the rank's tensors only between `bind` and `unbind`, so that it keeps no memory alive."""

    def __init__(self, descriptor: int, slots: int, slot_bytes: int) -> None:
        with torch.inference_mode(False):
            memory = torch.frombuffer(mmap.mmap(descriptor, slots * slot_bytes), dtype=torch.uint8)
            self._host = Slots(memory, slot_bytes)
        self._device: Slots | None = None
        self._gpu = 0  # the ordinal that was last claimed
        self._pinned: driver.Pinned | str | None = None  # or why it is not
        # By region number.
        self._shards: list[int] = []
        self._boxes: list[tuple[Ints, Form]] = []
        self._tensors: Tensors = ()
        self._merges: Mapping[int, Merge] = {}
        self._write_marks: WriteMarks | None = None
        self._devices: set[torch.device] = set()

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
            self._device = Slots(memory, window.slot_bytes)

    def bind(
        self,
        tensors: Tensors,
        merges: Mapping[int, Merge] | None = None,
        write_marks: WriteMarks | None = None,
    ) -> None:
        self._tensors, self._merges, self._write_marks = tensors, merges or {}, write_marks
        in_use = [*(tensors.values() if isinstance(tensors, Mapping) else tensors)]
        in_use += [self._device.memory] if self._device else []
        self._devices = {tensor.device for tensor in itertools.filterfalse(_IS_CPU, in_use)}
        # The framework's own streams may still be working on the weights.
        self._synchronize()

    def unbind(self) -> None:
        self._tensors, self._merges, self._write_marks = (), {}, None

    def forget_regions(self) -> None:
        self._shards.clear()
        self._boxes.clear()

    def learn_regions(self, batch: pb.Batch) -> None:
        if batch.forget:
            self.forget_regions()
        for region in batch.regions:
            self._boxes.append(box(region.offset, region.extent, region.dtype))
            self._shards.append(region.shard)

    def run(self, batch: pb.Batch, *, writable: bool) -> None:
        """When this returns, the agent may have the slot back."""
        steps = batch.steps[:]
        if not writable and not _WRITES.isdisjoint(steps[::4]):
            raise errors.Unavailable("the agent asked to write to the trainer's tensors.")
        # Nothing here is differentiated, and autograd's bookkeeping is a third of the cost of a view.
        with OneThread(), torch._C._AutoDispatchBelowADInplaceOrView():
            self._run(batch.slot, steps)
        self._synchronize()

    def _run(self, slot: int, steps: list[int]) -> None:
        """A copy pushes the interpreter out of the CPU's cache, so plain ones are made in one call."""
        block = self._host.block
        base = slot * self._host.slot_bytes
        plain = not self._merges and not self._devices
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        numbers = iter(steps)
        viewed = None
        for op, region, offset, count in zip(numbers, numbers, numbers, numbers, strict=True):
            if region != viewed:  # A write is followed by the read of the same region.
                viewed, (corner, form) = region, self._boxes[region]
                view, dtype = _view(self._tensors[self._shards[region]], corner, form, plain)
            if plain and op == _FILL:
                targets.append(block(dtype, form, base + offset))
                sources.append(view)
            elif plain and op == _DRAIN:
                targets.append(view)
                sources.append(block(dtype, form, base + offset))
            else:
                _copy(targets, sources)
                if op in _PATCHES:
                    self._patch(view, base + offset, count, op == _PATCH)
                else:
                    self._step(op, view, dtype, region, slot, offset)
        _copy(targets, sources)

    def _step(
        self, op: int, view: torch.Tensor, dtype: torch.dtype, region: int, slot: int, offset: int
    ) -> None:
        slots = self._device if op in _ON_DEVICE else self._host
        if slots is None:
            raise errors.Unavailable("the agent used a device window that this rank does not have.")
        at = slot * slots.slot_bytes + offset
        shard, (corner, form) = self._shards[region], self._boxes[region]
        if op in _WRITES:
            view.copy_(slots.block(dtype, form, at))
            return
        corner = corner or (0,) * len(form.extent)
        if merge := self._merges.get(shard):
            view = merge(view.view(self._tensors[shard].dtype), corner)
            if view.dtype is form.dtype:
                view = view.view(dtype)
        if self._devices and slots is self._host:
            view = view.to(dtype)  # on the device, so that only the narrower bytes cross the bus
        slots.block(dtype, form, at).copy_(view)
        if op == _FILL_MARKED:
            self._fill_marks(shard, corner, form, at)

    def _fill_marks(self, shard: int, corner: Ints, form: Form, values_at: int) -> None:
        if self._write_marks is None:
            raise errors.Unavailable("the agent asked for marks that this rank does not keep.")
        count = math.prod(form.extent)
        at = values_at + -(-count * form.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._write_marks(shard, corner, form.extent, self._host.row(torch.uint8, -(-count // 8), at))

    def _patch(self, view: torch.Tensor, at: int, count: int, add: bool) -> None:
        dtype = INTEGERS[view.itemsize]
        positions = self._host.row(torch.int64, count, at)
        numbers = self._host.row(dtype, count, at + 8 * count)
        if self._devices:
            positions, numbers = positions.to(view.device), numbers.to(view.device)
        dense = view.contiguous()
        flat = dense.view(dtype).view(-1)
        (flat.scatter_add_ if add else flat.scatter_)(0, positions, numbers)
        if dense is not view:
            view.copy_(dense)

    def _synchronize(self) -> None:
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)
