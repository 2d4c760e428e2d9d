"""Gives the tensors of a source's transformers models their canonical names, and their other spellings."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from weightsync._rank.names.conversions import is_model
from weightsync._rank.names.merging import merge
from weightsync._rank.names.spellings import Speller
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.parts import Held

DRAFT = "draft."
"""What the names of a draft with a checkpoint of its own begin with. They could be the target's otherwise."""


def spell(found: Found, live: list[Held], *, others: bool = True) -> tuple[list[Held], list[Held]]:
    """The canonical tensors, in the order of `live`, and the alternates. Other tensors pass through."""
    tensors, alternates = live, []
    for prefix, modules in _outermost_models(found):
        inside = [held._replace(name=held.name[len(prefix) :]) for held in live if _is_in(prefix, held.name)]
        own = {held.name: held for held in inside if held.leaf not in found.adapters}
        adapters = [held for held in inside if held.leaf in found.adapters]
        ties = {name: id(found.tensors[held.leaf]) for name, held in own.items()}
        speller = Speller(_unwrapped(modules, own), own, adapters, ties)
        canonical, more = merge(speller.own(), speller.others() if others else (), prefix)
        leaves = {held.leaf for held in inside}
        tensors = [held for held in tensors if held.leaf not in leaves] + canonical
        alternates += more
    return sorted(tensors, key=lambda held: held.leaf), alternates


def _outermost_models(found: Found) -> Iterator[tuple[str, dict[str, nn.Module]]]:
    """Each model's prefix, and its modules by path, starting with itself."""
    named = list(zip(found.prefixes, found.modules, strict=True))
    outer: list[str] = []
    for prefix, module in named:
        if is_model(module) and not any(_is_in(each, prefix) for each in outer):
            outer.append(prefix)
            yield prefix, {path[len(prefix) : -1]: inner for path, inner in named if _is_in(prefix, path)}


def _is_in(model: str, name: str) -> bool:
    """A model's conversions do not apply to the draft that hangs on it."""
    return name.startswith(model) and not name.startswith(model + DRAFT)


def _unwrapped(modules: dict[str, nn.Module], tensors: Mapping[str, Held]) -> Any:
    """The model as it would look with no wrappers.

    transformers finds conversions by class name and module path. FSDP2 changes the first, and other
    wrappers the second.
    """

    def twin(module: nn.Module) -> nn.Module:
        cls = next(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
        bare: nn.Module = object.__new__(cls)
        vars(bare).update(vars(module))
        return bare

    def get_parameter(name: str) -> torch.Tensor:
        return torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta")

    named = [(path, twin(module) if is_model(module) else module) for path, module in modules.items()]
    model = twin(modules[""])
    vars(model).update(named_modules=lambda *_, **__: iter(named), get_parameter=get_parameter)
    return model
