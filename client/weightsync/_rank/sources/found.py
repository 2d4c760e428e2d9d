"""The result of scanning a source."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.computed.dequantize import Quantization
from weightsync._rank.computed.formulas import Formula
from weightsync._rank.sources.parts import Ints, Spelling
from weightsync._rank.sources.stage import Stage


class AdaptedLayer(NamedTuple):
    prefix: str
    module: nn.Module
    frozen: range  # the indices of the wrapped layer's tensors


@dataclass
class Found:
    """The source's tensors, as parallel lists. Nothing is checked yet."""

    names: list[str] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    # Each tensor's offset and canonical shape, if the source is a list of shards.
    boxes: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = field(default_factory=list)
    # The indices of PEFT's own tensors, which no model checkpoint has.
    adapters: set[int] = field(default_factory=set)
    # The indices of the copies that PEFT trains in place of whole modules.
    trained_copies: set[int] = field(default_factory=set)
    buffers: set[int] = field(default_factory=set)
    # The indices of what the engine's loader fills, each with whether it only stands for a canonical name.
    loaded: dict[int, bool] = field(default_factory=dict)
    dummies: set[int] = field(default_factory=set)
    optional: set[int] = field(default_factory=set)
    self_kept: set[int] = field(default_factory=set)
    ignored: set[int] = field(default_factory=set)
    spellings: dict[int, Spelling] = field(default_factory=dict)  # of the `Spelt` shards
    formulas: dict[int, Formula] = field(default_factory=dict)  # of the `Computed` shards
    arranged: dict[int, Ints] = field(default_factory=dict)  # the extents of the `Arranged` shards
    sliced: dict[int, tuple[Ints, Stage]] = field(default_factory=dict)  # and of the `Sliced` ones
    reasons: dict[int, str] = field(default_factory=dict)  # for either, or for going to the loader
    # The weights of a trainer with an adapter that lora.mode Merged sends as the floats they stand for.
    quantized: dict[int, Quantization] = field(default_factory=dict)
    # The layers that PEFT has wrapped.
    adapted: list[AdaptedLayer] = field(default_factory=list)
    # The modules that are not wrappers, parents first, and the prefix of each one's names.
    modules: list[nn.Module] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    strategy: str = ""
    # Only for `SourceCache`: FSDP2's modules, and those whose active adapters have decided a name.
    sharded: list[nn.Module] = field(default_factory=list)
    asked_for_adapters: list[nn.Module] = field(default_factory=list)
