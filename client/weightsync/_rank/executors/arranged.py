"""Shards whose axes are each a run of a tensor's axes."""

import torch

from weightsync._rank.sources.parts import Ints

MAX_DIGITS = 24
Digits = list[tuple[int, int]]
"""The extent and stride of each of the tensor's axes that make one of the shard's, outermost first."""


def digits_of(tensor: torch.Tensor, extent: Ints) -> list[Digits]:
    """For each axis of `tensor.reshape(extent)`. Raises `ValueError` if one is no run of the tensor's."""
    left = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    axes = []
    for size in extent:
        digits: Digits = []
        while left and size % left[0][0] == 0:
            size //= left[0][0]
            digits.append(left.pop(0))
        if size == 1:
            axes.append(digits)
    if left or len(axes) != len(extent) or tensor.ndim > MAX_DIGITS:
        raise ValueError(f"the axes of {tuple(tensor.shape)} do not group into {tuple(extent)}.")
    return axes


def locate_box(
    tensor: torch.Tensor, whole: Ints, offset: Ints, extent: Ints
) -> tuple[torch.Tensor, torch.Tensor]:
    """A flat view of the tensor's memory, and where in it each element of a box of the shard is."""
    index = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for digits, first, count in zip(digits_of(tensor, whole), offset, extent, strict=True):
        rest = torch.arange(first, first + count, device=tensor.device)
        places = torch.zeros_like(rest)
        for size, stride in reversed(digits):
            places += rest % size * stride
            rest //= size
        index = index[..., None] + places
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)), index
