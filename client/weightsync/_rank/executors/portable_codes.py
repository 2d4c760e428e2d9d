"""Measures and encodes blocks with torch, a bounded piece at a time."""

import itertools
import math
from collections.abc import Callable

import torch

from weightsync._rank.executors.casts import with_one_nan
from weightsync._rank.executors.codes import Blocks, Encoded, encode, rounded
from weightsync._rank.sources.parts import Ints

ReadFloats = Callable[[Ints, Ints], torch.Tensor]
"""A box of the float shard, by its offset and extent."""
_PIECE = 1 << 20  # elements


def _piece(blocks: Blocks, read: ReadFloats, offset: Ints, extent: Ints) -> tuple[torch.Tensor, ...]:
    """A box's floats, the rows of the table that they touch, and the block of each row and of each column."""
    floats = read(*blocks.locate(offset, extent)).detach()
    rows, columns = (
        torch.arange(phase + first, phase + first + count, device=floats.device) // size
        for (size, phase), first, count in zip(blocks.grid, offset[-2:], extent[-2:], strict=True)
    )
    leading = tuple(slice(first, first + count) for first, count in zip(offset, extent[:-2], strict=False))
    (size, phase), _ = blocks.grid
    first, last = (phase + offset[-2]) // size, (phase + offset[-2] + extent[-2] - 1) // size
    table = blocks.table[(*leading, slice(first, last + 1))]
    return floats.mT if blocks.transposed else floats, table, rows - first, columns


def measure(blocks: Blocks, read: ReadFloats) -> None:
    *leading, height, width = blocks.shape
    (_, _), (size, phase) = blocks.grid
    band = max(1, _PIECE // width)
    blocks.table.zero_()
    for *matrix, first in itertools.product(*map(range, leading), range(0, height, band)):
        extent = (*[1] * len(leading), min(band, height - first), width)
        floats, table, rows, _ = _piece(blocks, read, (*matrix, first, 0), extent)
        sizes = floats.abs()
        if table.shape[-1] > 1:
            sizes = torch.nn.functional.pad(sizes, (phase, -(phase + width) % size))
        largest = sizes.unflatten(-1, (table.shape[-1], -1)).amax(-1)
        # As integers, a NaN is larger than any other size on every device.
        bits = with_one_nan(rounded(largest, blocks.dtype)).view(torch.int32)
        table.view(torch.int32).scatter_reduce_(-2, rows[:, None].expand_as(bits), bits, "amax")


def read_codes(encoded: Encoded, read: ReadFloats, offset: Ints, extent: Ints) -> torch.Tensor:
    """One box of an encoded shard."""
    blocks, arithmetic, tail = encoded
    if tail:
        *rows, groups, count = extent
        whole = read_codes(
            Encoded(blocks, arithmetic), read, (*offset[:-2], offset[-2] * tail), (*rows, groups * tail)
        )
        return whole.reshape(*rows, groups, tail).narrow(-1, offset[-1], count)
    packing = arithmetic.code.packing
    first = offset[-1] * packing
    count = min(extent[-1] * packing, blocks.shape[-1] - first)
    floats, table, row_blocks, column_blocks = _piece(
        blocks, read, (*offset[:-1], first), (*extent[:-1], count)
    )
    factors = table if math.prod(table.shape[-2:]) == 1 else table[..., column_blocks][..., row_blocks, :]
    return encode(floats, factors, arithmetic, blocks.dtype)
