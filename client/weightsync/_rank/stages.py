"""Gives an engine's `Sliced` shards their memory, a batch of stages at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.sources import checks
from weightsync._rank.sources.parts import dtype_name
from weightsync._rank.sources.stage import Stage


class OpenStages:
    def __init__(self) -> None:
        self._stages: Mapping[int, Stage] = {}
        self._shards: dict[Stage, list[int]] = {}
        self._open: list[Stage] = []

    def begin(self, stages: Mapping[int, Stage]) -> None:
        """Takes the stage of each of the rank's sliced shards, by number."""
        self._stages, self._shards = stages, defaultdict(list)
        for number, stage in stages.items():
            self._shards[stage].append(number)

    def open(self, batch: Mapping[int, pb.Shard]) -> dict[int, torch.Tensor]:
        """Returns a view for each of the batch's slices, under the same numbers."""
        self.close()
        views: dict[int, torch.Tensor] = {}
        for stage in dict.fromkeys(self._stages[shard.slice.shard] for shard in batch.values()):
            self._open.append(stage)
            numbers, tensors = self._shards[stage], stage.open()
            if len(tensors) != len(numbers):
                raise errors.LayoutError(
                    f"A stage has {len(numbers)} Sliced shards, and opened {len(tensors)} tensors."
                )
            views.update(zip(numbers, tensors, strict=True))
        return {number: _checked(views[shard.slice.shard], shard) for number, shard in batch.items()}

    def finalise(self) -> None:
        try:
            for stage in self._open:
                stage.finalise()
        finally:
            self.close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._open:
                stack.callback(self._open.pop().close)


def _checked(view: torch.Tensor, shard: pb.Shard) -> torch.Tensor:
    checks.check_memory(shard.name, view)
    form = dtype_name(view.dtype), tuple(view.shape) or (1,)
    if form != (listed := (shard.dtype, tuple(shard.extent))):
        raise errors.LayoutError(f"A stage opened {form} for {shard.name}, which is listed as {listed}.")
    with torch.inference_mode(False):
        plain = torch.empty(0, dtype=view.dtype, device=view.device)
        return plain.set_(view.untyped_storage(), view.storage_offset(), form[1], view.stride() or (1,))
