"""Reads a few values of each tensor. They show the coordinator what an engine's memory holds."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync._rank.views import Views

_SIDE = 8

Dims = tuple[int, ...]


def take_samples(views: Views, shards: Iterable[int], out: pb.Samples, *, transposed: bool) -> None:
    """Leaves out the shards that hold no point, and the dtypes that weights do not have."""
    groups = defaultdict(list)
    for number in shards:
        tensor, info = views.tensors[number], views.infos[number]
        if tensor.numel() and (tensor.dtype in PLAIN_FLOATS or tensor.itemsize == 1):
            groups[tensor.device, tensor.dtype, info.shape, info.offset, info.extent].append(number)

    for (device, dtype, shape, offset, extent), numbers in groups.items():
        points, places = _held(shape, offset, extent)
        if not places:
            continue
        indices = [[_flat(place, extent) for place in places]]
        if transposed:
            indices.append([_flat(_mirrored(place), _mirrored(extent)) for place in places])
        index = torch.tensor(indices, device=device)
        readable = dtype if dtype in PLAIN_FLOATS else torch.uint8
        taken = [
            views.computed[n].take(views.tensors, extent, index).view(readable)
            if n in views.computed
            else views.tensors[n].view(readable).take(index)
            for n in numbers
        ]
        values = torch.stack(taken, 1).cpu()
        out.shards.extend(numbers)
        out.points.extend([points] * len(numbers))
        for field, read in zip((out.values, out.transposed), values.float(), strict=False):
            field.extend(read.flatten().tolist())


def _held(shape: Dims, offset: Dims, extent: Dims) -> tuple[int, list[Dims]]:
    """A bit for each point that lies in the box, and where in the box those are."""
    bits, places = 0, []
    for number, point in enumerate(_points(shape)):
        place = tuple(at - begin for at, begin in zip(point, offset, strict=True))
        if all(0 <= at < size for at, size in zip(place, extent, strict=True)):
            bits |= 1 << number
            places.append(place)
    return bits, places


@functools.lru_cache(maxsize=256)
def _points(shape: Dims) -> list[Dims]:
    """As pb.Samples describes them."""
    size = math.prod(shape)
    if size <= _SIDE**2:
        return [_unflat(index, shape) for index in range(size)]
    rows, columns = size // shape[-1], shape[-1]
    if min(rows, columns) < _SIDE:
        return [_unflat(index, shape) for index in _spaced(size, _SIDE**2)]
    return [
        _unflat(row * columns + column, shape)
        for row in _spaced(rows, _SIDE)
        for column in _spaced(columns, _SIDE)
    ]


def _spaced(length: int, count: int) -> list[int]:
    """Away from the edges, where special tokens and padding lie."""
    return [n * length // count + length // count * 3 // 7 for n in range(count)]


def _mirrored(dims: Dims) -> Dims:
    return (*dims[:-2], *reversed(dims[-2:]))


def _flat(place: Sequence[int], extent: Sequence[int]) -> int:
    index = 0
    for at, size in zip(place, extent, strict=True):
        index = index * size + at
    return index


def _unflat(index: int, shape: Dims) -> Dims:
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
