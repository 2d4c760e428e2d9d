"""Describes a rank's tensors to the library, by their addresses."""

import collections
import ctypes
import itertools
import struct
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from weightsync._rank import devices, native
from weightsync._rank.computed.computation import Tensors as Tensors
from weightsync._rank.executors.arranged import MAX_DIGITS, digits_of
from weightsync._rank.executors.codes import Blocks, Encoded
from weightsync._rank.executors.lists import TYPES
from weightsync._rank.sources.checks import MAX_AXES
from weightsync._rank.sources.flat_slice import dense_strides
from weightsync._rank.sources.parts import Ints

# As in agent/executor/weightsync_rank.h.
_STRIDED, _ARRANGED, _ENCODED = range(3)
_SHARD = struct.Struct(f"<Qi4B{2 * MAX_AXES}q")
_ARRANGEMENT = struct.Struct(f"<Q{MAX_AXES}s{2 * MAX_DIGITS}q")
_BLOCKS = struct.Struct("<QiI3B5x" + "4Iq" * MAX_AXES)
_ARITHMETIC = struct.Struct("<4B2fI")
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
    details: Sequence[bytes] = ()
    """What its arranged and encoded shards point to."""

    @property
    def main_device(self) -> int:
        """Accelerators come first, and then the one that holds most."""
        return max(
            self.held, key=lambda device: (device != native.CPU, self.held[device]), default=native.CPU
        )

    def then(self, other: "Table") -> "Table":
        """Its shards, and the other's numbered after them."""
        held = collections.Counter(self.held) + collections.Counter(other.held)
        size, foreign = self.size + other.size, self.foreign | other.foreign
        return Table(self.shards + other.shards, size, held, foreign, [*self.details, *other.details])


def table_of(
    tensors: Sequence[torch.Tensor | Encoded] | Mapping[int, torch.Tensor],
    copied: Collection[int] = (),
    arranged: Mapping[int, Ints] = MappingProxyType({}),
) -> Table:
    """The shards in `copied` are left to torch, wherever they are, and so are those encoded from them.

    A shard in `arranged` is its tensor reshaped to that extent.
    """
    numbered = tensors if isinstance(tensors, Mapping) else dict(enumerate(tensors))
    size = max(numbered, default=-1) + 1
    shards = bytearray(size * _SHARD.size)
    held: collections.Counter[int] = collections.Counter()
    foreign = set()
    details: list[bytes] = []
    for number, tensor in numbered.items():
        if isinstance(tensor, Encoded):
            kind, device, dtype, extent = _ENCODED, native.OTHER, tensor.arithmetic.code.dtype, tensor.extent
            address, strides = _keep(_encoding(tensor), details), dense_strides(extent)
        elif tensor.nbytes:
            device, dtype = devices.device_of(tensor), tensor.dtype
            held[device] += tensor.nbytes
            if device == native.OTHER:
                foreign.add(tensor.device)
            if number in arranged:
                kind, extent = _ARRANGED, arranged[number]
                address, strides = _keep(_arrangement(tensor, extent), details), dense_strides(extent)
            else:
                kind, extent, address, strides = _STRIDED, tensor.shape, tensor.data_ptr(), tensor.stride()
        else:
            continue
        axes = [0] * (2 * MAX_AXES)
        end = 2 * len(extent)
        axes[0:end:2], axes[1:end:2] = extent, strides
        form = len(extent), TYPES.get(dtype, 0), dtype.itemsize, kind
        place = address, native.OTHER if number in copied else device
        _SHARD.pack_into(shards, number * _SHARD.size, *place, *form, *axes)
    return Table(bytes(shards), size, held, frozenset(foreign), details)


class Measured:
    """Boxes to measure. It holds their tables, and stays valid when the float shards move on their device."""

    def __init__(self, boxes: Sequence[Blocks]) -> None:
        self.boxes = boxes
        self.packed = b"".join(map(_blocks, boxes))


def _keep(detail: bytes, details: list[bytes]) -> int:
    """Returns its address."""
    details.append(detail)
    return ctypes.cast(ctypes.c_char_p(detail), ctypes.c_void_p).value or 0


def _padded(numbers: Ints, count: int) -> Ints:
    return (*numbers, *[0] * (count - len(numbers)))


def _arrangement(tensor: torch.Tensor, extent: Ints) -> bytes:
    axes = digits_of(tensor, extent)
    digits = tuple(number for axis in axes for digit in axis for number in digit)
    ends = bytes(itertools.accumulate(map(len, axes)))
    return _ARRANGEMENT.pack(tensor.data_ptr(), ends, *_padded(digits, 2 * MAX_DIGITS))


def _blocks(blocks: Blocks) -> bytes:
    """The library checks the box against its shard, and trusts the table."""
    table, shape = blocks.table, blocks.shape
    grid = *[(1, 0)] * (len(shape) - 2), *blocks.grid
    touched = tuple(-(-(phase + extent) // size) for extent, (size, phase) in zip(shape, grid, strict=True))
    if table.shape != touched or table.dtype != torch.float32:
        raise ValueError(
            f"a box of shard {blocks.shard} needs a float32 table of {touched}, not {table.shape}."
        )
    offset = blocks.offset
    if blocks.transposed:
        offset = *offset[:-2], offset[-1], offset[-2]
    axes = zip(offset, shape, *zip(*grid, strict=True), table.stride(), strict=True)
    place = table.data_ptr(), devices.device_of(table), blocks.shard
    form = len(shape), blocks.transposed, TYPES[blocks.dtype]
    return _BLOCKS.pack(*place, *form, *_padded(tuple(itertools.chain.from_iterable(axes)), 5 * MAX_AXES))


def _encoding(encoded: Encoded) -> bytes:
    blocks, (code, multiplies, rounds, low, high, adds_zero), tail = encoded
    if not code.limits[0] <= low < 0 < high <= code.limits[1]:
        raise ValueError(f"{code.name} cannot be clamped to between {low} and {high}.")
    if tail and -(-blocks.shape[-1] // code.packing) % tail:
        raise ValueError(f"{blocks.shape[-1]} {code.name} codes do not make whole groups of {tail} elements.")
    return _blocks(blocks) + _ARITHMETIC.pack(code, multiplies, rounds, adds_zero, low, high, tail)


EMPTY = table_of([])
