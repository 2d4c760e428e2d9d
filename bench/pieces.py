"""Shard to shard, for the baselines and peers that gather nothing."""

from dataclasses import dataclass

import torch

from bench.method import EngineSide, TrainerSide
from bench.workload import RANKS, Canonical, Model


@dataclass(frozen=True)
class Piece:
    """What one trainer rank holds of one engine rank's part of a tensor."""

    tensor: Canonical
    trainer: int
    engine: int

    @property
    def elements(self) -> int:
        return self.tensor.elements // (RANKS**2 if self.tensor.cut == 1 else RANKS)

    def source(self, side: TrainerSide) -> torch.Tensor:
        rows = side.shards[self.tensor.name]
        return rows.chunk(RANKS, 1)[self.engine] if self.tensor.cut == 1 else rows

    def target(self, side: EngineSide) -> torch.Tensor:
        part = side.shards[self.tensor.name]
        return (part if self.tensor.cut == 0 else part.chunk(RANKS)[self.trainer]).view(-1)


def between(model: Model, trainer: int, engine: int) -> list[Piece]:
    # Both sides cut rows at the same place.
    return [
        Piece(tensor, trainer, engine) for tensor in model.tensors if tensor.cut != 0 or trainer == engine
    ]
