"""Where a shard's elements are in the tensor that the model computes with.

A checkpoint may slice, transpose, reshape or interleave that tensor, so this goes by where the shard lies in
memory.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightsync._rank.sources.flat_slice import dense_strides
from weightsync._rank.sources.parts import Ints, Part
from weightsync.errors import LayoutError


class Placement(NamedTuple):
    """A strided view of the live tensor, as if that were whole and contiguous."""

    start: int
    strides: Ints

    @staticmethod
    def of_box(offset: Ints, shape: Ints) -> "Placement":
        strides = dense_strides(shape)
        return Placement(sum(map(operator.mul, offset, strides)), strides)

    def indices(self, offset: Ints, extent: Ints, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows and the columns of a box's elements, with the tensor taken as a matrix of this width.

        Both broadcast to the box. Unless it runs over the end of a row, no axis is in both.
        """
        row, column = divmod(self.start + sum(map(operator.mul, offset, self.strides)), width)
        rows, columns = (torch.full((1,) * len(extent), at, device="cpu") for at in (row, column))
        for axis, (size, stride) in enumerate(zip(extent, self.strides, strict=True)):
            steps = torch.arange(size, device="cpu").view(-1, *(1 for _ in extent[axis + 1 :]))
            if stride % width:
                columns, column = columns + steps * stride, column + (size - 1) * stride
            else:
                rows = rows + steps * (stride // width)
        return (rows, columns) if column < width else (rows + columns // width, columns % width)


class _Axis(NamedTuple):
    stride: int  # in memory
    size: int
    live_stride: int


def locate(name: str, shape: Ints, live: Sequence[Part], shard: Part) -> Placement | None:
    """`live` is what some memory holds of the tensor, which has this shape. `shard` is a view of that memory.

    None if the shard is not an evenly spaced view of one of the parts.
    """
    for part in live:
        whole = Placement.of_box(part.offset, shape)
        axes = _axes(name, part, whole.strides)
        if (corner := _index(shard.start - part.start, axes)) is None:
            continue
        strides, last = [], corner
        for size, stride in zip(shard.extent, shard.strides, strict=True):
            if (step := _index(stride if size > 1 else 0, axes)) is None:
                break
            strides.append(_position(step, axes))
            last = [at + (size - 1) * by for at, by in zip(last, step, strict=True)]
        else:
            if all(at < axis.size for at, axis in zip(last, axes, strict=True)):
                return Placement(whole.start + _position(corner, axes), tuple(strides))
    return None


def _axes(name: str, part: Part, live_strides: Ints) -> list[_Axis]:
    """The outermost in memory first. Two are one where memory and the live tensor both run on."""
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, part.strides, part.extent, live_strides)):
        if axis.size == 1:
            continue
        inner = axes[0] if axes else _Axis(0, 1, 0)
        if axis.stride <= inner.stride * (inner.size - 1):
            raise LayoutError(
                f"{name} overlaps itself in memory, so it cannot be merged. Make it contiguous."
            )
        if (axis.stride, axis.live_stride) == (inner.stride * inner.size, inner.live_stride * inner.size):
            axes[0] = inner._replace(size=inner.size * axis.size)
        else:
            axes.insert(0, axis)
    return axes


def _index(distance: int, axes: Sequence[_Axis]) -> list[int] | None:
    """Of the element that lies so far from the first, if there is one."""
    index = []
    for axis in axes:
        at, distance = divmod(distance, axis.stride)
        if not 0 <= at < axis.size:
            return None
        index.append(at)
    return None if distance else index


def _position(index: Sequence[int], axes: Sequence[_Axis]) -> int:
    return sum(at * axis.live_stride for at, axis in zip(index, axes, strict=True))
