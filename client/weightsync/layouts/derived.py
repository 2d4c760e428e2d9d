"""Brings up to date what an engine has copied or computed from its own weights."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from weightsync._rank.loader import Load, Weights
from weightsync._rank.sources.overlap import storage_of
from weightsync.layouts.attributes import (
    Table,
    all_tables,
    held_in,
    keeping_addresses,
    tables_of,
    tensors_of,
)
from weightsync.layouts.cuts import Cut
from weightsync.layouts.proof import box_of

Step = Callable[[], object]
Form = Callable[[torch.Tensor], torch.Tensor]

_FORMS: tuple[Form, ...] = torch.detach, lambda weight: (weight.mT if weight.ndim > 1 else weight).detach()


def refresh(model: nn.Module, steps: Sequence[Step]) -> None:
    """Runs the engine's own code again, and keeps its results where they were."""
    if not steps:
        return
    inference = any(each.is_inference() for table in all_tables(model) for each in held_in(table).values())
    with keeping_addresses(model), torch.inference_mode(inference), torch.no_grad():
        for step in steps:
            step()


def load_again(model: nn.Module, cuts: Sequence[Cut], load: Load) -> None:
    """Gives the loader what the engine already holds, for the sake of what it derives on the way."""
    by_name: dict[str, list[Cut]] = {}
    for cut in cuts:
        by_name.setdefault(cut.name, []).append(cut)

    def weights() -> Weights:
        tensors = tensors_of(model)
        for name, own in sorted(by_name.items()):
            # The widest comes last, so that no copy is rounded to a narrower one's values.
            views = sorted(((cut, cut.spot.view(tensors)) for cut in own), key=lambda pair: pair[1].itemsize)
            whole = views[-1][1].new_zeros(own[0].shape)  # The loader takes only this rank's boxes.
            for cut, view in views:
                whole[box_of(cut)] = view
            yield name, whole

    load(weights())


class Casts:
    """Casts and transposes that a module made of its weights at its first forward pass, found by value."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found: dict[tuple[int, object], Callable[[], None]] = {}
        self._early = {(id(table), name) for table in all_tables(model) for name in held_in(table)}

    def look(self) -> None:
        """Call it while the engine's memory is as the engine left it."""
        weights = {storage_of(tensor) for _, _, tensor in _weights(self._model)}
        for module in self._model.modules():
            for table in tables_of(module):
                for name, copy in held_in(table).items():
                    if storage_of(copy) not in weights and (id(table), name) not in self._found:
                        self._match(module, table, name, copy)

    def _match(self, module: nn.Module, table: Table, name: object, copy: torch.Tensor) -> None:
        for (owner, key, weight), form in itertools.product(_weights(module), _FORMS):
            if not _is_cast(copy, form(weight)):
                continue
            # Constants are equal by chance, unless much else speaks for a cast.
            late = owner is module and copy.dtype != weight.dtype and (id(table), name) not in self._early
            if late or copy.min() != copy.max():
                self._found[id(table), name] = functools.partial(_copy, table, name, owner, key, form)
                return

    def refresh(self) -> None:
        with torch.inference_mode():
            for copy in self._found.values():
                copy()


def _weights(root: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Parameters and persistent buffers, with the root's own first."""
    for module in root.modules():
        for key, tensor in (held_in(module._parameters) | held_in(module._buffers)).items():
            if key not in module._non_persistent_buffers_set:
                yield module, key, tensor


def _is_cast(copy: torch.Tensor, source: torch.Tensor) -> bool:
    if copy.shape != source.shape or not (copy.is_floating_point() and source.is_floating_point()):
        return False
    return min(copy.itemsize, source.itemsize) > 1 and torch.equal(copy, source.to(copy))


def _copy(table: Table, name: object, owner: nn.Module, key: str, form: Form) -> None:
    held, source = held_in(table).get(name), form(getattr(owner, key))
    if held is not None and held.shape == source.shape:
        held.copy_(source)
