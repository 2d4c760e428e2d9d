"""Finds the memory that lies in a shard's storage and under no shard."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.views import Views

_LONGEST_AXIS = 1 << 30


def add_padding(views: Views, layout: pb.Layout) -> list[torch.Tensor]:
    """Adds that padding to `layout` as shards of bytes, and returns their tensors."""
    if views.found.modules:  # A module's tensors are all that it computes with.
        return []
    by_storage: dict[int, list[int]] = defaultdict(list)
    for index, (info, tensor) in enumerate(zip(views.infos, views.tensors, strict=True)):
        if info.is_own and info.view == index and tensor.numel() > 0:
            by_storage[storage_of(tensor)].append(index)

    padding = []
    for indices in by_storage.values():
        tensors = [views.tensors[index] for index in indices]
        storage = tensors[0].untyped_storage()
        if sum(tensor.nbytes for tensor in tensors) == storage.nbytes():
            continue
        for start, rows, stride, length in _grouped(_gaps(tensors, storage.nbytes())):
            with torch.inference_mode(False):
                gap = torch.empty(0, dtype=torch.uint8, device=storage.device)
                padding.append(gap.set_(storage, start, (rows, length), (stride, 1)))
            layout.shards.add(
                name=f"the padding at byte {start} beside shard {indices[0]}",
                dtype="uint8",
                width=1,
                shape=gap.shape,
                offset=(0, 0),
                extent=gap.shape,
                view=len(layout.shards),
            )
    return padding


def _runs(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Where each contiguous run of a tensor starts in its storage, and their length, in bytes."""
    length, starts = 1, torch.tensor([tensor.storage_offset()], device="cpu")
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == length:
            length *= size
        elif size > 1:
            starts = (torch.arange(size, device="cpu")[:, None] * stride + starts).flatten()
    return starts * tensor.itemsize, length * tensor.itemsize


def _gaps(tensors: Sequence[torch.Tensor], size: int) -> Iterator[tuple[int, int]]:
    """The start and length of each. The tensors are disjoint."""
    runs = [_runs(tensor) for tensor in tensors]
    begins = torch.cat([starts for starts, _ in runs]).sort().values.tolist()
    ends = torch.cat([starts + length for starts, length in runs]).sort().values.tolist()
    for begin, end in zip(itertools.chain([0], ends), itertools.chain(begins, [size]), strict=True):
        for start in range(begin, end, _LONGEST_AXIS):
            yield start, min(end - start, _LONGEST_AXIS)


def _grouped(gaps: Iterator[tuple[int, int]]) -> list[tuple[int, int, int, int]]:
    """Start, rows, stride and length. Evenly spaced gaps, as padded columns leave, become one matrix."""
    groups: list[tuple[int, int, int, int]] = []
    open_group: dict[int, int] = {}  # by length
    for start, length in gaps:
        if (index := open_group.get(length)) is not None:
            first, rows, stride, _ = groups[index]
            if rows == 1 or start == first + rows * stride:
                groups[index] = first, rows + 1, (start - first) // rows, length
                continue
        open_group[length] = len(groups)
        groups.append((start, 1, length, length))
    return groups
