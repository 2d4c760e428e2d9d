"""The quantised weights among a checkpoint's tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.quantized.declaration import formats_of
from weightsync._rank.quantized.outputs import outputs_of
from weightsync._rank.quantized.recipe import SCALES
from weightsync._rank.sources.parts import dtype_name
from weightsync.commands.checkpoint import Tensors, read_config
from weightsync.errors import SpecError


class Quantized(NamedTuple):
    format: pb.Format
    shape: tuple[int, ...]
    """Of its floats."""
    tensors: Tensors
    """Those that stand for it, with its codes first."""


def quantized_weights(checkpoint: Path, tensors: Tensors) -> dict[str, Quantized]:
    """By the weight's name. It finds none unless config.json names a format that a trainer produces."""
    config = read_config(checkpoint).get("quantization_config")
    try:
        formats = formats_of(config, torch.bfloat16) if config else []
    except SpecError:
        return {}
    return dict(found for name in tensors if (found := _weight_of(name, tensors, formats)))


def as_floats(tensors: Tensors, weights: dict[str, Quantized], dtype: torch.dtype) -> Tensors:
    """With a tensor on the meta device in the place of each of these weights' codes and scales."""
    replaced = {name for weight in weights.values() for name in weight.tensors}
    kept = {name: tensor for name, tensor in tensors.items() if name not in replaced}
    return kept | {
        name: torch.empty(each.shape, dtype=dtype, device="meta") for name, each in weights.items()
    }


def _weight_of(name: str, tensors: Tensors, formats: Sequence[pb.Format]) -> tuple[str, Quantized] | None:
    for format_ in formats:
        codes = format_.outputs[0]
        cells = tensors[name].shape[: -1 if codes.tail else None]
        if (
            not name.endswith(codes.suffix)
            or dtype_name(tensors[name].dtype) != codes.dtype
            or len(cells) < 2
        ):
            continue
        weight, sides = name.removesuffix(codes.suffix), (cells[-2], cells[-1] * codes.columns)
        shape = (*cells[:-2], *(reversed(sides) if format_.transposed else sides))
        outputs = outputs_of(format_, weight, shape)
        scales, form = outputs[SCALES]
        if scales in tensors and tensors[scales].numel() == form.numel():
            return weight, Quantized(
                format_, shape, {key: tensors[key] for key, _ in outputs if key in tensors}
            )
    return None
