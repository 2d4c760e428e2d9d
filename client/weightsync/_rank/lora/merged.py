"""Prepares, for each shard of an adapted tensor, a function that gives W + sBA for any box of it."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from weightsync._rank.computed.formulas import Formula, Read
from weightsync._rank.lora.active import find_active
from weightsync._rank.lora.factors import find_terms
from weightsync._rank.lora.product import add_product
from weightsync._rank.sources.dtensor import dtensor_parts
from weightsync._rank.sources.parts import Ints, Part, whole
from weightsync._rank.views import Views
from weightsync.errors import LayoutError


@dataclass(frozen=True, eq=False)
class ShardMerge(Formula):
    # For the live tensor's rows and its columns: the shard's part of the factor, and the shard's axis
    # that runs along it, if one does.
    factors: tuple[torch.Tensor, ...]
    axes: tuple[int | None, ...]

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        box = read(offset, extent)
        left, right = (
            factor if axis is None else factor.narrow(0, offset[axis], box.shape[axis])
            for factor, axis in zip(self.factors, self.axes, strict=True)
        )
        rows, columns = self.axes
        if rows is not None and columns is not None and columns < rows:
            left, right = right, left
        return add_product(box.reshape(len(left), len(right)), left, right).view(box.shape)


def prepare(views: Views) -> dict[int, Formula]:
    """By shard number. Every rank calls it at once. The result holds none of the trainer's memory."""
    active = find_active(views.found, "trainer")
    if active is None:
        raise LayoutError(
            "lora.mode is Merged, but the trainer has no PEFT LoRA layers to take the scaling from. Pass "
            "the PEFT model itself, not its state dict, or set lora.mode to None."
        )
    terms = find_terms(views.found, active)
    numbers = defaultdict(list)
    for number, (_, part) in enumerate(views.shards):
        if 0 not in part.extent:
            numbers[part.leaf].append(number)

    merges: dict[int, Formula] = {}
    for term in terms:
        factors = term.gather()
        for number in numbers[term.leaf]:
            part, device = views.shards[number][1], views.tensors[number].device
            corner, axes = _locate(views.found.names[term.leaf], views.found.tensors[term.leaf], part)
            own = tuple(
                factor.narrow(0, at, 1 if axis is None else part.extent[axis]).to(device, copy=True)
                for factor, at, axis in zip(factors, corner, axes, strict=True)
            )
            merges[number] = ShardMerge(own, axes)
    return merges


def _locate(name: str, tensor: torch.Tensor, part: Part) -> tuple[Ints, tuple[int | None, ...]]:
    """Where a shard starts in the live tensor, and which of its axes run along that one's rows and columns.

    A checkpoint may slice or transpose the live tensor, so this goes by where the shard lies in memory.
    """
    local = getattr(tensor, "_local_tensor", tensor)
    steps = {stride: axis for axis, stride in enumerate(local.stride()) if local.shape[axis] > 1}
    if 0 in steps or len(steps) != sum(size > 1 for size in local.shape):
        raise LayoutError(f"{name} overlaps itself in memory, so it cannot be merged. Make it contiguous.")

    def index_of(start: int) -> list[int]:
        index = [0] * local.ndim
        for stride in sorted(steps, reverse=True):
            index[steps[stride]], start = divmod(start, stride)
        return index

    along = {steps[stride]: axis for axis, stride in enumerate(part.strides) if part.extent[axis] > 1}
    first = index_of(part.start)
    for live in whole(part.leaf, tensor) if local is tensor else dtensor_parts(name, part.leaf, tensor):
        inside = [a - b for a, b in zip(first, index_of(live.start), strict=True)]
        if all(0 <= at < size for at, size in zip(inside, live.extent, strict=True)):
            # A bias is a single column.
            return (*live.moved(inside).offset, 0)[:2], (along.get(0), along.get(1))
    raise AssertionError(f"a shard of {name} lies outside it")
