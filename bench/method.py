"""What the product and each baseline implement, and what they are given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import weightsync
from bench.workload import RANKS, Model

TRAINERS = list(range(RANKS))
ENGINES = list(range(RANKS, 2 * RANKS))
"""Ranks in the gloo world, which holds both sides so that the baselines can use it."""


@dataclass(frozen=True)
class TrainerSide:
    model: Model
    rank: int
    module: torch.nn.Module
    shards: dict[str, torch.Tensor]
    """This rank's fp32 rows of each of the module's parameters."""
    peers: dist.ProcessGroup
    bridge: dist.ProcessGroup
    """The first rank of each side."""
    optimizer: torch.optim.Optimizer | None = None
    """Set while the recorded steps are really taken, and not just loaded."""


@dataclass(frozen=True)
class EnginePart:
    """All that the product needs of an engine's rank."""

    model: Model
    rank: int
    shards: dict[str, torch.Tensor]
    """This rank's bf16 part of each tensor."""

    def subscribe(self, **options: Any) -> weightsync.Subscriber:
        return weightsync.Subscriber(self._described(), rank=self.rank, world_size=RANKS, **options)

    def _described(self) -> list[weightsync.Shard]:
        return [
            weightsync.Shard(
                tensor.name, self.shards[tensor.name], tensor.engine_offset(self.rank), tensor.shape
            )
            for tensor in self.model.tensors
        ]


@dataclass(frozen=True)
class EngineSide(EnginePart):
    peers: dist.ProcessGroup
    bridge: dist.ProcessGroup


class End(ABC):
    """One rank's end of a way to move weights. Whatever can be prepared is prepared in its constructor."""

    @abstractmethod
    def sync(self) -> weightsync.Report | None:
        """This rank's part in one update, all of which is timed."""

    def close(self) -> None:  # noqa: B027 (the baselines hold nothing but memory)
        pass
