"""Reads a few values of each tensor. They show the coordinator what an engine's memory holds."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync._rank.views import Views
from weightsync.shard import Shard

_SIDE = 8
# The answer must fit one message.
_MOST_VALUES, _VALUES_PER_ENTRY = 3 << 20, 3

Dims = tuple[int, ...]


def take_samples(
    views: Views,
    shards: Iterable[int],
    out: pb.Samples,
    *,
    transposed: bool,
    scales: Mapping[int, Shard] = MappingProxyType({}),
) -> None:
    """Leaves out the shards that hold no point, the dtypes that weights do not have, and what does not fit.

    Of the shards that a trainer makes by quantising, only `scales` are sampled.
    """
    groups, tensors = defaultdict(list), {}
    for number in shards:
        if number < len(views.infos):
            tensor, info = views.tensors[number], views.infos[number]
            box = info.shape, info.offset, info.extent
        elif made := scales.get(number):
            tensor, box = made.tensor, (tuple(made.shape), tuple(made.offset), tuple(made.tensor.shape))
        else:
            continue
        if tensor.numel() and (tensor.dtype in PLAIN_FLOATS or tensor.itemsize == 1):
            groups[tensor.device, tensor.dtype, box].append(number)
            tensors[number] = tensor

    room = _MOST_VALUES
    # The rarer kinds of shard come first, so only the most numerous, such as experts, can be cut short.
    for (device, dtype, (shape, offset, extent)), numbers in sorted(groups.items(), key=lambda g: len(g[1])):
        points, places = _held(shape, offset, extent)
        each = len(places) * (1 + transposed) + _VALUES_PER_ENTRY
        del numbers[room // each :]
        if not places or not numbers:
            continue
        room -= each * len(numbers)
        indices = [[_flat(place, extent) for place in places]]
        if transposed:
            indices.append([_flat(_mirrored(place), _mirrored(extent)) for place in places])
        index = torch.tensor(indices, device=device)
        readable = dtype if dtype in PLAIN_FLOATS else torch.uint8
        taken = [
            views.computed[n].take(views.tensors, extent, index).view(readable)
            if n in views.computed
            else tensors[n].view(readable).take(index)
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
