"""Finds a tensor's boxes from the addresses along one line of it for each axis.

That assumes that the converter arranges each axis by itself, which is checked afterwards.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from weightsync._rank.computed.formulas import Formula, Offset, Permuted
from weightsync.layouts.converter.checkpoints import Catalog
from weightsync.layouts.cuts import Cut, Spot

# More runs than this are replaced by permutations, where those are fewer.
_FEW_RUNS = 16
_MOST_BOXES = 4096

# What was added, the checkpoint tensor's number, and the indices. Along a line, less those of its start.
_Point = tuple[Any, ...]
_INDICES = 2


class Unplaced(Exception):
    """What the converter does to a tensor, which no boxes describe."""


class _Run(NamedTuple):
    """Evenly spaced indices of a model's axis, that hold neighbouring ones of a checkpoint's `axis`."""

    start: int
    step: int
    length: int
    point: _Point
    axis: int
    order: Permuted | None = None


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The first element, and then the line through it along each axis."""
    lines = [
        tensor.as_strided([size], [stride])
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return torch.cat([tensor.as_strided([1], [1]), *lines]).cpu()


class Lines:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[object, list[_Run]] = {}  # Layers and experts mostly repeat one another's lines.

    def cuts(self, key: str, tensor: torch.Tensor, samples: torch.Tensor, *, padded: bool) -> list[Cut]:
        """`samples` has a `sample` from each pass. A `padded` tensor may end in rows that mean nothing."""
        addresses, added = self._catalog.decode(samples)
        spans = list(itertools.pairwise(itertools.accumulate([1, *tensor.shape])))
        if padded:
            rows = self._rows(addresses[:, slice(*spans[0])])
            if not rows:
                return []
            spans[0] = 1, 1 + rows
        if not all(addresses[0, slice(*span)].all() for span in [(0, 1), *spans]):
            written = addresses[0].any() and samples.isnan().any()
            raise Unplaced("leaves part of it unwritten" if written else "does not fill it with copies")
        origin = (added[0].item(), *addresses[:, 0].tolist())
        moved = [added - added[0], *(addresses - addresses[:, :1])]
        runs = []
        for span in spans:
            columns = tuple(tuple(column[slice(*span)].tolist()) for column in moved)
            if columns not in self._known:
                self._known[columns] = list(_runs(list(zip(*columns, strict=True))))
            runs.append(self._known[columns])
        if math.prod(map(len, runs)) > _MOST_BOXES:
            raise Unplaced(f"cuts it into more than {_MOST_BOXES} boxes")
        return [self._cut(key, tensor, origin, each) for each in itertools.product(*runs)]

    def _rows(self, addresses: torch.Tensor) -> int:
        """How many come before the padding, which may also repeat the checkpoint's last row."""
        numbers, rows = addresses[0], addresses[1]
        if not numbers[0]:
            return len(rows)
        if len(rows) > 1 and torch.equal(addresses[:, 0], addresses[:, 1]):
            return 0
        last = self._catalog.shape(self._catalog.names[int(numbers[0])])[0] - 1
        ends = ((numbers == numbers[0]) & (rows == last)).nonzero()
        return int(ends[0]) + 1 if len(ends) else len(rows)

    def _cut(self, key: str, tensor: torch.Tensor, origin: _Point, runs: Sequence[_Run]) -> Cut:
        added, number, *corner = map(sum, zip(origin, *(run.point for run in runs), strict=True))
        mixed = Unplaced("does not arrange each of its axes by itself")
        if not 0 < number < len(self._catalog.names):
            raise mixed
        name = self._catalog.names[number]
        shape = self._catalog.shape(name)
        extent, strides, start = [1] * len(shape), [1] * len(shape), 0
        formula: Formula | None = Offset(-added) if added else None
        for run, stride in zip(runs, tensor.stride(), strict=True):
            start += run.start * stride
            if run.length > 1:
                if run.axis >= len(shape) or extent[run.axis] > 1:
                    raise mixed
                extent[run.axis], strides[run.axis] = run.length, run.step * stride
            if run.order:
                formula = run.order if formula is None else formula.then(run.order)
        offset = tuple(corner[: len(shape)])
        if not all(0 <= at <= size - length for at, length, size in zip(offset, extent, shape, strict=True)):
            raise mixed
        return Cut(Spot(key, tuple(extent), tuple(strides), start), name, offset, shape, formula)


def _runs(points: Sequence[_Point]) -> Iterator[_Run]:
    if len(set(points)) < len(points):
        raise Unplaced("repeats elements in it, and training may move the copies apart")
    by_tensor = defaultdict(list)
    for index, point in enumerate(points):
        by_tensor[point[:_INDICES]].append(index)
    for indices in by_tensor.values():
        variety = [len(set(column)) for column in zip(*(points[i][_INDICES:] for i in indices), strict=True)]
        axis = variety.index(max(variety)) if variety else 0
        at = _INDICES + axis
        indices.sort(key=lambda index: (points[index][:at], points[index][at + 1 :], points[index]))
        stretch = [indices[0]]
        for before, index in itertools.pairwise(indices):
            point = points[before]
            if points[index] != (*point[:at], point[at] + 1, *point[at + 1 :]):
                yield from _cover(stretch, points, axis)
                stretch = []
            stretch.append(index)
        yield from _cover(stretch, points, axis)


def _cover(stretch: Sequence[int], points: Sequence[_Point], axis: int) -> list[_Run]:
    """`stretch` has the model's indices of neighbouring ones of the checkpoint, in the checkpoint's order."""
    runs: list[_Run] = []
    for index in stretch:
        last = runs[-1] if runs else None
        if last and last.length == 1 and index > last.start:
            runs[-1] = last._replace(step=index - last.start, length=2)
        elif last and index == last.start + last.step * last.length:
            runs[-1] = last._replace(length=last.length + 1)
        else:
            runs.append(_Run(index, 1, 1, points[index], axis))
    if len(runs) <= _FEW_RUNS:
        return runs
    # Each gapless block of the model's indices must hold a gapless one of the checkpoint's.
    starts: dict[int, int] = {}
    for index in sorted(stretch):
        starts[index] = starts.get(index - 1, index)
    blocks = [(start, list(block)) for start, block in itertools.groupby(stretch, starts.__getitem__)]
    if len(blocks) > len(set(starts.values())) or len(blocks) >= len(runs):
        return runs
    return [
        _Run(start, 1, len(block), points[block[0]], axis, Permuted(axis, [index - start for index in block]))
        for start, block in blocks
    ]
