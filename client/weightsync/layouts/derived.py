"""Brings up to date what an engine has copied or computed from its own weights."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from weightsync._rank.loader import Load, Weights
from weightsync.layouts.attributes import (
    Table,
    all_tables,
    held_in,
    keeping_addresses,
    storage_of,
    tables_of,
    tensors_of,
)
from weightsync.layouts.cuts import Cut
from weightsync.layouts.proof import box_of

Step = Callable[[], object]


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
    """Copies of a parameter that its module made at its first forward pass. They are found by value."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found: dict[tuple[int, object], Callable[[], None]] = {}

    def look(self) -> None:
        """Call it while the engine's memory is as the engine left it."""
        saved = (
            tensor
            for module in self._model.modules()
            for name, tensor in (held_in(module._parameters) | held_in(module._buffers)).items()
            if name not in module._non_persistent_buffers_set
        )
        weights = set(map(storage_of, saved))
        for module in self._model.modules():
            sources = held_in(module._parameters)
            for table in tables_of(module) if sources else ():
                for name, copy in held_in(table).items():
                    if storage_of(copy) in weights or (id(table), name) in self._found:
                        continue
                    if key := next((key for key in sources if _is_cast(copy, sources[key])), None):
                        self._found[id(table), name] = _copier(table, name, module, key)

    def refresh(self) -> None:
        with torch.inference_mode():
            for copy in self._found.values():
                copy()


def _is_cast(copy: torch.Tensor, source: torch.Tensor) -> bool:
    if copy.shape != source.shape or not (copy.is_floating_point() and source.is_floating_point()):
        return False
    if min(copy.itemsize, source.itemsize) == 1 or not torch.equal(copy, source.detach().to(copy)):
        return False
    return bool(copy.min() != copy.max())  # Constants are equal by chance.


def _copier(table: Table, name: object, module: nn.Module, key: str) -> Callable[[], None]:
    def copy() -> None:
        held, source = held_in(table).get(name), module.get_parameter(key)
        if held is not None and held.shape == source.shape:
            held.copy_(source)

    return copy
