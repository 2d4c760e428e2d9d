"""Which of a source's shards are computed, and from what."""

from collections.abc import Sequence
from typing import Any

import torch

from weightsync._rank.computed.computation import Computation, Origin, Stored
from weightsync._rank.computed.dequantize import Dequantized, Memory
from weightsync._rank.sources.flat_slice import FlatSlice, dense_strides
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.parts import Held, Part


class FloatPart(Part):
    """A box of the floats that a quantised leaf stands for. Its start and strides are in no memory."""

    __slots__ = ()


def floats_of(found: Found, leaf: int) -> Any:
    """The leaf's tensor or, if that is quantised, an entry for its floats, which has no memory."""
    if leaf not in found.quantized:
        return found.tensors[leaf]
    form, held, _ = found.quantized[leaf]
    local = torch.empty(len(held), dtype=form.dtype, device="meta")
    shape, strides = torch.Size(form.shape), dense_strides(form.shape)
    return FlatSlice(shape, strides, False, local, held.start, None, local.device)


def computations_of(
    found: Found, shards: Sequence[tuple[Held, Part]], local: Sequence[torch.Tensor]
) -> dict[int, Computation]:
    """By shard number."""
    if not found.quantized and not found.formulas:
        return {}
    memory = {
        part.leaf: Memory(number, part.start, local[part.leaf].numel())
        for number, (_, part) in enumerate(shards)
        if 0 not in part.extent and not isinstance(part, FloatPart)
    }
    computations = {}
    for number, (_, part) in enumerate(shards):
        origin: Origin = Stored(number)
        if 0 in part.extent:
            continue
        if isinstance(part, FloatPart):
            quantization = found.quantized[part.leaf]
            scales = {role: memory[leaf] for role, leaf in quantization.scales.items()}
            origin = Dequantized(quantization, memory[part.leaf], scales, part.start, part.strides)
        elif part.leaf not in found.formulas:
            continue
        computations[number] = Computation(origin, found.formulas.get(part.leaf))
    return computations
