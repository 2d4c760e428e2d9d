"""A window's memory, and the boxes that go through it."""

import functools
import math
from collections.abc import Sequence

import torch

from weightsync import errors
from weightsync.layouts.parts import PLAIN_FLOATS, Ints

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_BLOCKS = 16384


class Form:
    """How a box lies in a slot. Boxes that lie alike share one."""

    __slots__ = ("dtype", "extent", "strides")

    def __init__(self, extent: Ints, dtype: str) -> None:
        found = getattr(torch, dtype, None)
        if not isinstance(found, torch.dtype):
            raise errors.Unavailable(f"an engine wants {dtype!r}, which this torch does not have.")
        self.dtype = found
        self.extent = extent
        self.strides = tuple(math.prod(extent[axis + 1 :]) for axis in range(len(extent)))


_form = functools.lru_cache(maxsize=4096)(Form)


@functools.lru_cache(maxsize=4096)
def _box(offset: Ints, extent: Ints, dtype: str) -> tuple[Ints, Form]:
    return offset if any(offset) else (), _form(extent, dtype)


def box(offset: Sequence[int], extent: Sequence[int], dtype: str) -> tuple[Ints, Form]:
    """The offset is empty at the origin. An MoE's many shards are cut alike, and get the same few objects."""
    return _box(tuple(offset), tuple(extent), dtype)


class Slots:
    def __init__(self, memory: torch.Tensor, slot_bytes: int) -> None:
        self.memory = memory
        self.slot_bytes = slot_bytes
        self._typed = {dtype: memory.view(dtype) for dtype in (*INTEGERS.values(), *PLAIN_FLOATS)}
        self._blocks: dict[object, torch.Tensor] = {}

    def block(self, dtype: torch.dtype, form: Form, at: int) -> torch.Tensor:
        """Boxes of a few forms go through a few places, again and again."""
        key = dtype, form, at
        if (block := self._blocks.get(key)) is None:
            if len(self._blocks) >= _MOST_BLOCKS:
                self._blocks.clear()
            block = self._typed[dtype].as_strided(form.extent, form.strides, at // dtype.itemsize)
            self._blocks[key] = block
        return block

    def row(self, dtype: torch.dtype, count: int, at: int) -> torch.Tensor:
        return self._typed[dtype].as_strided((count,), (1,), at // dtype.itemsize)
