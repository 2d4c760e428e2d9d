"""Maps each tensor that an optimizer steps to the model's memory that it updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer

from weightsync._rank.adamw.memory import Directory, flat, span
from weightsync._rank.adamw.undo import refusal
from weightsync._rank.sources.lineage import lineage
from weightsync.flat_ranges import FlatRange, FlatRanges

Optimizers: TypeAlias = Optimizer | FlatRanges | Sequence[Optimizer | FlatRanges]


@dataclass(eq=False)
class Owned:
    """One parameter, as it lies during one publish."""

    key: int
    """The `id` of the tensor that is stepped. Even a weak reference would make `swap_tensors` raise."""
    values: torch.Tensor
    """The parameter's elements that this rank steps."""
    start: int
    """Where `values` begins in the parameter."""
    rounded: bool
    """Whether `values` are a cast of what is stepped."""
    refusal: str


class Owners:
    """Holds the parameters' memory, so it must not outlive a publish."""

    def __init__(self, given: Optimizers | None) -> None:
        self.optimizers: list[Optimizer] = []
        """The optimizers whose step can be undone."""
        self._unowned = "the optimizer does not own it"
        entries: dict[int, tuple[torch.Tensor, Owned]] = {}
        for optimizer, ranges in self._members(given):
            if not refusal(optimizer, torch.float32) and optimizer not in self.optimizers:
                self.optimizers.append(optimizer)
            for entry in ranges:
                stepped = entry.parameter if entry.master is None else entry.master
                if (whole := flat(entry.parameter)) is None:
                    continue
                reason = "" if entry.master is None else refusal(optimizer, stepped.dtype)
                values = whole[entry.start : entry.stop]
                owned = Owned(id(stepped), values, entry.start, stepped.dtype != whole.dtype, reason)
                if reason or owned.key not in entries:
                    entries[owned.key] = whole, owned
        self._directory = Directory(entries.values())
        for owned in self._directory.overlapping():
            owned.refusal = "two of the optimizer's parameters share its memory"

    def find(self, view: torch.Tensor) -> tuple[Owned, int] | str:
        """The parameter that holds `view` and where in its `values` that starts, or why there is none."""
        if (found := self._directory.find(view)) is None:
            return self._unowned
        owned, start = found[0], found[1] - found[0].start
        if start < 0 or start + span(view.shape, view.stride()) > len(owned.values):
            return "other ranks step some of it, and the source is not FlatRanges.own(...)"
        return owned.refusal or (owned, start)

    def _members(self, given: Any) -> Iterator[tuple[Optimizer, Sequence[FlatRange]]]:
        if isinstance(given, FlatRanges):
            yield given.optimizer, given.ranges
        elif "accelerate.AcceleratedOptimizer" in lineage(given.__class__):
            yield from self._members(given.optimizer)
        elif isinstance(given, Optimizer):
            tensors = [tensor for group in given.param_groups for tensor in group["params"]]
            yield given, [FlatRange(tensor, 0, tensor) for tensor in tensors]
        elif isinstance(given, Sequence) and not isinstance(given, str):
            for member in given:
                yield from self._members(member)
        else:
            self._unowned = f"{type(given).__name__} is neither a torch optimizer nor a FlatRanges"
