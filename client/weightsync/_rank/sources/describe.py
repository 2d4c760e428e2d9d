"""Turns what was found in a source into checked boxes of canonical tensors."""

import dataclasses
from collections.abc import Sequence

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.computed.sources import FloatPart, floats_of
from weightsync._rank.names.models import spell
from weightsync._rank.sources import checks
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.parts import ArrangedPart, Held, Ints, Part, Spelling
from weightsync._rank.sources.sharding import local_of, parts_of
from weightsync.errors import LayoutError


def describe(found: Found, local: Sequence[torch.Tensor], *, spelt: bool = False) -> list[tuple[Held, Part]]:
    """One entry per shard, each with at least one axis. `local` has the DTensors' local tensors.

    With `spelt`, a transformers model has its other spellings too, whose alternates follow its own shards.
    A quantised weight is listed twice, as it is stored and then as floats. lora.mode decides which counts.
    """
    shards = _describe(found, local, spelt)
    if found.quantized:
        tensors, boxes = [floats_of(found, leaf) for leaf in range(len(local))], list(found.boxes)
        for leaf in found.quantized if boxes else ():
            boxes[leaf] = (0,) * tensors[leaf].ndim, tuple(tensors[leaf].shape)
        floats = _describe(
            dataclasses.replace(found, tensors=tensors, boxes=boxes), [*map(local_of, tensors)], spelt
        )
        shards += [(held, FloatPart(*part)) for held, part in floats if part.leaf in found.quantized]
    return shards


def _describe(found: Found, local: Sequence[torch.Tensor], spelt: bool) -> list[tuple[Held, Part]]:
    tensors = []
    for leaf, (name, tensor) in enumerate(zip(found.names, found.tensors, strict=True)):
        checks.check_name(name)
        parts = parts_of(name, leaf, tensor)
        shape: Ints = tuple(tensor.shape)
        if leaf in found.sliced:
            checks.checked_box(name, found.sliced[leaf][0], *found.boxes[leaf])
        if (extent := found.arranged.get(leaf)) is not None:
            checks.check_arrangement(name, shape, extent)
            offset, shape = checks.checked_box(name, extent, *found.boxes[leaf])
            parts = [ArrangedPart(leaf, offset, extent, extent, 0)]
        elif found.boxes:
            offset, shape = checks.checked_box(name, shape, *found.boxes[leaf])
            parts = [part.moved(offset) for part in parts]
            if not parts and tensor is local[leaf]:
                parts = [Part(leaf, offset, tuple(tensor.shape), tensor.stride(), 0)]
        if leaf in found.formulas:
            _check_formula(name, found.formulas[leaf], parts, tensor)
        spelling = found.spellings.get(leaf, Spelling())
        tensors.append(Held(name, local[leaf].dtype, shape, parts, leaf, spelling=spelling))
    if not found.boxes:
        checks.check_distinct(found.names)
        tensors, alternates = spell(found, tensors, others=spelt)
        checks.check_distinct(held.name for held in tensors)
        tensors += alternates
    checks.check_canonical(held for held in tensors if not held.spelling.is_alternate)

    shards = []
    for held in tensors:
        if not held.shape:
            parts = [part._replace(offset=(0,), extent=(1,), strides=(1,)) for part in held.parts]
            held = held._replace(shape=(1,), parts=parts, scalar=True)
        zeros = (0,) * len(held.shape)
        shards += [(held, part) for part in held.parts or [Part(held.leaf, zeros, zeros, zeros, 0)]]
    return shards


def _check_formula(name: str, formula: Formula, parts: Sequence[Part], tensor: torch.Tensor) -> None:
    """A formula is applied to each of a rank's parts by itself."""
    for extent in dict.fromkeys(part.extent for part in parts):
        if fault := formula.fault(tensor.dtype, extent):
            raise LayoutError(f"The formula of a shard of {name} does not fit its tensor: {fault}.")
