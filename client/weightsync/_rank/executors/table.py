"""Describes a rank's tensors to the library, by their addresses."""

import collections
import struct
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from weightsync._rank import devices, native
from weightsync._rank.computed.computation import Tensors as Tensors
from weightsync._rank.executors.codes import Blocks
from weightsync._rank.executors.lists import TYPES
from weightsync._rank.sources.checks import MAX_AXES
from weightsync._rank.sources.parts import Ints

_SHARD = struct.Struct(f"<Qi3Bx{2 * MAX_AXES}q")
MARKS = struct.Struct("<Qq")


class Table(NamedTuple):
    """Raw addresses, which are valid only while the tensors are held and have not moved."""

    shards: bytes
    """A ws_shard for each number. One that stands for no tensor has no axes."""
    size: int
    held: Mapping[int, int]
    """The bytes on each device, by the library's number."""
    foreign: frozenset[torch.device]
    """The devices that it counts as `native.OTHER`."""

    @property
    def main_device(self) -> int:
        """Accelerators come first, and then the one that holds most."""
        return max(
            self.held, key=lambda device: (device != native.CPU, self.held[device]), default=native.CPU
        )


def table_of(
    tensors: Tensors, copied: Collection[int] = (), arranged: Mapping[int, Ints] = MappingProxyType({})
) -> Table:
    """The shards in `copied` are left to torch, wherever they are.

    A shard in `arranged` is its tensor reshaped to that extent.
    """
    numbered = tensors if isinstance(tensors, Mapping) else dict(enumerate(tensors))
    size = max(numbered, default=-1) + 1
    shards = bytearray(size * _SHARD.size)
    held: collections.Counter[int] = collections.Counter()
    foreign = set()
    for number, tensor in numbered.items():
        if not tensor.nbytes:
            continue
        device = devices.device_of(tensor)
        held[device] += tensor.nbytes
        if device == native.OTHER:
            foreign.add(tensor.device)
        if number in arranged:
            tensor = torch.empty(arranged[number], dtype=tensor.dtype, device="meta")
        axes = [0] * (2 * MAX_AXES)
        end = 2 * tensor.ndim
        axes[0:end:2], axes[1:end:2] = tensor.shape, tensor.stride()
        form = tensor.ndim, TYPES.get(tensor.dtype, 0), tensor.itemsize
        place = tensor.data_ptr(), native.OTHER if number in copied or tensor.is_meta else device
        _SHARD.pack_into(shards, number * _SHARD.size, *place, *form, *axes)
    return Table(bytes(shards), size, held, frozenset(foreign))


EMPTY = table_of([])


class Measured:
    """Boxes to measure. It holds their tables, and stays valid when the float shards move."""

    def __init__(self, boxes: Sequence[Blocks]) -> None:
        self.boxes = boxes
