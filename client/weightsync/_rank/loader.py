"""Hands whole tensors to an engine's own loader."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.stages import OpenStages

Weights = Iterator[tuple[str, torch.Tensor]]
Load = Callable[[Weights], Any]


class Loader:
    """Owns the loader's input: host tensors that the agent writes and verifies before the loader runs.

    An adapter, or a few small tensors, stay resident and are patched. A model comes in batches. Those of
    slices come first, and go to their stages.
    """

    def __init__(self, load: Load | None) -> None:
        self._load = load
        self.layout = pb.Layout()
        self.stages = OpenStages()
        self._resident: list[torch.Tensor] = []
        self._batch: dict[int, torch.Tensor] = {}

    def allocate(self, layout: pb.Layout, *, in_batches: bool) -> list[torch.Tensor]:
        """Takes the layout of the loader's input, and returns the resident tensors."""
        if in_batches or layout != self.layout:
            self._resident = []
        self.layout.CopyFrom(layout)
        if not in_batches and not self._resident:
            self._resident = [_allocate(shard).zero_() for shard in layout.shards]
        return self._resident

    @property
    def is_resident(self) -> bool:
        return bool(self._resident)

    def tensors(self) -> list[torch.Tensor]:
        """One for each shard of the layout. Those that come in batches are empty."""
        return self._resident or [torch.empty(0, device="cpu")] * len(self.layout.shards)

    def load_resident(self) -> None:
        # Loaders keep what they are given, and some scale it in place.
        self._run(self._named(number, tensor.clone()) for number, tensor in enumerate(self._resident))

    def allocate_batch(self, numbers: Iterable[int]) -> dict[int, torch.Tensor]:
        """Returns new memory for these tensors of the layout."""
        self._batch = {}
        shards = {number: self.layout.shards[number] for number in numbers}
        if any(shard.HasField("slice") for shard in shards.values()):
            return self.stages.open(shards)
        self._batch = {number: _allocate(shard) for number, shard in shards.items()}
        return self._batch

    def load_batches(self, batches: Iterator[None]) -> None:
        """Each step of `batches` fills the next batch."""
        try:
            for _ in batches:
                self.stages.finalise()
                if self._batch:
                    rest = itertools.chain([None], batches)
                    return self._run(self._named(n, self._batch.pop(n)) for _ in rest for n in [*self._batch])
        finally:
            self._batch = {}

    def _named(self, number: int, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        shard = self.layout.shards[number]
        return shard.name, tensor.view(()) if shard.traits & pb.Shard.SCALAR else tensor

    def _run(self, weights: Weights) -> None:
        assert self._load is not None
        result = self._load(weights)
        if inspect.iscoroutine(result):
            result.close()
            raise errors.SpecError("load returned a coroutine, which update cannot await.")
        if left := next(weights, None):
            raise errors.LayoutError(
                f"load returned before it had taken {left[0]}. It must take every tensor."
            )
        # Loaders pass over names that they do not know. These two kinds say so in their result.
        if unknown := getattr(result, "unexpected_keys", None):
            raise errors.LayoutError(
                f"the engine's loader has no place for {unknown[0]}. Map it to its name."
            )
        if isinstance(result, set) and not result:
            raise errors.LayoutError(
                f"the engine's loader took none of the tensors, such as {self.layout.shards[-1].name}. "
                "Map them to its names."
            )


def _allocate(shard: pb.Shard) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(*shard.shape, dtype=getattr(torch, shard.dtype), device="cpu")
