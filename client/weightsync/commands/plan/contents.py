"""The tensors that the engines would hold, in their dtype and format."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.quantized.outputs import format_for, outputs_of
from weightsync._rank.quantized.recipe import Recipe
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.commands.checkpoint import Tensors
from weightsync.commands.plan import deltas
from weightsync.commands.plan.formats import read_formats
from weightsync.commands.quantized import Quantized, as_floats, quantized_weights
from weightsync.errors import SpecError

_WEIGHT = re.compile(r"(?:weight|weight_packed|_blocks)$")


class Content(NamedTuple):
    """One of the tensors that stand for `name`, which is what the trainer calls it."""

    name: str
    tensor: torch.Tensor
    encoding: str = deltas.FLOATS
    output: int = 0
    """Its place among them."""
    format: str = ""


def contents_of(
    checkpoint: Path, tensors: Tensors, dtype: torch.dtype | None, quantization: str | None
) -> list[Content]:
    """Without `quantization`, what is quantised stays so. `dtype` is for the other floats."""
    weights = quantized_weights(checkpoint, tensors)
    rest = {
        name: each
        for name, each in as_floats(tensors, weights, torch.bfloat16).items()
        if name not in weights
    }
    foreign = _foreign(rest)
    rest = {name: tensor for name, tensor in rest.items() if name not in foreign}
    if quantization is None:
        others = [Content(name, tensors[name], encoding) for name, encoding in foreign.items()]
        return [*in_dtype(rest, dtype), *_outputs(weights), *others]

    floats = dtype or _usual_float(rest)
    formats = read_formats(quantization, floats)
    for name, encoding in foreign.items():
        if encoding == deltas.UNKNOWN and not tensors[name].is_floating_point():
            raise SpecError(
                f"{name} is quantised to integers, in no format that a trainer produces. Leave "
                "--quantization out, or plan with the checkpoint that it was quantised from."
            )
        if encoding != deltas.SCALES:
            rest[name] = _meta(tensors[name].shape, floats)
    rest |= {name: _meta(weight.shape, floats) for name, weight in weights.items()}
    weights = {
        name: _quantized(name, tuple(tensor.shape), format_)
        for name, tensor in rest.items()
        if tensor.ndim > 1 and tensor.dtype in PLAIN_FLOATS and (format_ := format_for(name, formats))
    }
    if formats and not weights:
        raise SpecError(f"--quantization {quantization} quantises none of the tensors of {checkpoint}.")
    return [*in_dtype({name: rest[name] for name in rest if name not in weights}, dtype), *_outputs(weights)]


def in_dtype(tensors: Tensors, dtype: torch.dtype | None) -> Iterator[Content]:
    for name, tensor in tensors.items():
        yield Content(name, _meta(tensor.shape, dtype) if dtype and tensor.is_floating_point() else tensor)


def _outputs(weights: dict[str, Quantized]) -> Iterator[Content]:
    for name, weight in weights.items():
        kind = Recipe.of(weight.format).kind
        for output, tensor in enumerate(weight.tensors.values()):
            yield Content(name, tensor, deltas.SCALES if output else kind, output, weight.format.name)


def _quantized(name: str, shape: tuple[int, ...], format_: pb.Format) -> Quantized:
    fault = ""
    if len(shape) > 2 and any(output.shape for output in format_.outputs):
        fault = "it holds only matrices"
    elif shape[-2 if format_.transposed else -1] % format_.column_multiple:
        side = "rows" if format_.transposed else "columns"
        fault = f"its {side} must be a multiple of {format_.column_multiple}"
    if fault:
        raise SpecError(
            f"{format_.name} cannot hold {name}, of the shape {list(shape)}: {fault}. Give --quantization a "
            "file that leaves that module unquantised."
        )
    return Quantized(format_, shape, dict(outputs_of(format_, name, shape)))


def _foreign(tensors: Tensors) -> dict[str, str]:
    """The encodings of the codes and scales that config.json does not explain."""
    found = {
        name: "fp8" if tensor.dtype == torch.float8_e4m3fn else deltas.UNKNOWN
        for name, tensor in tensors.items()
        if tensor.ndim > 1
        and not _is_scale(name)
        and (tensor.itemsize == 1 if tensor.is_floating_point() else _WEIGHT.search(name))
    }
    modules = {name.rpartition(".")[0] for name in found}
    return found | {
        name: deltas.SCALES for name in tensors if _is_scale(name) and name.rpartition(".")[0] in modules
    }


def _is_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2]


def _usual_float(tensors: Tensors) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            elements[tensor.dtype] += tensor.numel()
    return max(elements, key=elements.__getitem__, default=torch.bfloat16)


def _meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
