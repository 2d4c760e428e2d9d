"""A parameter of which a rank holds one run of elements, as under FSDP1 and ZeRO-3."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from weightsync._rank.sources.parts import Ints, Part
from weightsync.errors import LayoutError


@dataclass(eq=False)
class FlatSlice:
    """Stands in `Found.tensors` for the whole parameter."""

    shape: torch.Size
    strides: Ints  # they give the order in which the parameter was flattened
    requires_grad: bool
    local: torch.Tensor  # one axis, and no padding
    first: int  # where `local` begins in the flattened parameter
    group: Any  # the ranks whose slices make up the parameter, each element once; None for the default group
    device: torch.device  # where that group's collectives run
    cannot_gather: str = ""

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def parts(self, leaf: int) -> list[Part]:
        """The end of a row, whole rows and the start of a row, and so on for further axes."""
        order = sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True)
        back = [order.index(axis) for axis in range(self.ndim)]
        parts = []
        for at, size in flat_boxes(
            tuple(self.shape[a] for a in order), self.first, self.first + len(self.local)
        ):
            offset, extent = tuple(at[a] for a in back), tuple(size[a] for a in back)
            start = sum(index * stride for index, stride in zip(offset, self.strides, strict=True))
            parts.append(Part(leaf, offset, extent, self.strides, start - self.first))
        return parts

    def gathered(self) -> torch.Tensor:
        """Every rank of the group calls it. Slices differ in length, so their bytes are summed with zeros."""
        flat = torch.zeros(math.prod(self.shape), dtype=self.dtype, device=self.device)
        flat[self.first : self.first + len(self.local)] = self.local
        self.all_reduce(flat.view(torch.uint8))
        return flat.as_strided(self.shape, self.strides)

    def all_reduce(self, values: torch.Tensor) -> None:
        if self.cannot_gather:
            raise LayoutError(self.cannot_gather)
        dist.all_reduce(values, group=self.group)


def dense_strides(shape: Ints) -> Ints:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_boxes(shape: Ints, begin: int, end: int) -> Iterator[tuple[Ints, Ints]]:
    """The offsets and extents that make up `flatten()[begin:end]`."""
    if begin >= end:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])

    def inside(index: int) -> Iterator[tuple[Ints, Ints]]:
        for offset, extent in flat_boxes(shape[1:], max(begin - index * row, 0), min(end - index * row, row)):
            yield (index, *offset), (1, *extent)

    first, last = -(-begin // row), end // row  # of the whole rows
    if begin % row:
        yield from inside(first - 1)
    if first < last:
        yield (first, *(0 for _ in shape[1:])), (last - first, *shape[1:])
    if end % row and first <= last:
        yield from inside(last)
