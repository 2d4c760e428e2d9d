"""What one LoRA layer does to one tensor of the base, whether the layer is live or saved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from weightsync._rank.computed.formulas import Formula, Read
from weightsync._rank.lora.placement import Placement
from weightsync._rank.lora.product import add_product, on_grid
from weightsync._rank.sources.parts import Ints
from weightsync._rank.sources.sharding import gathered

Box = tuple[Ints, Ints]  # an offset and an extent


class Product(NamedTuple):
    """The factors of a stack of matrices, for the experts, rows and columns from `corner` on."""

    sides: Ints  # of the whole stack
    corner: Ints
    left: torch.Tensor  # [experts, rows, rank]
    right: torch.Tensor  # [experts, columns, rank]
    gains: torch.Tensor | None = None  # DoRA's, which broadcast to the whole matrix

    def add_to(self, matrix: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """`matrix` has the base's values in these rows and columns. Rows count on through the experts."""
        experts = rows // self.sides[1]
        if (first := int(experts.min())) == int(experts.max()):
            return self._add_one(matrix, first, rows, columns)
        result = torch.empty_like(matrix)
        for expert in experts.unique().tolist():
            own = (experts == expert).nonzero()[:, 0]
            result[own] = self._add_one(matrix[own], expert, rows[own], columns)
        return result

    def _add_one(
        self, matrix: torch.Tensor, expert: int, rows: torch.Tensor, columns: torch.Tensor
    ) -> torch.Tensor:
        rows, columns = (rows % self.sides[1]).to(self.left.device), columns.to(self.left.device)
        left = self.left[expert - self.corner[0]].index_select(0, rows - self.corner[1])
        right = self.right[expert - self.corner[0]].index_select(0, columns - self.corner[2])
        gains = self.gains
        if gains is not None:
            gains = gains[rows] if len(gains) > 1 else gains[:, columns] if gains.shape[1] > 1 else gains
        return add_product(matrix, left, right, gains)


@dataclass(frozen=True, eq=False)
class Merge(Formula):
    """W + sBA, times DoRA's gains, for one shard."""

    product: Product
    placement: Placement

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        box = read(offset, extent)
        rows, columns = self.placement.indices(offset, extent, self.product.sides[2])
        if rows.numel() * columns.numel() == box.numel():
            order = sorted(range(box.ndim), key=lambda axis: columns.shape[axis] > 1)
            turned = box.permute(order)
            matrix = turned.reshape(rows.numel(), columns.numel())
            merged = self.product.add_to(matrix, rows.flatten(), columns.flatten())
            return merged.view(turned.shape).permute([order.index(axis) for axis in range(box.ndim)])
        # The box runs over the ends of rows, so it is laid out in a matrix of all that it touches.
        (rows, row), (columns, column) = (each.unique(return_inverse=True) for each in (rows, columns))
        matrix = box.new_zeros((len(rows), len(columns)))
        matrix[row, column] = box
        return self.product.add_to(matrix, rows, columns)[row, column]


class Term(NamedTuple):
    """A tensor of this shape gains `scale * b @ a`, or its transpose. The factors are as PEFT holds them.

    A bias has no `a`. Those of fused experts have the ranks of all the experts side by side.
    """

    shape: Ints
    scale: float
    b: Any
    a: Any = None
    transposed: bool = False
    magnitude: Any = None  # DoRA's, one for each row of `b`

    @property
    def stacked(self) -> bool:
        return len(self.shape) == 3 and self.a is not None and self.a.ndim == 2

    @property
    def sides(self) -> Ints:
        """The tensor as experts, rows and columns. A convolution's kernel counts as columns."""
        return self.shape if self.stacked else (1, self.shape[0], math.prod(self.shape[1:]))

    @property
    def fits(self) -> bool:
        if self.a is None:
            return tuple(self.b.shape) == self.shape
        if min(len(self.shape), self.a.ndim, self.b.ndim) < 2:
            return False
        experts, rows, columns = self.sides
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        (ranks, *taken), (given, *again) = self.a.shape, self.b.shape
        return (
            (given, math.prod(taken), math.prod(again)) == (outputs, inputs, ranks)
            and ranks % experts == 0
            and (self.magnitude is None or (experts, math.prod(self.magnitude.shape)) == (1, outputs))
        )

    def gather(self, held: Sequence[Box], device: torch.device) -> Product:
        """A copy of the factors for these boxes of the tensor. If they are sharded, this is a collective."""
        sides = self.sides
        b = gathered(self.b)
        a = b.new_ones((1, 1)) if self.a is None else gathered(self.a)
        b = b.reshape(len(b), -1, sides[0]).permute(2, 0, 1)
        a = a.reshape(sides[0], b.shape[2], -1).transpose(1, 2)

        bounds = [_bounds(held, axis) for axis in range(len(self.shape))]
        if not self.stacked:
            bounds = [slice(0, 1), bounds[0], bounds[1] if len(bounds) == 2 else slice(0, sides[2])]
        experts, rows, columns = bounds
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        b, a = (
            on_grid(b[experts, outputs].double() * self.scale).to(device),
            on_grid(a[experts, inputs]).to(device),
        )
        left, right = (a, b) if self.transposed else (b, a)
        return Product(sides, (experts.start, rows.start, columns.start), left, right)


def _bounds(boxes: Sequence[Box], axis: int) -> slice:
    begin = min((offset[axis] for offset, _ in boxes), default=0)
    return slice(begin, max((offset[axis] + extent[axis] for offset, extent in boxes), default=0))
