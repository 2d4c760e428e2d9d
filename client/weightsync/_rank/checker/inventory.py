"""Lists what the checker covers: all that is synced, and the non-persistent buffers that are not."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.binding import to_layout
from weightsync._rank.checker.skip_marks import marked_tensors
from weightsync._rank.loader import Loader
from weightsync._rank.sources import checks
from weightsync._rank.sources.describe import describe
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import is_dtensor
from weightsync._rank.sources.overlap import Region, overlaps_itself
from weightsync._rank.sources.parts import dtype_name
from weightsync._rank.views import ShardInfo, Views, memory_key, plain_tensors


def take_inventory(views: Views, loader: Loader, out: pb.Inventory, *, to_save: bool) -> list[torch.Tensor]:
    """Fills `out`, and returns the tensor of each of its shards."""
    buffers = dict(unsynced_buffers(views.found))
    marked = _Spans(filter(_readable, map(_local, marked_tensors([*views.found.tensors, *buffers.values()]))))
    out.layout.MergeFrom(to_layout(views.infos, views.traits))
    for shard, tensor in zip(out.layout.shards, views.tensors, strict=True):
        shard.traits |= pb.Shard.MARKED * marked.contains(tensor)
    out.loaded = len(loader.layout.shards)
    for shard in loader.layout.shards:
        out.layout.shards.append(shard)
        out.layout.shards[-1].view = len(out.layout.shards) - 1

    tensors = [*views.tensors, *loader.tensors()]  # The loader's are not checked, and may be written next.
    synced = _Spans(views.tensors)
    first: dict[object, int] = {}
    for index, tensor in enumerate(views.tensors):
        if views.infos[index].is_own:  # The agent passes over the others, so they can stand for no buffer.
            first.setdefault(_key(tensor), index)
    for name, buffer in buffers.items():
        buffer = _local(buffer)
        if not _readable(buffer):
            out.unreadable.append(name)
            continue
        if to_save:  # An expanded view cannot be written, and the elements that it repeats can.
            buffer = buffer[tuple(slice(None if stride else 1) for stride in buffer.stride())]
        shards = describe(Found(names=[name], tensors=[buffer]), [buffer])
        held, part = shards[0]
        (tensor,) = plain_tensors(shards, [buffer])
        if tensor.numel() == 0:
            continue
        view = first.setdefault(_key(tensor), len(tensors))
        shared = view == len(tensors) and (synced.touches(tensor) or overlaps_itself(_region(tensor)))
        traits = (
            pb.Shard.BUFFER
            + pb.Shard.SCALAR * held.scalar
            + pb.Shard.MARKED * marked.contains(tensor)
            + pb.Shard.READ_ONLY * shared
        )
        dtype = dtype_name(held.dtype)
        info = ShardInfo(name, dtype, held.shape, part.offset, part.extent, view)
        out.layout.MergeFrom(to_layout([info], [traits]))
        tensors.append(tensor)
    return tensors


def unsynced_buffers(found: Found) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in zip(found.prefixes, found.modules, strict=True):
        for key, buffer in module._buffers.items():
            if buffer is not None and key in module._non_persistent_buffers_set:
                yield prefix + key, buffer


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(type(tensor)) else tensor


def _readable(tensor: torch.Tensor) -> bool:
    try:
        checks.check_type("", type(tensor))
        checks.check_memory("", tensor)
    except errors.LayoutError:
        return False
    return tensor.ndim <= checks.MAX_AXES


def _key(tensor: torch.Tensor) -> object:
    return memory_key(tensor, tensor.data_ptr(), tensor.shape, tensor.stride())


def _region(tensor: torch.Tensor) -> Region:
    return Region.of(tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride())


class _Spans:
    """The address ranges that some tensors reach over, gaps included."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._spans: list[tuple[str, int, int]] = []  # sorted and disjoint
        for device, begin, end in sorted(self._span(tensor) for tensor in tensors if tensor.numel() > 0):
            if self._spans and self._spans[-1][0] == device and begin < self._spans[-1][2]:
                _, begin, reached = self._spans.pop()
                end = max(end, reached)
            self._spans.append((device, begin, end))

    def contains(self, tensor: torch.Tensor) -> bool:
        if not self._spans or tensor.numel() == 0:
            return False
        device, begin, end = self._span(tensor)
        return self._reach(device, begin + 1) >= end

    def touches(self, tensor: torch.Tensor) -> bool:
        device, begin, end = self._span(tensor)
        return self._reach(device, end) > begin

    def _reach(self, device: str, address: int) -> int:
        """The end of the last span that begins before `address`."""
        index = bisect.bisect_left(self._spans, (device, address))
        return self._spans[index - 1][2] if index > 0 and self._spans[index - 1][0] == device else 0

    @staticmethod
    def _span(tensor: torch.Tensor) -> tuple[str, int, int]:
        region = _region(tensor)
        return str(tensor.device), region.address, region.end
