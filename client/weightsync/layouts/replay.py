"""Runs an engine's code for finalising some modules again, beside the model's live tensors."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.sources.overlap import storage_of
from weightsync.errors import LayoutError
from weightsync.layouts import results
from weightsync.layouts.attributes import (
    Table,
    entries,
    has_memory,
    put_back,
    same_bits,
    same_view,
    unexpanded,
)
from weightsync.layouts.cuts import plain
from weightsync.layouts.record import Before, Blank, is_layer
from weightsync.layouts.results import Path, Result

Tensors = dict[Blank, torch.Tensor]
Results = dict[Path, Result]


class Finaliser(NamedTuple):
    """`run` is what the engine does to `modules` once they are loaded. No module has two finalisers."""

    modules: Sequence[nn.Module]
    run: Callable[[], object]


class Alias(NamedTuple):
    """A view that some module took of a parameter before that was finalised, and still holds."""

    key: str
    table: Table
    name: Any
    blank: Blank


class Replay:
    """`aliases` has, by storage, those whose parameter has moved on. They count among the results."""

    def __init__(
        self,
        finaliser: Finaliser,
        record: Mapping[nn.Module, list[Before]],
        keys: Mapping[nn.Module, str],
        aliases: Mapping[int, list[Alias]],
    ) -> None:
        self.modules, self.run = finaliser
        self.key = keys[self.modules[0]] or "the model"
        tables = {id(each.table): (keys[module], each) for module in self.modules for each in record[module]}
        self._own = len(tables)  # Of any tables after these, only the aliases are replaced.
        held = [value for _, before in tables.values() for value in before.entries.values()]
        storages = dict.fromkeys(blank.storage for blank in held if isinstance(blank, Blank))
        for key, table, name, blank in (each for storage in storages for each in aliases.get(storage, ())):
            tables.setdefault(id(table), (key, Before(table, {})))[1].entries[name] = blank
        self._prefixes, self._tables = zip(*tables.values(), strict=True)
        self.places: dict[Blank, Path] = {}
        """Where each tensor was. A parameter's place is among the parameters."""
        self.parameters: set[Blank] = set()
        registered = {id(module._parameters) for module in self.modules}
        for number, (table, before) in enumerate(self._tables):
            for name, blank in before.items():
                if isinstance(blank, Blank) and blank not in self.parameters:
                    self.places[blank] = number, name
                    self.parameters.update([blank] if id(table) in registered else [])
        self._kept: list[Any] = []

    def label(self, path: Path) -> str:
        return ".".join(filter(None, [self._prefixes[path[0]], *map(str, path[1:])]))

    def live(self, path: Path) -> Any:
        return results.follow(self._tables[path[0]].table, path[1:])

    def kind(self) -> tuple[object, ...]:
        """Modules of one kind are expected to be finalised alike."""

        def trait(value: Any) -> object:
            if isinstance(value, Blank):
                return value.cls, value.shape, value.strides, value.dtype
            if isinstance(value, torch.Tensor):
                return (value.shape, value.stride(), value.dtype) if has_memory(value) else None
            return value if isinstance(value, bool) else _code_of(value)

        sides = (side for table, before in self._tables for side in (before, entries(table)))
        traits = (frozenset((name, trait(value)) for name, value in side.items()) for side in sides)
        return (_code_of(self.run), *map(type, self.modules), *traits)

    def allocate(self, given: Mapping[Blank, torch.Tensor], device: str | None = None) -> Tensors:
        """New memory for each tensor that is not `given`. On a CPU it takes no pages until written."""
        groups: dict[int, list[Blank]] = defaultdict(list)
        for blank in self.places:
            groups[blank.storage] += [] if blank in given else [blank]
        tensors = {blank: plain(tensor) for blank, tensor in given.items()}
        for group in filter(None, groups.values()):
            begin, on = min(blank.begin for blank in group) // 16 * 16, device or group[0].device
            storage = torch.UntypedStorage(max(blank.end for blank in group) - begin, device=on)
            for blank in group:
                start = (blank.begin - begin) // blank.dtype.itemsize
                tensors[blank] = torch.empty(0, dtype=blank.dtype, device=on).set_(
                    storage, start, blank.shape, blank.strides
                )
        return tensors

    @contextlib.contextmanager
    def installed(self, tensors: Mapping[Blank, torch.Tensor]) -> Iterator[Callable[..., Results]]:
        """Inside it, the modules are as they were loaded. It gives a function that finalises them."""
        live = [entries(table) for table, _ in self._tables]
        given = [
            {name: value for name, value in now.items() if number >= self._own or is_layer(value)}
            | {name: tensors[value] if isinstance(value, Blank) else value for name, value in before.items()}
            for number, ((_, before), now) in enumerate(zip(self._tables, live, strict=True))
        ]

        def finalise(watch: contextlib.AbstractContextManager[object] | None = None) -> Results:
            with watch or contextlib.nullcontext():
                self.run()
            found: Results = {}
            for number, (table, before) in enumerate(self._tables):
                for name, new in entries(table).items() if not isinstance(table, set) else ():
                    if isinstance(before.get(name), Blank) or new is not given[number].get(name):
                        found.update(results.pairs((number, name), new, live[number].get(name)))
            return found

        try:
            for (table, _), before in zip(self._tables, given, strict=True):
                put_back(table, before)
            yield finalise
        finally:
            for (table, _), now in zip(self._tables, live, strict=True):
                put_back(table, now)

    def finalise(self, tensors: Tensors) -> Results:
        with self.installed(dressed(tensors)) as finalise:
            return finalise()

    def can_adopt(self, path: Path, result: Result) -> bool:
        return result.fits if result.is_tensor else results.can_set(self.live(path[:-1]), path[-1])

    def adopt(self, found: Results, dependent: Collection[Path]) -> None:
        """Copies tensors to the model's addresses. Numbers and handles that are `dependent` are replaced."""
        if lost := next(
            (path for path in dependent if path not in found or not self.can_adopt(path, found[path])), None
        ):
            raise LayoutError(
                f"{self.label(lost)} is gone, or has changed its shape or dtype, since its layout was found."
            )
        tensors = [result for result in found.values() if result.is_tensor]
        addresses = {result.new.data_ptr() for result in tensors}
        written = set()
        with torch.inference_mode():
            for new, live in (result for result in tensors if result.fits and not same_view(*result)):
                place = live.data_ptr(), live.shape, live.stride()
                # A table of addresses is right as it is, as the model's tensors do not move.
                if place not in written and not (
                    new.dtype == torch.int64 and new.flatten()[0].item() in addresses
                ):
                    written.add(place)
                    unexpanded(live).copy_(new[tuple(map(slice, unexpanded(live).shape))])
        others = [path for path in dependent if not found[path].is_tensor]
        for path in others:
            results.set_part(self.live(path[:-1]), path[-1], found[path].new)
        # A handle may point into the tensors that it was made with.
        handles = any(not isinstance(found[path].new, float | bool) for path in others)
        self._kept = [result.new for result in tensors] if handles else []

    def without_untouched(self, found: Results, tensors: Tensors, but: Collection[Path] = ()) -> Results:
        """Leaves out what finalising has left as it was, apart from small parameters, which are known."""
        weights = {storage_of(tensors[blank]) for blank in self.parameters if blank.small}
        weights |= {storage_of(found[path].new) for path in but if path in found and found[path].is_tensor}
        idle = set()
        for blank, place in self.places.items():
            before = blank.values if blank.small else self.live(place)
            if (
                storage_of(tensors[blank]) not in weights
                and has_memory(before)
                and same_bits(before, tensors[blank])
            ):
                idle.add(storage_of(tensors[blank]))
        return {
            path: each
            for path, each in found.items()
            if not (each.is_tensor and storage_of(each.new) in idle)
        }


def _code_of(value: Any) -> object:
    if isinstance(value, functools.partial):
        return tuple(map(_code_of, (value.func, *value.args)))
    return value.__code__ if isinstance(value, FunctionType) else type(value)


def dressed(tensors: Tensors) -> Tensors:
    return {blank: blank.around(tensor) for blank, tensor in tensors.items()}


@contextlib.contextmanager
def as_at_start() -> Iterator[None]:
    """An engine loads outside inference mode, where its tensors can be written again."""
    with torch.inference_mode(False), torch.no_grad():
        yield
