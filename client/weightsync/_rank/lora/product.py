"""Adds a low-rank product to a box, with the same bits however the box is cut and whatever computes it.

A matrix product's rounding depends on the order of its sums, which BLAS chooses by shape and by processor.
So the factors are first rounded to a grid on which every sum is exact in float64, and order cannot matter.
"""

import math

import torch

# Large enough to outweigh the calls, and on a CPU small enough to stay in the cache.
_CPU_TILE = (256, 1024)
_DEVICE_TILE = (2048, 4096)


def on_grid(factor: torch.Tensor) -> torch.Tensor:
    """A copy of `factor`, [..., rank], with each row rounded to a few bits below its largest element.

    That is 24 bits up to rank 32, and one fewer each time the rank is four times as large.
    """
    bits = min(24, (53 - (factor.shape[-1] - 1).bit_length()) // 2)
    factor = factor.double()
    exponent = torch.frexp(factor.abs().amax(dim=-1, keepdim=True)).exponent.clamp(-120, 128)
    # Built from its bits, because pow is not exact on every device.
    step = ((exponent.long() + (1023 - bits)) << 52).view(torch.float64)
    return (factor / step).round_().mul_(step).float()


def add_product(
    box: torch.Tensor, left: torch.Tensor, right: torch.Tensor, gains: torch.Tensor | None = None
) -> torch.Tensor:
    """`(box + left @ right.T) * gains` in the box's dtype, for factors from `on_grid`."""
    result = torch.empty(box.shape, dtype=box.dtype, device=box.device)
    working = torch.promote_types(box.dtype, torch.float32)
    height, width = _CPU_TILE if box.device.type == "cpu" else _DEVICE_TILE
    width *= max(1, height // max(1, box.shape[0]))
    height *= max(1, width // max(1, box.shape[1]))
    for column in range(0, box.shape[1], width):
        columns = slice(column, column + width)
        across = right[columns].to(box.device, torch.float64).neg().T
        for row in range(0, box.shape[0], height):
            rows = slice(row, row + height)
            frozen, target = box[rows, columns], result[rows, columns]
            # Subtracting +0.0 leaves both zeros as they are, and adding it first turns -0.0 into that.
            negated = torch.mm(left[rows].to(box.device, torch.float64), across).to(working).add_(0.0)
            merged = frozen.to(working, copy=True).sub_(negated)
            if gains is not None:
                merged.mul_(gains.expand(box.shape)[rows, columns].to(merged))
            target.copy_(merged)
            if math.isnan(merged.sum()):
                # Which NaN an operation gives depends on whether a vector or a scalar loop reached it.
                target.masked_fill_(merged.isnan(), math.nan)
                if gains is None:
                    target.copy_(torch.where(negated == 0, frozen, target))
    return result
