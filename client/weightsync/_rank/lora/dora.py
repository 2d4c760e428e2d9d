"""DoRA's gains: each output's trained magnitude, over the norm of its weights in W + sBA.

An output's weights may be spread over ranks. Their squares are summed in fixed point, where every sum is
exact, so the bits do not depend on the sharding.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from weightsync._rank.computed.formulas import Read
from weightsync._rank.lora.placement import Placement
from weightsync._rank.lora.term import Box, Merge, Product, Term
from weightsync._rank.sources.parts import Ints
from weightsync._rank.sources.sharding import gathered

# A square is cut into three whole numbers, in units of 2^-16, 2^-48 and 2^-80. float64 adds those exactly
# for up to 2^21 weights and norms up to 2^18.
_SHIFTS = (16, 32, 32)
_CPU_TILE, _DEVICE_TILE = 1 << 17, 1 << 23


class Piece(NamedTuple):
    """Some of the base's values."""

    read: Read
    extent: Ints
    placement: Placement


def with_gains(
    term: Term, product: Product, pieces: Iterable[Piece], summed: Callable[[torch.Tensor], torch.Tensor]
) -> Product:
    """`pieces` have each element of this rank once, and `summed` adds what the other ranks have."""
    magnitude = gathered(term.magnitude).flatten().to(product.left.device)
    sums = magnitude.new_zeros((len(_SHIFTS), len(magnitude)), dtype=torch.float64)
    for piece in pieces:
        _add_squares(sums, piece, product, transposed=term.transposed)
    total = torch.zeros_like(sums[0])
    for shift, digits in zip(reversed(_SHIFTS), summed(sums).to(sums.device).flip(0), strict=True):
        total = (total + digits) * 2.0**-shift
    # PEFT's forward pass rounds the norms so too.
    norms = total.sqrt().float().to(magnitude.dtype) if magnitude.itemsize < 8 else total.sqrt()
    gains = (magnitude.double() / norms.double()).to(torch.promote_types(magnitude.dtype, torch.float32))
    return product._replace(gains=gains[None] if term.transposed else gains[:, None])


def _add_squares(sums: torch.Tensor, piece: Piece, product: Product, *, transposed: bool) -> None:
    def read(offset: Ints, extent: Ints) -> torch.Tensor:
        box = piece.read(offset, extent)
        return box.to(torch.promote_types(box.dtype, torch.float32))

    merge = Merge(product, piece.placement)
    for offset, extent in _tiles(piece.extent, _CPU_TILE if sums.is_cpu else _DEVICE_TILE):
        outputs = piece.placement.indices(offset, extent, product.sides[2])[transposed].to(sums.device)
        rest = merge.evaluate(read, offset, extent).double().square()
        for shift, row in zip(_SHIFTS, sums, strict=True):
            digits = rest.mul_(2.0**shift).floor()
            row.index_add_(0, outputs.flatten(), digits.sum_to_size(outputs.shape).flatten())
            rest.sub_(digits)


def _tiles(extent: Ints, most: int) -> Iterator[Box]:
    axis = max(range(len(extent)), key=extent.__getitem__)
    step = max(1, most * extent[axis] // math.prod(extent))
    for at in range(0, extent[axis], step):
        offset = tuple(at * (each == axis) for each in range(len(extent)))
        yield offset, (*extent[:axis], min(step, extent[axis] - at), *extent[axis + 1 :])
