"""Shards as plain integers, so that a layout can be kept without keeping any memory alive."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

Ints = tuple[int, ...]
# These are cast to one another.
PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Part(NamedTuple):
    """A box of a tensor, and where it lies in the source's local tensor number `leaf`."""

    leaf: int
    offset: Ints
    extent: Ints
    strides: Ints
    start: int  # in elements, from the local tensor's first

    def moved(self, by: Sequence[int]) -> "Part":
        return self._replace(offset=tuple(a + b for a, b in zip(self.offset, by, strict=True)))


class ArrangedPart(Part):
    """A box that is its whole local tensor, reshaped. Its start and strides mean nothing."""

    __slots__ = ()


class Spelling(NamedTuple):
    """How a tensor figures in its model's other spellings. See pb.Shard."""

    absent: int = 0
    aliases: tuple[tuple[str, int], ...] = ()
    family: int = 0

    @property
    def is_alternate(self) -> bool:
        """It is memory of the rank's own tensors, cut as another spelling has it."""
        return bool(self.absent & 1)


class Held(NamedTuple):
    """What this rank holds of one tensor. It may have no parts."""

    name: str
    dtype: torch.dtype
    shape: Ints
    parts: Sequence[Part]
    leaf: int  # gives the device when there are no parts
    scalar: bool = False  # it has no axes in torch, and one here
    spelling: Spelling = Spelling()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def whole(leaf: int, tensor: torch.Tensor) -> list[Part]:
    """The parts of a tensor that is not sharded."""
    if tensor.numel() == 0:
        return []
    return [Part(leaf, (0,) * tensor.ndim, tuple(tensor.shape), tensor.stride(), 0)]
