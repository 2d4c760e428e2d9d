"""Where a rank's part of a weight lies among the weight's blocks."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from weightsync._proto import window_pb2 as pb
from weightsync._rank.quantized.recipe import Recipe
from weightsync._rank.sources.parts import Ints
from weightsync._rank.views import ShardInfo

# Engines join each of these into one matrix, which has one global scale.
_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
]
_LEADERS = {name: names[0] for names in _FUSED for name in names}


class Side(NamedTuple):
    """A part's rows, or its columns."""

    begin: int
    end: int
    size: int  # of the weight
    block: int

    @property
    def first(self) -> int:
        """The first block that it touches."""
        return self.begin // self.block

    @property
    def touched(self) -> int:
        return (self.end - 1) // self.block + 1 - self.first

    @property
    def partial(self) -> list[int]:
        """Those of its own blocks that reach beyond it."""
        cut = {0} if self.begin % self.block else set()
        if self.end % self.block and self.end != self.size:
            cut.add(self.touched - 1)
        return sorted(cut)


class Run(NamedTuple):
    """Numbers for the exchange. They lie `stride` apart in the rank's memory, from `place`."""

    line: int  # is added to the key of their weight
    start: int
    length: int
    place: int
    stride: int = 1


class Part:
    """Rows and columns are the format's, so the last two axes are exchanged if it is transposed."""

    def __init__(self, message: pb.Quantizing.Part, recipe: Recipe, info: ShardInfo) -> None:
        self.name, self.shard, self.outputs = message.name, message.shard, message.outputs
        self._transposed = recipe.transposed
        self._origin = info.offset
        self.shape = self._turned(info.shape)
        self.offset, self.extent = self._turned(tuple(message.offset)), self._turned(tuple(message.extent))
        self.rows, self.columns = (
            Side(begin, begin + extent, size, block or size)
            for begin, extent, size, block in zip(
                self.offset[-2:],
                self.extent[-2:],
                self.shape[-2:],
                (recipe.rows, recipe.columns),
                strict=True,
            )
        )
        self.grid = *self.extent[:-2], self.rows.touched, self.columns.touched
        """The blocks that it touches."""

    @property
    def fused_name(self) -> str:
        """The same for all the weights that share a global scale."""
        return re.sub(r"\w+(?=\.weight$)", lambda found: _LEADERS.get(found[0], found[0]), self.name)

    def in_shard(self, begin: int, end: int) -> tuple[Ints, Ints]:
        """The offset and the extent, in the trainer's shard, of some of its columns."""
        offset, extent = (
            self._turned((*self.offset[:-1], begin)),
            self._turned((*self.extent[:-1], end - begin)),
        )
        return tuple(at - origin for at, origin in zip(offset, self._origin, strict=True)), extent

    def matrices(self) -> Iterator[int]:
        """The number in the weight of each matrix that it has a share of."""
        strides = [math.prod(self.shape[axis + 1 : -2]) for axis in range(len(self.shape) - 2)]
        ranges = (
            range(at * stride, (at + extent) * stride, stride)
            for at, extent, stride in zip(self.offset, self.extent, strides, strict=False)
        )
        return map(sum, itertools.product(*ranges))

    def shared_blocks(self, index: int) -> Iterator[Run]:
        """Those that other parts touch too. `index` is where its table starts."""
        rows, columns = self.rows, self.columns
        cut_rows, cut_columns = rows.partial, columns.partial
        for matrix in self.matrices() if cut_rows or cut_columns else ():
            if rows.block == 1:  # Runs go down the columns of blocks, and otherwise along their rows.
                for column in cut_columns:
                    line = matrix * columns.size + columns.first + column
                    yield Run(line, rows.first, rows.touched, index + column, columns.touched)
            else:
                for row in range(rows.touched) if cut_columns else cut_rows:
                    line, at = matrix * rows.size + rows.first + row, index + row * columns.touched
                    if row in cut_rows:
                        yield Run(line, columns.first, columns.touched, at)
                    else:
                        yield from (Run(line, columns.first + each, 1, at + each) for each in cut_columns)
            index += rows.touched * columns.touched

    def shared_cells(self, cell: int) -> list[int]:
        """The first float's column, for each column of packed codes that other parts have floats of too."""
        return sorted({at - at % cell for at in (self.columns.begin, self.columns.end) if at % cell})

    def _turned(self, axes: Ints) -> Ints:
        return (*axes[:-2], axes[-1], axes[-2]) if self._transposed else axes
