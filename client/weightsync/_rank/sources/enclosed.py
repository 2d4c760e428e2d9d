"""Finds the tensors that lie wholly inside another one, as the views that engines keep of a weight do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightsync._rank.names.merging import number_of
from weightsync._rank.sources.found import Found


class Enclosure(NamedTuple):
    shard: int  # one of the outer tensor's
    placement: int  # equal on both sides of a sync if the views lie alike


def find_enclosed(found: Found, local: Sequence[torch.Tensor], leaves: Sequence[int]) -> dict[int, Enclosure]:
    """By leaf, given each shard's. Identical views are ties, and a list of shards says what each one is."""
    if found.boxes:
        return {}
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), -_span(tensor), _doubt(found, leaf), leaf)
        for leaf, tensor in enumerate(local)
        if tensor is found.tensors[leaf] and tensor.numel()
    )
    enclosed, shards = {}, dict(reversed([(leaf, shard) for shard, leaf in enumerate(leaves)]))
    outer, outer_device, outer_end = 0, "", 0
    for device, begin, negated, _, leaf in spans:
        end = begin - negated
        if device == outer_device and end <= outer_end:
            view, around = _form(local[leaf], local[outer]), _form(local[outer], local[outer])
            if view != around:
                name = found.names[outer].split(".")[-2:]
                enclosed[leaf] = Enclosure(shards[outer], number_of(repr((name, around, view))))
        elif local[leaf].is_contiguous() or _is_dense(local[leaf]):
            outer, outer_device, outer_end = leaf, device, end
    return enclosed


def _span(tensor: torch.Tensor) -> int:
    """In bytes."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _doubt(found: Found, leaf: int) -> tuple[bool, bool, bool]:
    """Of tensors that fill the same memory, the one that looks most like a weight counts as the outer one."""
    return (
        leaf in found.buffers,
        not found.tensors[leaf].is_contiguous(),
        not found.names[leaf].endswith("weight"),
    )


def _form(tensor: torch.Tensor, outer: torch.Tensor) -> tuple[object, ...]:
    """It does not depend on the dtype, unless the two differ in that."""
    steps = tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    start = (tensor.data_ptr() - outer.data_ptr()) / outer.itemsize
    return start, tuple(tensor.shape) or (1,), steps, tensor.dtype != outer.dtype and tensor.dtype
