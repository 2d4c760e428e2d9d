"""The portable executor: torch copies each box to and from the host, where the library does the rest."""

import math
import mmap
import operator
from collections.abc import Mapping
from typing import Protocol

import torch

from weightsync._rank import devices, native
from weightsync._rank.computed.computation import Computation
from weightsync._rank.executors.lists import FLOATS, INTEGERS, Op, aligned
from weightsync._rank.executors.table import Tensors
from weightsync._rank.sources.parts import Ints
from weightsync._rank.threads import OneThread

# As in agent/executor/cast.h. torch's own differ from one of its code paths to another.
_NANS = {
    torch.float16: 0x7E00,
    torch.bfloat16: 0x7FC0,
    torch.float32: 0x7FC << 20,
    torch.float64: 0x7FF8 << 48,
}
# See RoundToOdd there. Older versions of torch round a float64 twice on its way to 16 bits.
_CUT = (1 << 37) - 1


class ShardMarks(Protocol):
    """Which of a rank's elements may have changed."""

    def table(self, size: int) -> bytes:
        """A ws_marks for each shard. It holds as long as this object does."""

    def write(self, shard: int, offset: Ints, extent: Ints, out: torch.Tensor) -> None:
        """Packs a box's marks into a CPU tensor, eight to a byte."""


class TorchCopier:
    """Has the two buffers that it shares with the library. Their pages are taken only when they are used."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.inbound, self.outbound = (
                torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
                for size in (native.INBOUND_BYTES, native.OUTBOUND_BYTES)
            )

    def copy(
        self,
        copy: native.Copy,
        tensors: Tensors,
        computed: Mapping[int, Computation],
        marks: ShardMarks | None,
    ) -> None:
        tensor = tensors[copy.shard]
        offset, extent = tuple(copy.offset[: copy.axes]), tuple(copy.extent[: copy.axes])
        start = int(tensor.storage_offset()) + sum(map(operator.mul, offset, tensor.stride()))
        # Bytes that need no cast move as integers: every bit survives, as does a dtype that torch can hold
        # but not compute with.
        box = tensor.view(INTEGERS[tensor.itemsize]).as_strided(extent, tensor.stride(), start)
        with OneThread():
            if copy.op == Op.WRITE:
                box.copy_(_dense(self.inbound, box.dtype, extent))
            elif copy.op in (Op.ADD, Op.SET):
                self._patch(box, copy.count, add=copy.op == Op.ADD)
            elif copy.op == Op.MARKED and marks is not None:
                marks.write(copy.shard, offset, extent, self.inbound[: -(-box.numel() // 8)])
            if copy.read:
                if copy.shard in computed:
                    box = computed[copy.shard].read(tensors, offset, extent).view(box.dtype)
                self._read(box, tensor.dtype, FLOATS.get(copy.type, tensor.dtype))
            elif not box.is_cpu:
                devices.await_stream(box.device)

    def _read(self, box: torch.Tensor, held: torch.dtype, wanted: torch.dtype) -> None:
        if wanted != held:  # On the device, so that only the narrower bytes cross the bus.
            if held == torch.float64 and wanted.itemsize == 2:
                box = (box | (box & _CUT) + _CUT) & ~_CUT
            cast = box.view(held).to(wanted)
            box = cast.view(INTEGERS[wanted.itemsize]).masked_fill_(cast.isnan(), _NANS[wanted])
        _dense(self.outbound, box.dtype, box.shape).copy_(box)

    def _patch(self, box: torch.Tensor, count: int, *, add: bool) -> None:
        positions = _dense(self.inbound, torch.int32, (count,)).to(box.device, torch.int64)
        numbers = _dense(self.inbound[aligned(4 * count) :], box.dtype, (count,)).to(box.device)
        dense = box.contiguous()
        flat = dense.view(-1)
        (flat.scatter_add_ if add else flat.scatter_)(0, positions, numbers)
        if dense is not box:
            box.copy_(dense)


def _dense(buffer: torch.Tensor, dtype: torch.dtype, extent: Ints) -> torch.Tensor:
    return buffer[: math.prod(extent) * dtype.itemsize].view(dtype).view(extent)
