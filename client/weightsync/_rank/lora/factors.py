"""Reads, from each PEFT layer, the two factors whose product it adds to a tensor of the base."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from weightsync._rank.lora.active import Active, Layer
from weightsync._rank.lora.product import on_grid
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import is_dtensor, lineage
from weightsync.errors import LayoutError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Term(NamedTuple):
    """The tensor number `leaf` gains `scale * b @ a`, or its transpose. A bias has no `a`."""

    leaf: int
    scale: float
    b: torch.Tensor
    a: torch.Tensor | None
    transposed: bool = False

    def gather(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A factor for the tensor's rows and one for its columns. For DTensors, this is a collective."""
        b = _whole(self.b).double() * self.scale
        if self.a is None:
            return on_grid(b.unsqueeze(1)), b.new_ones((1, 1), dtype=torch.float32)
        left, right = on_grid(b), on_grid(_whole(self.a).T)
        return (right, left) if self.transposed else (left, right)


def _whole(factor: Any) -> torch.Tensor:
    factor = factor.detach()
    if is_dtensor(factor.__class__):
        # An offloaded shard is on the CPU, where its mesh's collectives may not run.
        factor = factor.to(factor.device_mesh.device_type).full_tensor()
    whole: torch.Tensor = factor
    return whole


def find_terms(found: Found, active: Active) -> list[Term]:
    """Looks only at what all ranks share, so that they all refuse or all go on to gather."""
    terms = [term for layer in active.layers for term in _terms(found, layer, active.name)]
    consumed = {id(factor) for term in terms for factor in (term.a, term.b)}
    idle = {name for layer in found.adapted for name in vars(layer.module)["scaling"]} | set(active.configs)
    idle.discard(active.name)
    for leaf in sorted(found.adapters):
        if id(found.tensors[leaf]) not in consumed and not _belongs_to(found.names[leaf], idle):
            raise _refusal(found.names[leaf], "is a tensor of the adapter that is no part of W + sBA")
    return terms


def _belongs_to(name: str, adapters: set[str]) -> bool:
    return any(
        (holder.startswith("lora_") or holder == "modules_to_save") and adapter in adapters
        for holder, adapter in itertools.pairwise(name.split("."))
    )


def _terms(found: Found, layer: Layer, name: str) -> Iterator[Term]:
    module, wrapped = layer.module, layer.module.get_base_layer()
    kinds = lineage(module.__class__)
    if "peft.ParamWrapper" in kinds:
        raise _refusal(layer.name, "is adapted through target_parameters")
    if module.use_dora.get(name):
        raise _refusal(layer.name, "has use_dora")
    leaves = {found.names[leaf].removeprefix(layer.name).removeprefix("."): leaf for leaf in layer.frozen}
    weight = found.tensors[leaves["weight"]] if "weight" in leaves else None
    if getattr(module, "quantization_backend", None) or (weight is not None and weight.dtype not in _FLOATS):
        raise _refusal(layer.name, "has a quantised base")
    # PEFT's layers for quantised and parallel bases have the same class names, in other modules.
    own = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
    if own.__module__ != "peft.tuners.lora.layer" or own.__name__ not in ("Linear", "Embedding"):
        raise _refusal(layer.name, f"is a {own.__module__}.{own.__name__}")
    if weight is None:
        raise _refusal(layer.name, "computes its weight from other tensors")

    scale, bias = float(module.scaling[name]), None
    if own.__name__ == "Embedding":
        if wrapped.max_norm is not None:
            raise _refusal(layer.name, "has max_norm")
        a, b, transposed = module.lora_embedding_A[name], module.lora_embedding_B[name], True
    else:
        a, b, bias = module.lora_A[name].weight, module.lora_B[name].weight, module.lora_B[name].bias
        transposed = "transformers.Conv1D" in lineage(wrapped.__class__) or (
            "torch.Linear" not in lineage(wrapped.__class__) and module.fan_in_fan_out
        )
    product = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
    if tuple(weight.shape) != product or a.shape[0] != b.shape[1]:
        shapes = f"{tuple(b.shape)} and {tuple(a.shape)}"
        raise _refusal(layer.name, f"has a weight of shape {tuple(weight.shape)} and factors of {shapes}")
    yield Term(leaves["weight"], scale, b, a, transposed)
    if bias is not None:
        if "bias" not in leaves:
            raise _refusal(layer.name, "has lora_bias and no bias of its own")
        yield Term(leaves["bias"], scale, bias, None)


def _refusal(name: str, fault: str) -> LayoutError:
    return LayoutError(f"{name} {fault}, which lora.mode Merged does not implement. Use lora.mode Adapter.")
