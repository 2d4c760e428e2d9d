"""One bit for each element of a parameter, in memory order. A byte's lowest bit is its first element's."""

import math
from collections.abc import Sequence

import torch

from weightsync._rank import devices, native
from weightsync._rank.adamw.memory import span

# Multiplying by this gathers the lowest bits of a word's eight bytes in its highest byte.
_GATHER = 0x0102040810204080
# Up to this many times a box's own size, unpacking all that it spans is faster than indexing.
_DENSE = 16


class Marks:
    """Takes no memory until the first mark is added."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._bytes: torch.Tensor | None = None

    def add(self, start: int, flags: torch.Tensor) -> None:
        """Marks the elements whose flags are set, from `start`, a multiple of 8. It overwrites `flags`."""
        if self._bytes is None:
            self._bytes = torch.zeros(-(-self.count // 8), dtype=torch.uint8, device=flags.device)
        self._bytes = self._bytes.to(flags.device)
        packed = _pack(flags)
        self._bytes[start // 8 : start // 8 + len(packed)].bitwise_or_(packed)

    def packed(self, device: int) -> torch.Tensor | None:
        """Their bytes, where that device's executor can read them. None if there are none."""
        if self._bytes is not None and device != native.OTHER:
            self._bytes = devices.moved(self._bytes, device)
        return self._bytes

    def write(self, start: int, extent: Sequence[int], strides: Sequence[int], out: torch.Tensor) -> None:
        """Packs the marks of a strided box into `out`, in the box's own order. Padding bits are zero."""
        if self._bytes is None:
            out.zero_()
            return
        extent, strides = _coalesced(extent, strides)
        row = extent[-1]
        rows_aligned = len(extent) == 1 or not any(number % 8 for number in (row, *strides[:-1]))
        if strides[-1] == 1 and start % 8 == 0 and rows_aligned:
            shape, steps = [*extent[:-1], -(-row // 8)], [*(stride // 8 for stride in strides[:-1]), 1]
            out.view(shape).copy_(self._bytes.as_strided(shape, steps, start // 8))
            if row % 8:
                out[-1:].bitwise_and_((1 << row % 8) - 1)
        else:
            out.copy_(_pack(_flags(self._bytes, start, extent, strides)))

    def flags(self, start: int, extent: Sequence[int], strides: Sequence[int]) -> torch.Tensor | None:
        """A byte for each element of a strided box, in the box's own order. None if there are no marks."""
        return None if self._bytes is None else _flags(self._bytes, start, *_coalesced(extent, strides))


def _flags(packed: torch.Tensor, start: int, extent: list[int], strides: list[int]) -> torch.Tensor:
    dense = span(extent, strides) <= _DENSE * math.prod(extent)
    return (_unpacked if dense else _indexed)(packed, start, extent, strides).view(-1)


def _pack(flags: torch.Tensor) -> torch.Tensor:
    if padding := -len(flags) % 8:
        flags = torch.cat([flags, flags.new_zeros(padding)])
    return flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)


def _coalesced(extent: Sequence[int], strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same elements in the same order, on as few axes as possible."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(extent, strides, strict=True):
        if size > 1:
            outer = 1
            if steps and steps[-1] == size * stride:
                outer, _ = sizes.pop(), steps.pop()
            sizes.append(outer * size)
            steps.append(stride)
    return sizes or [1], steps or [1]


def _unpacked(packed: torch.Tensor, start: int, extent: list[int], strides: list[int]) -> torch.Tensor:
    spanned = packed[start // 8 : -(-(start + span(extent, strides)) // 8)]
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    flags = (spanned[:, None] >> shifts).bitwise_and_(1)
    return flags.as_strided(extent, strides, start % 8).clone(memory_format=torch.contiguous_format)


def _indexed(packed: torch.Tensor, start: int, extent: list[int], strides: list[int]) -> torch.Tensor:
    positions = torch.full((), start, device=packed.device)
    for size, stride in zip(extent, strides, strict=True):
        positions = positions[..., None] + torch.arange(size, device=packed.device) * stride
    return (packed.take(positions >> 3) >> (positions & 7).to(torch.uint8)).bitwise_and_(1)
