"""Finds the boxes that a part of a tensor becomes when the tensor is reshaped."""

import itertools
import math
from collections.abc import Iterator

from weightsync._rank.sources.flat_slice import flat_boxes
from weightsync._rank.sources.parts import Ints, Part


def reshaped(part: Part, old: Ints, new: Ints) -> Iterator[Part]:
    """The shapes have equally many elements, and at least one."""
    choices = []
    for before, after in _segments(old, new):
        axes = [(part.offset[axis], part.extent[axis], part.strides[axis], old[axis]) for axis in before]
        shape = tuple(new[axis] for axis in after)
        choices.append([box for run in _runs(axes) for box in _split(run, shape)])
    for boxes in itertools.product(*choices):
        yield Part(
            part.leaf,
            offset=tuple(at for box in boxes for at in box.offset),
            extent=tuple(size for box in boxes for size in box.extent),
            strides=tuple(stride for box in boxes for stride in box.strides),
            start=part.start + sum(box.start for box in boxes),
        )


def _segments(old: Ints, new: Ints) -> Iterator[tuple[range, range]]:
    """Ranges of axes of each shape that have equally many elements. The last takes the axes of size 1."""
    i = j = 0
    while math.prod(old[i:]) > 1:
        end, stop = i + 1, j + 1
        while (before := math.prod(old[i:end])) != (after := math.prod(new[j:stop])):
            end, stop = end + (before < after), stop + (after < before)
        yield range(i, end), range(j, stop)
        i, j = end, stop
    yield range(i, len(old)), range(j, len(new))


def _runs(axes: list[tuple[int, int, int, int]]) -> Iterator[Part]:
    """Flattens axes, each an offset, an extent, a stride and a size, into as few runs as memory allows."""
    at, length, step, inner = 0, 1, 1, 1
    while axes and length == inner:
        offset, extent, stride, size = axes[-1]
        if length > 1 and extent > 1 and stride != length * step:
            break
        at, length, step, inner = (
            offset * inner,
            length * extent,
            step if length > 1 else stride,
            inner * size,
        )
        axes = axes[:-1]
    for indices in itertools.product(*(range(extent) for _, extent, _, _ in axes)):
        row = start = 0
        for index, (offset, _, stride, size) in zip(indices, axes, strict=True):
            row, start = row * size + offset + index, start + index * stride
        yield Part(0, (row * inner + at,), (length,), (step,), start)


def _split(run: Part, shape: Ints) -> Iterator[Part]:
    (begin,), (length,), (step,) = run.offset, run.extent, run.strides
    strides = tuple(step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    for offset, extent in flat_boxes(shape, begin, begin + length):
        first = sum(at * stride for at, stride in zip(offset, strides, strict=True))
        yield Part(0, offset, extent, strides, run.start + first - begin * step)
