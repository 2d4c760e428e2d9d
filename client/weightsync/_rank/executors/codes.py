"""Blocks of floats, and the codes that are made from them. agent/executor/codes.h has the same arithmetic."""

import enum
from typing import NamedTuple

import torch

from weightsync._rank.executors.casts import cast
from weightsync._rank.sources.parts import Ints


class Code(enum.IntEnum):
    E4M3 = 0
    """A float8_e4m3fn."""
    INT4 = 1
    """The integer plus 8. Eight make an int32, the first in its lowest bits."""
    E2M1 = 2
    """Its sign is bit 3. Two make a uint8, the first in its low bits."""

    @property
    def dtype(self) -> torch.dtype:
        return (torch.float8_e4m3fn, torch.int32, torch.uint8)[self]

    @property
    def packing(self) -> int:
        """How many make an element. Zero bits fill a row's last one."""
        return (1, 8, 2)[self]

    @property
    def limits(self) -> tuple[int, int]:
        return ((-448, 448), (-8, 7), (-6, 6))[self]


class Arithmetic(NamedTuple):
    """How a float and its block's factor make a code: in float32, with ties to even."""

    code: Code
    multiplies: bool
    """The float is multiplied by the factor. Otherwise it is divided."""
    rounds: bool
    """The result is then rounded to the checkpoint's dtype."""
    low: float
    high: float
    """It is clamped to these. A NaN stays one in E4M3, and is `high` in the codes that have none."""
    adds_zero: bool = False
    """A result of exactly -0 loses its sign, as in compressed-tensors. What only rounds to -0 keeps it."""


class Blocks(NamedTuple):
    """A box of a float shard, whose last two axes are cut into blocks."""

    shard: int
    offset: Ints
    extent: Ints
    """In the shard's own axes. There are at least two."""
    transposed: bool
    """The last two axes are exchanged, before any of the following applies."""
    dtype: torch.dtype
    """The checkpoint's. Each float is rounded to it first."""
    block: tuple[int, int]
    """Rows and columns. 0 is all."""
    phase: tuple[int, int]
    """Where in its block the box's first element is."""
    table: torch.Tensor
    """A float32 for each block that the box touches, on the shard's device. Its last stride is 1."""

    @property
    def shape(self) -> Ints:
        """The box's extent, after any exchange."""
        return _exchanged(self.extent) if self.transposed else tuple(self.extent)

    @property
    def grid(self) -> tuple[tuple[int, int], ...]:
        """The block's size and the phase: for rows, and for columns. Neither size is 0."""
        sides = zip(self.block, self.phase, self.shape[-2:], strict=True)
        return tuple((size, phase) if size else (extent, 0) for size, phase, extent in sides)

    def locate(self, offset: Ints, extent: Ints) -> tuple[Ints, Ints]:
        """Where a box within `shape` is in the shard."""
        if self.transposed:
            offset, extent = _exchanged(offset), _exchanged(extent)
        return tuple(a + b for a, b in zip(self.offset, offset, strict=True)), extent


class Encoded(NamedTuple):
    """A read-only shard of codes. Its blocks' table holds their factors."""

    blocks: Blocks
    arithmetic: Arithmetic
    tail: int = 0
    """If not 0, the last axis is split in two, and the second has this many elements."""

    @property
    def extent(self) -> Ints:
        *rows, columns = self.blocks.shape
        packed = -(-columns // self.arithmetic.code.packing)
        return (*rows, packed // self.tail, self.tail) if self.tail else (*rows, packed)


def _exchanged(axes: Ints) -> Ints:
    return (*axes[:-2], axes[-1], axes[-2])


def rounded(floats: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values that a checkpoint of that dtype holds, in float32."""
    return cast(floats, dtype).float()


def encode(
    floats: torch.Tensor, factors: torch.Tensor, arithmetic: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    """The codes, packed along the last axis. `factors` are float32, and broadcast to `floats`."""
    code = arithmetic.code
    values = rounded(floats, dtype)
    values = values * factors if arithmetic.multiplies else values / factors
    if arithmetic.rounds:
        values = rounded(values, dtype)
    if arithmetic.adds_zero:
        values += 0.0
    nans = values.isnan()
    values.masked_fill_(nans, arithmetic.high).clamp_(arithmetic.low, arithmetic.high)
    if code == Code.E4M3:
        return values.to(code.dtype).view(torch.uint8).masked_fill_(nans, 0x7F).view(code.dtype)
    if code == Code.INT4:
        nibbles = values.round_().add_(8).to(torch.uint8)
    else:
        nibbles = values.signbit().to(torch.uint8) << 3
        values.abs_()
        for below, middle in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
            nibbles += values >= middle if below % 2 else values > middle
    nibbles = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % code.packing))
    pairs = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return pairs.flatten().view(code.dtype).view(*pairs.shape[:-1], -1)
