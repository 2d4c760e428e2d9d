"""Reads, from each live PEFT layer, what it adds to a tensor of the base."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from weightsync._rank.computed.sources import floats_of
from weightsync._rank.lora.active import Active, Layer
from weightsync._rank.lora.term import Term
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.errors import LayoutError

_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d")
# PEFT's layers for other quantised and parallel bases have the same class names, in other modules.
_LAYERS = {
    "peft.tuners.lora.layer": ("Linear", "Embedding", "ParamWrapper", *_CONVOLUTIONS),
    "peft.tuners.lora.bnb": ("Linear4bit", "Linear8bitLt"),
}
_ELSEWHERE = "Leave it out of the adapter's targets, or use lora.mode Adapter with an engine that runs it."


def find_terms(found: Found, active: Active) -> dict[int, Term]:
    """By leaf. Looks only at what all ranks share, so that they all refuse or all go on to gather."""
    # Where parameters are flattened, a layer's own attributes have neither their shapes nor their values.
    unused = {found.names[leaf]: found.tensors[leaf] for leaf in sorted(found.adapters)}
    terms: dict[int, Term] = {}
    for layer in active.layers:
        for leaf, term in _terms(found, layer, active.name, lambda name: unused.pop(name, None)):
            if terms.setdefault(leaf, term) is not term:
                raise _refusal(found.names[leaf], "is adapted twice", "Target it in only one way.")
    idle = {name for layer in found.adapted for name in vars(layer.module)["scaling"]} | set(active.configs)
    idle.discard(active.name)
    for name in unused:
        if not _belongs_to(name, idle):
            raise _refusal(name, "is a tensor of the adapter that is no part of W + sBA")
    return terms


def _belongs_to(name: str, adapters: set[str]) -> bool:
    return any(
        (holder.startswith("lora_") or holder == "modules_to_save") and adapter in adapters
        for holder, adapter in itertools.pairwise(name.split("."))
    )


def _terms(
    found: Found, layer: Layer, adapter: str, take: Callable[[str], Any]
) -> Iterator[tuple[int, Term]]:
    """`take` gives the adapter's tensor of a name, or None."""
    module, kind = layer.module, _kind(layer)
    leaves = {found.names[leaf]: leaf for leaf in layer.frozen}
    own = f"{layer.name}." if layer.name else ""
    leaf = leaves.get(layer.name if kind == "ParamWrapper" else own + "weight")
    if leaf is None:
        raise _refusal(layer.name, "has no weight of its own, as when that is parametrised or packed")
    weight = floats_of(found, leaf)
    if weight.dtype not in PLAIN_FLOATS or (
        getattr(module, "quantization_backend", None) and leaf not in found.quantized
    ):
        advice = "Load it as floats or with bitsandbytes, or use lora.mode Adapter."
        raise _refusal(layer.name, f"has a quantised base of {weight.dtype}", advice)

    keys = (
        ("lora_embedding_A", "lora_embedding_B")
        if kind == "Embedding"
        else ("lora_A.weight", "lora_B.weight")
    )
    a, b, bias, magnitude = (
        take(layer.holder + key) for key in (*keys, "lora_B.bias", "lora_magnitude_vector")
    )
    if a is None or b is None or (magnitude is None) == bool(module.use_dora.get(adapter)):
        raise _refusal(layer.name, "computes its factors from other tensors")
    scale, shape = float(module.scaling[adapter]), tuple(weight.shape)
    term = Term(shape, scale, b, a, _is_transposed(module, kind, shape), magnitude)
    if not term.fits:
        raise _refusal(
            layer.name, f"has a weight of shape {shape} and factors of {tuple(b.shape)} and {tuple(a.shape)}"
        )
    yield leaf, term
    if bias is not None:
        if own + "bias" not in leaves:
            raise _refusal(layer.name, "has lora_bias and no bias of its own", "Unset lora_bias.")
        yield leaves[own + "bias"], Term(tuple(bias.shape), scale, bias)


def _kind(layer: Layer) -> str:
    """The name of PEFT's class, if the layer's output is that of a merged weight."""
    own = next(cls for cls in type(layer.module).__mro__ if not cls.__module__.startswith("torch."))
    if own.__name__ not in _LAYERS.get(own.__module__, ()):
        raise _refusal(layer.name, f"is a {own.__module__}.{own.__name__}")
    if fault := fault_of(layer.module.get_base_layer()) if own.__name__ != "ParamWrapper" else "":
        raise _refusal(layer.name, fault)
    return own.__name__


def fault_of(wrapped: Any) -> str:
    """Why a layer with an adapter does not compute what it would with a merged weight, or nothing."""
    if isinstance(wrapped, nn.Embedding) and wrapped.max_norm is not None:
        return "has max_norm"
    for cls in (getattr(nn, name) for name in _CONVOLUTIONS):
        if isinstance(wrapped, cls) and wrapped.groups > 1:
            return "is a convolution in groups"
        # PEFT makes both factors of the layer's own class.
        if isinstance(wrapped, cls) and type(wrapped).forward is not cls.forward:
            return "is a convolution with a forward pass of its own"
    return ""


def _is_transposed(module: Any, kind: str, shape: tuple[int, ...]) -> bool:
    """Whether the weight has its inputs before its outputs."""
    if kind == "ParamWrapper":
        return len(shape) == 3 and shape[0] > 1 and not getattr(module, "_did_swap_in_out_features", False)
    if kind != "Linear":
        return kind == "Embedding"
    wrapped = lineage(module.get_base_layer().__class__)
    return "transformers.Conv1D" in wrapped or ("torch.Linear" not in wrapped and module.fan_in_fan_out)


def _refusal(name: str, fault: str, advice: str = _ELSEWHERE) -> LayoutError:
    return LayoutError(f"{name} {fault}, so lora.mode Merged cannot merge it. {advice}")
