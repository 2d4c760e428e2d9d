"""How the values of one computed shard are obtained."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.sources.parts import Ints

# By shard number.
Tensors = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]


class Origin(Protocol):
    """Where a formula's input comes from. It holds none of the trainer's memory, which may move."""

    def read(self, tensors: Tensors, offset: Ints, extent: Ints) -> torch.Tensor: ...


class Stored(NamedTuple):
    """A shard's own memory."""

    shard: int

    def read(self, tensors: Tensors, offset: Ints, extent: Ints) -> torch.Tensor:
        tensor = tensors[self.shard]
        start = int(tensor.storage_offset()) + sum(map(operator.mul, offset, tensor.stride()))
        return tensor.as_strided(extent, tensor.stride(), start)


class Computation(NamedTuple):
    origin: Origin
    formula: Formula | None = None

    def read(self, tensors: Tensors, offset: Ints, extent: Ints) -> torch.Tensor:
        """One box of the shard, which must not be written."""
        read = partial(self.origin.read, tensors)
        return read(offset, extent) if self.formula is None else self.formula.evaluate(read, offset, extent)

    def take(self, tensors: Tensors, extent: Ints, index: torch.Tensor) -> torch.Tensor:
        """As `torch.take` of the whole shard, for a few elements. It computes only their rows."""
        places = [divmod(flat, extent[-1]) for flat in index.flatten().tolist()]
        rows = {}
        for row in {row for row, _ in places}:
            offset, rest = [0], row
            for size in reversed(extent[:-1]):
                rest, at = divmod(rest, size)
                offset.insert(0, at)
            rows[row] = self.read(tensors, tuple(offset), (*[1] * (len(extent) - 1), extent[-1])).flatten()
        return torch.stack([rows[row][column] for row, column in places]).view(index.shape)


def with_merges(computed: Mapping[int, Computation], merges: Mapping[int, Formula]) -> dict[int, Computation]:
    """A merge comes before the shard's own formula, as an adapter adds to what the trainer computes with."""
    result = dict(computed)
    for shard, merge in merges.items():
        origin, formula = computed.get(shard) or Computation(Stored(shard))
        result[shard] = Computation(origin, merge if formula is None else merge.then(formula))
    return result
