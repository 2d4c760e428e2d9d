"""Hands an adapter to an engine's own loader, whole."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb

Load = Callable[[Iterator[tuple[str, torch.Tensor]]], Any]


class Loader:
    """Keeps one host copy of the adapter, which the agent patches and verifies like any engine memory."""

    def __init__(self, load: Load | None) -> None:
        self._load = load
        self.layout = pb.Layout()
        self._tensors: list[torch.Tensor] = []

    def allocate(self, layout: pb.Layout) -> list[torch.Tensor]:
        if layout != self.layout:
            with torch.inference_mode(False):
                self._tensors = [
                    torch.zeros(*shard.shape, dtype=getattr(torch, shard.dtype), device="cpu")
                    for shard in layout.shards
                ]
            self.layout.CopyFrom(layout)
        return self._tensors

    def load(self) -> None:
        if self._load is None or not self._tensors:
            return
        weights = self._copies()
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
                "the engine's loader took none of the adapter's tensors, such as "
                f"{self.layout.shards[0].name}. Map them to its names."
            )

    def _copies(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Loaders keep what they are given, and some scale it in place."""
        for shard, tensor in zip(self.layout.shards, self._tensors, strict=True):
            yield shard.name, (tensor.view(()) if shard.traits & pb.Shard.SCALAR else tensor).clone()
