"""The portable executor: torch copies each box to and from the host, where the library does the rest."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch

from weightsync._rank import devices, native
from weightsync._rank.computed.computation import Computation, Stored
from weightsync._rank.executors import portable_codes
from weightsync._rank.executors.arranged import locate_box
from weightsync._rank.executors.casts import cast
from weightsync._rank.executors.codes import Blocks, Encoded
from weightsync._rank.executors.lists import FLOATS, INTEGERS, Op, aligned, as_bits
from weightsync._rank.executors.table import Table, Tensors
from weightsync._rank.sources.parts import Ints
from weightsync._rank.threads import OneThread


class ShardMarks(Protocol):
    """Which of a rank's elements may have changed."""

    def table(self, size: int) -> bytes:
        """A ws_marks for each shard. It holds as long as this object does."""

    def write(self, shard: int, offset: Ints, extent: Ints, out: torch.Tensor) -> None:
        """Packs a box's marks into a CPU tensor, eight to a byte."""


class Bound(NamedTuple):
    """What shard numbers stand for. Whoever binds it must keep their memory alive."""

    table: Table
    tensors: Callable[[], Tensors]
    """Called only if torch has to copy some."""
    computed: Mapping[int, Computation] = MappingProxyType({})
    marks: ShardMarks | None = None
    arranged: Mapping[int, Ints] = MappingProxyType({})
    """As `table_of` was given it."""
    encoded: Mapping[int, Encoded] = MappingProxyType({})

    def reader(self, tensors: Tensors, shard: int) -> portable_codes.ReadFloats:
        return partial((self.computed.get(shard) or Stored(shard)).read, tensors)


def measure(bound: Bound, boxes: Sequence[Blocks]) -> None:
    tensors = bound.tensors()
    with OneThread():
        for blocks in boxes:
            portable_codes.measure(blocks, bound.reader(tensors, blocks.shard))
    for device in {blocks.table.device for blocks in boxes if not blocks.table.is_cpu}:
        devices.await_stream(device)


class TorchCopier:
    """Has the two buffers that it shares with the library. Their pages are taken only when they are used."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.inbound, self.outbound = (
                torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
                for size in (native.INBOUND_BYTES, native.OUTBOUND_BYTES)
            )

    def copy(self, copy: native.Copy, bound: Bound, tensors: Tensors) -> None:
        offset, extent = tuple(copy.offset[: copy.axes]), tuple(copy.extent[: copy.axes])
        tensor = tensors[copy.shard]
        with OneThread():
            if copy.op >= Op.WRITE:
                self._write(copy, as_bits(tensor), bound.arranged.get(copy.shard), offset, extent)
            elif copy.op == Op.MARKED and bound.marks is not None:
                bound.marks.write(copy.shard, offset, extent, self.inbound[: -(-math.prod(extent) // 8)])
            if copy.read:
                box = _read(bound, tensors, copy.shard, offset, extent)
                if copy.type:  # On the device, so that only the narrower bytes cross the bus.
                    box = cast(box.view(tensor.dtype), FLOATS[copy.type])
                _dense(self.outbound, INTEGERS[box.itemsize], extent).copy_(as_bits(box))
            elif not tensor.is_cpu:
                devices.await_stream(tensor.device)

    def _write(
        self, copy: native.Copy, tensor: torch.Tensor, arranged: Ints | None, offset: Ints, extent: Ints
    ) -> None:
        if arranged is None:
            box = Stored(0).read([tensor], offset, extent)
        else:
            memory, index = locate_box(tensor, arranged, offset, extent)
            box = memory[index]
        if copy.op == Op.WRITE:
            box.copy_(_dense(self.inbound, box.dtype, extent))
        else:
            self._patch(box, copy.count, add=copy.op == Op.ADD)
        if arranged is not None:
            memory[index] = box

    def _patch(self, box: torch.Tensor, count: int, *, add: bool) -> None:
        positions = _dense(self.inbound, torch.int32, (count,)).to(box.device, torch.int64)
        numbers = _dense(self.inbound[aligned(4 * count) :], box.dtype, (count,)).to(box.device)
        dense = box.contiguous()
        flat = dense.view(-1)
        (flat.scatter_add_ if add else flat.scatter_)(0, positions, numbers)
        if dense is not box:
            box.copy_(dense)


def _read(bound: Bound, tensors: Tensors, shard: int, offset: Ints, extent: Ints) -> torch.Tensor:
    if encoded := bound.encoded.get(shard):
        return portable_codes.read_codes(encoded, bound.reader(tensors, encoded.blocks.shard), offset, extent)
    if shard in bound.computed:
        return bound.computed[shard].read(tensors, offset, extent)
    if shard in bound.arranged:
        memory, index = locate_box(as_bits(tensors[shard]), bound.arranged[shard], offset, extent)
        return memory[index]
    return Stored(0).read([as_bits(tensors[shard])], offset, extent)


def _dense(buffer: torch.Tensor, dtype: torch.dtype, extent: Ints) -> torch.Tensor:
    return buffer[: math.prod(extent) * dtype.itemsize].view(dtype).view(extent)
