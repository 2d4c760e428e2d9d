"""An engine that holds its linear layers in block FP8, and its deltas beside those of one in bf16."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import weightsync
from bench import network, scenarios
from bench.method import EnginePart
from bench.ranks import EngineRank
from bench.rig import Rig, Update, start
from bench.workload import Canonical, Model, State
from weightsync.demo.fp8 import BLOCK, CONFIG, quantize

_SCALES = "_scale_inv"


def compare(model: Model, recording: torch.Tensor) -> list[scenarios.Series]:
    """The same steps in FP8 and then in bf16. They take turns, each with a trainer and agents of its own."""
    with (
        start(network.LOOPBACK, model, recording, engine=Fp8Rank) as fp8,
        start(network.LOOPBACK, model, recording) as bf16,
    ):
        return _Deltas(staged=True).in_turns([fp8, bf16])


class _Deltas(scenarios.Deltas):
    def check(self, rig: Rig, step: int, update: Update) -> None:
        """The recording counts changes only in bf16."""
        scenarios.require(update, "delta")


class Fp8Rank(EngineRank):
    """What it is checked against is quantised from whole tensors, in plain torch."""

    def __init__(self, rank: int, rendezvous: Path | None, model: Model, recording: torch.Tensor) -> None:
        super().__init__(rank, rendezvous, model, recording)
        shards = {
            name: part.clone(memory_format=torch.contiguous_format) for name, part in self._expected(State(0))
        }
        self._side = _Fp8Part(model, rank, shards)

    def _parts(self, tensor: Canonical, whole: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        if not tensor.is_linear:
            yield from super()._parts(tensor, whole)
            return
        codes, scales = quantize(whole)
        part = tensor.engine_part(codes, self._side.rank)
        box = zip(tensor.engine_offset(self._side.rank), part.shape, strict=True)
        yield tensor.name, part
        yield tensor.name + _SCALES, scales[tuple(slice(at // BLOCK, _blocks(at + size)) for at, size in box)]


@dataclass(frozen=True)
class _Fp8Part(EnginePart):
    def subscribe(self, **options: Any) -> weightsync.Subscriber:
        return super().subscribe(quantization=CONFIG, **options)

    def _described(self) -> list[weightsync.Shard]:
        return super()._described() + [
            weightsync.Shard(
                tensor.name + _SCALES,
                self.shards[tensor.name + _SCALES],
                [at // BLOCK for at in tensor.engine_offset(self.rank)],
                [_blocks(size) for size in tensor.shape],
            )
            for tensor in self.model.tensors
            if tensor.is_linear
        ]


def _blocks(elements: int) -> int:
    return -(-elements // BLOCK)
