"""The boxes that this rank holds of a DTensor."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from weightsync._rank.sources.parts import Part
from weightsync._rank.sources.subclasses import unwrapped
from weightsync.errors import LayoutError

# The global indices that a rank holds along one axis, in local order.
Runs = list[range]


def dtensor_parts(name: str, leaf: int, tensor: Any) -> list[Part]:
    """One part for each run of consecutive indices on every axis. Needs no collective."""
    mesh, local = tensor.device_mesh, unwrapped(tensor._local_tensor)
    for placement in tensor.placements:
        if placement.is_partial():
            raise LayoutError(
                f"{name} has the placement {placement!r}, so no rank holds its values until they are "
                "reduced. Call redistribute() with Shard or Replicate placements, and pass the result."
            )
        if not placement.is_replicate() and not hasattr(placement, "dim"):
            raise LayoutError(
                f"{name} has the unknown placement {placement!r}. Describe it with weightsync.Shard."
            )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []

    axes = []
    for axis, size in enumerate(tensor.shape):
        splits = [
            (int(getattr(placement, "split_factor", 1)), mesh.size(index), coordinate[index])
            for index, placement in enumerate(tensor.placements)
            if not placement.is_replicate() and placement.dim % tensor.ndim == axis
        ]
        axes.append(_split([range(size)], splits))

    expected = tuple(_length(runs) for runs in axes)
    if 0 in expected and local.numel() == 0:
        return []
    if expected != tuple(local.shape):
        raise LayoutError(
            f"{name} has shape {tuple(tensor.shape)} and placements {tensor.placements}, which give this "
            f"rank {expected}, but its local tensor has shape {tuple(local.shape)}. Pass the whole shape "
            "to DTensor.from_local(), or describe the tensor with weightsync.Shard."
        )

    strides = local.stride()
    placed = [zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in axes]
    return [
        Part(
            leaf,
            offset=tuple(run.start for run, _ in box),
            extent=tuple(len(run) for run, _ in box),
            strides=strides,
            start=sum(at * stride for (_, at), stride in zip(box, strides, strict=True)),
        )
        for box in itertools.product(*placed)
    ]


def _split(runs: Runs, splits: Sequence[tuple[int, int, int]]) -> Runs:
    """Applies one axis's (split factor, ranks, rank) triples, given in mesh order."""
    if not splits:
        return _joined(runs)
    (factor, ranks, rank), later = splits[0], splits[1:]
    if factor > 1 and factor == math.prod(count for _, count, _ in later):
        # This is how FSDP2 says that it shards what tensor parallelism has left on the rank.
        return _joined(_chunk(_split(runs, later), ranks, rank))
    groups = (_chunk(runs, factor, group) for group in range(factor))
    return _split([run for group in groups for run in _chunk(group, ranks, rank)], later)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts: the first chunks are full, and the last may be short or empty."""
    size = -(-_length(runs) // count)
    begin, end = size * index, size * (index + 1)
    chunk = []
    for run in runs:
        chunk.append(run[max(begin, 0) : max(end, 0)])
        begin, end = begin - len(run), end - len(run)
    return chunk


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def _length(runs: Runs) -> int:
    return sum(map(len, runs))
