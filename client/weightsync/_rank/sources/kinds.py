"""What may be a source or a target, and how each kind is scanned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.sources import fsdp
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.modules import find_in_module
from weightsync._rank.sources.state_dict import canonical_names
from weightsync.errors import LayoutError
from weightsync.shard import Arranged, Computed, Ignored, Loaded, Shard, Sliced, Spelt

Tensors: TypeAlias = nn.Module | Mapping[str, torch.Tensor] | Sequence[Shard]
Source: TypeAlias = Tensors | Callable[[], Tensors]
Given: TypeAlias = nn.Module | dict[Any, Any] | list[Any]


def evaluate(source: Source) -> Given:
    """Calls a callable, and reads any other kind of container into a plain one."""
    given: object = source() if callable(source) and not isinstance(source, nn.Module) else source
    if isinstance(given, nn.Module):
        return given
    if isinstance(given, Mapping):
        return given if type(given) is dict else dict(given.items())
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        return given if type(given) is list else list(given)
    raise LayoutError(
        f"Cannot sync an object of type {type(given).__name__}. Pass an nn.Module, a mapping of names to "
        "tensors, a list of weightsync.Shard, or a callable that returns one of these."
    )


def find(given: Given, *, writable: bool) -> Found:
    if isinstance(given, nn.Module):
        return find_in_module(given, writable=writable)
    if not isinstance(given, dict):
        return _find_in_shards(given, writable=writable)
    found = _find_in_mapping(given)
    if writable:  # The engine would go on computing with a gathered copy.
        found.sharded = fsdp.owners(found.tensors)
        for module in found.sharded:
            fsdp.reshard(module, writable=True)
    return found


def _find_in_mapping(mapping: Mapping[Any, Any]) -> Found:
    for key in mapping:
        if not isinstance(key, str):
            raise LayoutError(f"The name {key!r} is not a string. Key the mapping by canonical names.")
    found = Found()
    for name, (key, tensor) in zip(canonical_names(tuple(mapping)), mapping.items(), strict=True):
        if name is not None:
            if ".modules_to_save." in key:
                found.trained_copies.add(len(found.names))
            found.names.append(name)
            found.tensors.append(tensor)
    return found


def _find_in_shards(shards: Sequence[Any], *, writable: bool) -> Found:
    found = Found()
    for index, shard in enumerate(shards):
        if not isinstance(shard, Shard):
            raise LayoutError(
                f"Item {index} of the list has type {type(shard).__name__}. Wrap it in weightsync.Shard, "
                "or pass a mapping of names to tensors."
            )
        try:
            found.boxes.append((tuple(shard.offset), tuple(shard.shape)))
        except TypeError:
            raise LayoutError(
                f"A shard of {shard.name} has offset {shard.offset!r} and shape {shard.shape!r}. "
                "Give each as a sequence with one integer per axis."
            ) from None
        if isinstance(shard, Loaded):
            found.loaded[index] = shard.wanted
        if isinstance(shard, Arranged | Sliced) and not writable:
            raise LayoutError(
                f"The trainer's {shard.name} is {type(shard).__name__}, as only an engine's may be."
            )
        if isinstance(shard, Arranged):
            found.arranged[index] = tuple(shard.extent)
        if isinstance(shard, Sliced):
            found.loaded[index], found.sliced[index] = True, (tuple(shard.extent), shard.stage)
        if isinstance(shard, Arranged | Sliced | Loaded) and shard.reason:
            found.reasons[index] = shard.reason
        if isinstance(shard, Computed):
            found.formulas[index] = _formula_of(shard, writable=writable)
        if isinstance(shard, Ignored):
            found.ignored.add(index)
        if isinstance(shard, Spelt):
            found.spellings[index] = shard.spelling
        if shard.optional:
            found.optional.add(index)
        if shard.self_kept:
            found.self_kept.add(index)
        if shard.dummy:
            found.dummies.add(index)
        found.names.append(shard.name)
        found.tensors.append(shard.tensor)
    return found


def _formula_of(shard: Computed, *, writable: bool) -> Formula:
    if writable:
        raise LayoutError(
            f"The engine's {shard.name} is a Computed shard, which only a trainer may have: updates are "
            "written as they arrive. Register it as a Shard, or have a loader convert it with load=."
        )
    if not isinstance(shard.formula, Formula):
        raise LayoutError(
            f"A shard of {shard.name} has a formula of type {type(shard.formula).__name__}. Use "
            "weightsync.Offset or weightsync.Permuted, and join several with their then()."
        )
    return shard.formula
