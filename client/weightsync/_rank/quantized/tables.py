"""The scales and factors of all the parts that have one recipe and lie on one device."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.adamw.memory import chunk_elements
from weightsync._rank.computed.formulas import Read
from weightsync._rank.executors.codes import Blocks, Encoded, encode, rounded
from weightsync._rank.executors.lists import INTEGERS
from weightsync._rank.quantized.exchange import Exchange
from weightsync._rank.quantized.parts import Part, Run
from weightsync._rank.quantized.recipe import CODES, EXPONENTS, SCALES, Recipe
from weightsync._rank.quantized.rules import Rule
from weightsync._rank.sources.flat_slice import dense_strides
from weightsync.errors import CheckError

# A column of packed codes whose floats are in several parts: one's number, and the first float's column.
_Edge = tuple[int, int]


class Tables:
    """They lie end to end, so that a publish takes a few torch calls however many parts there are."""

    def __init__(self, recipe: Recipe, rule: Rule, parts: Sequence[Part], device: torch.device) -> None:
        self.recipe, self.parts, self._rule = recipe, parts, rule
        self._starts = [0, *itertools.accumulate(math.prod(part.grid) for part in parts)]
        blocks = self._starts[-1]
        end = wholes = blocks + (len(parts) if rule.global_scale else 0)
        self._edges: dict[_Edge, slice] = {}  # where their floats are
        for number, part in enumerate(parts):
            for column in part.shared_cells(recipe.cell):
                count = math.prod(part.extent[:-1]) * recipe.cell
                self._edges[number, column] = slice(end, end := end + count)

        self._numbers = torch.zeros(end, dtype=torch.float32, device=device)
        self.factors = self._numbers[:blocks]
        """Between `offer` and `finish` it has each block's largest size."""
        self._wholes = self._numbers[blocks:wholes]
        self._scale_dtype: torch.dtype = getattr(torch, recipe.scale_dtype)
        self._scales = torch.zeros(blocks, dtype=INTEGERS[self._scale_dtype.itemsize], device=device)
        self._global_scales = torch.zeros_like(self._wholes)
        self._edge_codes: dict[_Edge, torch.Tensor] = {}
        self._shapes: dict[tuple[int, ...], torch.Tensor] = {}
        self._lengths = torch.tensor(self._starts, device=device).diff()
        self.exchange = Exchange(self._numbers, self._runs())
        self.outputs = [
            [self._output(number, each) for each in part.outputs] for number, part in enumerate(parts)
        ]
        """By part."""

    def boxes(self) -> Iterator[Blocks]:
        """What is to be measured."""
        for number, part in enumerate(self.parts):
            yield self._blocks(number, part.columns.begin, part.columns.end)

    def of_part(self, flat: torch.Tensor, number: int) -> torch.Tensor:
        """A part's share of a tensor that has an element for each block."""
        grid = self.parts[number].grid
        return flat.as_strided(grid, dense_strides(grid), self._starts[number])

    def gather(self, reader: Callable[[int], Read]) -> None:
        """After the measuring pass, collects the rest of what the exchange takes."""
        if not self.factors.amax().isfinite():
            raise self._not_finite()
        if self._rule.global_scale:
            self._wholes.copy_(torch.segment_reduce(self.factors, "max", lengths=self._lengths, unsafe=True))
        for (number, column), place in self._edges.items():
            part, cell = self.parts[number], self.recipe.cell
            begin, end = max(column, part.columns.begin), min(column + cell, part.columns.end)
            own = rounded(reader(part.shard)(*part.in_shard(begin, end)), self.recipe.float_type)
            floats = self._numbers[place].zero_().view(*part.extent[:-1], cell)
            floats[..., begin - column : end - column] = own.mT if self.recipe.transposed else own

    def finish(self, changed: torch.Tensor | None) -> None:
        """After the exchange, turns sizes into factors and fills the outputs.

        It sets the flag in `changed` of each block whose scale is not what it was.
        """
        rule, wholes = self._rule, self._wholes
        if rule.global_scale:
            wholes = rule.global_scale(wholes)
            same = rule.global_suffix == self.recipe.global_suffix
            self._global_scales.copy_(wholes if same else wholes.reciprocal())
        for chunk in self.chunks():
            scales, factors = rule.scales(self.factors[chunk], self._spread(wholes, chunk))
            if self.recipe.scale_dtype in EXPONENTS:
                bits = (scales.view(torch.int32) >> 23).to(torch.uint8)
            else:
                bits = scales.to(self._scale_dtype).view(self._scales.dtype)
            if changed is not None:
                changed[chunk] |= bits != self._scales[chunk]
            self._scales[chunk], self.factors[chunk] = bits, factors
        for (number, column), codes in self._edge_codes.items():
            part = self.parts[number]
            rows = torch.arange(part.rows.begin, part.rows.end, device=codes.device)
            factors = self.of_part(self.factors, number)[..., rows // part.rows.block - part.rows.first, -1:]
            floats = self._numbers[self._edges[number, column]].view(*part.extent[:-1], -1)
            codes.copy_(encode(floats, factors, rule.arithmetic, self.recipe.float_type).view(codes.shape))

    def chunks(self) -> Iterator[slice]:
        step, blocks = chunk_elements(self.factors.device), len(self.factors)
        return (slice(start, min(start + step, blocks)) for start in range(0, blocks, step))

    def _spread(self, wholes: torch.Tensor, chunk: slice) -> torch.Tensor:
        """The global scale of each block of the chunk, if the format has them."""
        if not len(wholes):
            return wholes
        first = bisect.bisect_right(self._starts, chunk.start) - 1
        last = bisect.bisect_left(self._starts, chunk.stop)
        if last == first + 1:
            return wholes[first:last]
        lengths = torch.tensor(
            [chunk.start, *self._starts[first + 1 : last], chunk.stop], device=wholes.device
        )
        return wholes[first:last].repeat_interleave(lengths.diff(), output_size=chunk.stop - chunk.start)

    def _runs(self) -> Iterator[tuple[str, Iterator[Run] | list[Run]]]:
        recipe, cell = repr(self.recipe), self.recipe.cell
        for number, part in enumerate(self.parts):
            yield f"{recipe} blocks {part.name}", part.shared_blocks(self._starts[number])
            if self._rule.global_scale:
                yield f"{recipe} whole {part.fused_name}", [Run(0, 0, 1, len(self.factors) + number)]
        for (number, column), place in self._edges.items():
            part = self.parts[number]
            start, length = part.rows.begin * cell, part.extent[-2] * cell
            lines = (matrix * part.columns.size + column for matrix in part.matrices())
            runs = [Run(line, start, length, place.start + n * length) for n, line in enumerate(lines)]
            yield f"{recipe} floats {part.name}", runs

    def _blocks(self, number: int, begin: int, end: int) -> Blocks:
        """Some columns of a part."""
        part, recipe = self.parts[number], self.recipe
        rows, columns = part.rows, part.columns._replace(begin=begin, end=end)
        start = self._starts[number] + columns.first - part.columns.first
        table = self.factors.as_strided((*part.grid[:-1], columns.touched), dense_strides(part.grid), start)
        block, phase = (recipe.rows, recipe.columns), (rows.begin % rows.block, begin % columns.block)
        box = part.in_shard(begin, end)
        return Blocks(part.shard, *box, recipe.transposed, recipe.float_type, block, phase, table)

    def _output(self, number: int, output: pb.Quantizing.Output) -> torch.Tensor | Encoded:
        part, recipe, device = self.parts[number], self.recipe, self.factors.device
        extent, arithmetic = tuple(output.extent), self._rule.arithmetic
        if output.output == CODES:
            axis = len(part.shape) - 1
            begin, end = output.offset[axis] * recipe.cell, (output.offset[axis] + extent[axis]) * recipe.cell
            if end <= part.columns.end:
                return Encoded(
                    self._blocks(number, begin, end), arithmetic, extent[-1] if recipe.transposed else 0
                )
            codes = torch.zeros(extent, dtype=arithmetic.code.dtype, device=device)
            return self._edge_codes.setdefault((number, begin), codes)
        if output.output == SCALES:
            start, strides = self._starts[number], dense_strides(part.grid)
            if len(extent) == len(part.grid):  # The first row or column of blocks may begin in another part.
                start += (
                    (output.offset[-2] - part.rows.first) * strides[-2]
                    + output.offset[-1]
                    - part.columns.first
                )
            return self._scales.view(self._scale_dtype).as_strided(extent, strides[-len(extent) :], start)
        if recipe.global_suffix:
            return self._global_scales[number : number + 1]
        if part.shape not in self._shapes:
            self._shapes[part.shape] = torch.tensor(part.shape, dtype=torch.int64, device=device)
        return self._shapes[part.shape]

    def _not_finite(self) -> CheckError:
        largest = torch.segment_reduce(self.factors, "max", lengths=self._lengths).tolist()
        number = next(number for number, size in enumerate(largest) if not math.isfinite(size))
        found = "a NaN" if math.isnan(largest[number]) else f"a value that is infinite in {self.recipe.dtype}"
        return CheckError(
            f"{self.parts[number].name} has {found}, so it cannot be quantised to {self.recipe.name}. "
            "The version was not committed."
        )
