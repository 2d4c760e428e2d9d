"""Functions from a shard's values to those that are sent in their place."""

import abc
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from weightsync._rank.sources.parts import PLAIN_FLOATS, Ints
from weightsync.errors import LayoutError

# Gives the box with this offset and extent. It may be the trainer's own memory, so it must not be written.
Read = Callable[[Ints, Ints], torch.Tensor]


class Formula(abc.ABC):
    """It never changes, and gives an element the same bits whichever box it is asked for in."""

    @abc.abstractmethod
    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        """One box of the result, in the dtype that `read` gives."""

    def fault(self, dtype: torch.dtype, extent: Ints) -> str:
        """Why it cannot be applied to such a shard, or nothing."""
        return ""

    def then(self, second: "Formula") -> "Formula":
        """The formula that applies `second` to this one's result."""
        return _Chain(self, second)


@dataclass(frozen=True)
class _Chain(Formula):
    first: Formula
    second: Formula

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        return self.second.evaluate(partial(self.first.evaluate, read), offset, extent)

    def fault(self, dtype: torch.dtype, extent: Ints) -> str:
        return self.first.fault(dtype, extent) or self.second.fault(dtype, extent)


@dataclass(frozen=True)
class Offset(Formula):
    """Each value plus `by`, rounded to the shard's dtype."""

    by: float

    def __post_init__(self) -> None:
        if not isinstance(self.by, numbers.Real) or not math.isfinite(self.by):
            raise LayoutError(f"Offset was given {self.by!r}. Give it a finite number.")

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        box = read(offset, extent)
        total = box.to(torch.promote_types(box.dtype, torch.float32)) + float(self.by)
        return rounded(total, box.dtype)

    def fault(self, dtype: torch.dtype, extent: Ints) -> str:
        return "" if dtype in PLAIN_FLOATS else f"Offset needs floats of 16 bits or more, and it is {dtype}"


@dataclass(frozen=True)
class Permuted(Formula):
    """Index `i` along `axis` has the values that the shard's tensor has at `order[i]`."""

    axis: int
    order: Sequence[int]

    def __post_init__(self) -> None:
        try:
            listed = self.order.tolist() if isinstance(self.order, torch.Tensor) else self.order
            axis, order = operator.index(self.axis), tuple(map(operator.index, listed))
        except TypeError:
            raise LayoutError("Permuted needs an integer axis and a sequence of integers.") from None
        if sorted(order) != list(range(len(order))):
            raise LayoutError(f"Permuted needs each of 0 to {len(order) - 1} once in its order.")
        vars(self).update(axis=axis, order=order)

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        axis = self.axis % len(extent)
        wanted = self.order[offset[axis] : offset[axis] + extent[axis]]
        # What is read may be computed too, so no read is larger than the box, however far the order reaches.
        windows, lowest = defaultdict(list), min(wanted)
        for place, index in enumerate(wanted):
            windows[(index - lowest) // len(wanted)].append(place)
        pieces, places = [], []
        for window in windows.values():
            indices = [wanted[place] for place in window]
            first = min(indices)
            box = read(_with(offset, axis, first), _with(extent, axis, max(indices) + 1 - first))
            pieces.append(_select(box, axis, [index - first for index in indices]))
            places += window
        if len(pieces) == 1:
            return pieces[0]
        return _select(torch.cat(pieces, axis), axis, sorted(range(len(places)), key=places.__getitem__))

    def fault(self, dtype: torch.dtype, extent: Ints) -> str:
        if -len(extent) <= self.axis < len(extent) and extent[self.axis] == len(self.order):
            return ""
        return f"Permuted orders {len(self.order)} indices of axis {self.axis}, and its shape is {extent}"


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast of values that are the caller's own, with one kind of NaN.

    Which NaN an operation gives depends on whether a vector or a scalar loop reached it.
    """
    return values.to(dtype).masked_fill_(values.isnan(), math.nan)


def _with(values: Ints, axis: int, value: int) -> Ints:
    return (*values[:axis], value, *values[axis + 1 :])


def _select(box: torch.Tensor, axis: int, indices: list[int]) -> torch.Tensor:
    # As integers, since torch cannot index every dtype that it can hold.
    bits = box.view(getattr(torch, f"int{8 * box.itemsize}"))
    return bits.index_select(axis, torch.tensor(indices, device=box.device)).view(box.dtype)
