"""For optimizers whose ranks each step a flat range of master weights, as Megatron's distributed one does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.adamw.memory import Directory, flat, local, span
from weightsync._rank.sources.pending import before_publish
from weightsync._rank.views import Resolver, Source
from weightsync.errors import LayoutError, SpecError
from weightsync.shard import Computed, Shard


@dataclass(frozen=True, eq=False)
class FlatRange:
    """`master` is what the optimizer steps in place of `parameter.view(-1)[start : start + master.numel()]`.

    It is None if other ranks step all of `parameter`.
    """

    parameter: torch.Tensor
    start: int = 0
    master: torch.Tensor | None = None

    @property
    def stop(self) -> int:
        return self.start + (0 if self.master is None else local(self.master).numel())


class FlatRanges:
    """Pass it as a `Publisher`'s `optimizer`, and `own(source)` as its source.

    `optimizer` is the torch optimizer that steps the masters. `ranges` has one entry for each parameter that
    the data-parallel group trains.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, ranges: Iterable[FlatRange]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise SpecError(
                f"{type(optimizer).__name__} is not a torch optimizer. Pass the one that steps the masters."
            )
        self.optimizer = optimizer
        self.ranges = tuple(ranges)
        stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        seen = set()
        for number, entry in enumerate(self.ranges):
            if not isinstance(entry, FlatRange):
                raise SpecError(f"Range {number} is a {type(entry).__name__}. Pass weightsync.FlatRange.")
            if id(entry.parameter) in seen:
                raise SpecError(f"Range {number} repeats a parameter. Give each parameter one range.")
            seen.add(id(entry.parameter))
            if entry.master is not None and id(entry.master) not in stepped:
                raise SpecError(
                    f"The optimizer does not step the master of range {number}. Pass its own tensor."
                )
            if not 0 <= entry.start <= entry.stop <= (size := local(entry.parameter).numel()):
                raise SpecError(
                    f"Range {number} runs from {entry.start} to {entry.stop} in a parameter of {size} "
                    "elements. Count from the parameter's first element."
                )

    def own(self, source: Source) -> Callable[[], list[Shard]]:
        """`source` without the elements that other ranks step, for which only they have marks.

        A computed shard has no marks, and stays whole.
        """
        resolver = Resolver(source, writable=False, may_be_empty=True)

        def shards() -> list[Shard]:
            views = resolver.resolve()
            for work in views.pending:
                before_publish(work)
            directory = Directory(
                (values, entry) for entry in self.ranges if (values := flat(entry.parameter)) is not None
            )
            if directory.overlapping():
                raise LayoutError("Two ranges' parameters share memory. Give tied weights one range.")
            owned: list[Shard] = []
            for number, (info, view) in enumerate(zip(views.infos, views.tensors, strict=True)):
                if views.traits[number] & pb.Shard.DEQUANTIZED:  # It has no memory.
                    continue
                optional = bool(views.traits[number] & pb.Shard.OPTIONAL)
                if number in views.computed and (formula := views.computed[number].formula):
                    owned.append(
                        Computed(info.name, view, info.offset, info.shape, formula=formula, optional=optional)
                    )
                    continue
                origin = (0,) * view.ndim
                boxes: Iterable[_Box] = [(view, origin)]
                if found := directory.find(view):
                    entry, start = found
                    first = int(view.storage_offset()) - start
                    boxes = _within(view, origin, first + entry.start, first + entry.stop)
                for box, at in boxes:
                    offset = tuple(a + b for a, b in zip(info.offset, at, strict=True))
                    # A plain matrix would be taken for a frozen one.
                    trained = bool(found) and box.is_floating_point()
                    box = box.detach().requires_grad_(trained)
                    owned.append(Shard(info.name, box, offset, info.shape, optional=optional))
            return owned

        return shards


_Box = tuple[torch.Tensor, tuple[int, ...]]


def _within(view: torch.Tensor, offset: tuple[int, ...], begin: int, end: int) -> Iterator[_Box]:
    """The boxes of `view`, each with its offset, whose elements lie from `begin` to `end` in the storage."""
    first, reach = int(view.storage_offset()), span(view.shape, view.stride())
    if max(first, begin) >= min(first + reach, end):
        return
    if begin <= first and first + reach <= end:
        yield view, offset
        return
    axis = max((axis for axis in range(view.ndim) if view.shape[axis] > 1), key=view.stride)
    size, stride = view.shape[axis], view.stride(axis)
    row = reach - (size - 1) * stride

    def rows_before(position: int) -> int:
        return min(size, max(0, -((first - position) // stride)))

    def part(index: int, length: int) -> _Box:
        return view.narrow(axis, index, length), (*offset[:axis], offset[axis] + index, *offset[axis + 1 :])

    touched = range(rows_before(begin - row + 1), rows_before(end))
    whole = range(rows_before(begin), rows_before(end - row + 1))
    if whole:
        yield part(whole.start, len(whole))
    for index in [*range(touched.start, whole.start), *range(whole.stop, touched.stop)] if whole else touched:
        yield from _within(*part(index, 1), begin, end)
