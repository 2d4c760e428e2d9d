"""Finds the scales of bitsandbytes' weights, which are attributes and no parameters or buffers."""

import json
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from weightsync._rank.computed.dequantize import Format, Quantization
from weightsync._rank.sources.flat_slice import dense_strides
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.sharding import local_of, parts_of
from weightsync._rank.sources.watch import AttributeWatch
from weightsync.errors import LayoutError

# By the name that a state dict gives it, after the weight's.
_FOUR_BIT = {"absmax": "absmax", "quant_map": "code"}
_NESTED = {"nested_absmax": "state2.absmax", "nested_quant_map": "state2.code", "nested_offset": "offset"}
_PACKED_SETTINGS = ".quant_state.bitsandbytes__"


class Scale(NamedTuple):
    name: str
    tensor: torch.Tensor
    weight: int  # its index in `Found`


class Quantized:
    def __init__(self, found: Found, *, writable: bool) -> None:
        self.formats: dict[str, str] = {}
        """Of each 4-bit weight, in words."""
        self.copies: dict[str, torch.Tensor] = {}
        """The settings that a state dict packs into a new tensor. A write to one would reach no layer."""
        self.scales: list[Scale] = []
        self.weights: dict[int, Quantization] = {}
        """As `Found.quantized`, where the scales come after all that `found` has."""
        self._mergeable = not writable and _has_adapter(found)
        self._watch, self._writable = AttributeWatch(), writable
        self._places: list[int] = []  # of the scales, among the tensors that the watch has read
        self._reads = 0
        with torch._C.DisableTorchFunctionSubclass():
            if "bitsandbytes" in sys.modules:
                self._find(found)
            if self._mergeable and not found.modules:
                self._find_listed(found)
            self._watch.finish()

    def match(self) -> list[torch.Tensor] | None:
        """If nothing has changed, the scales."""
        captured = self._watch.match()
        return None if captured is None else list(map(captured.__getitem__, self._places))

    def _find(self, found: Found) -> None:
        names = set(found.names)
        for leaf, layer in _weights(found):
            name, weight = found.names[leaf], found.tensors[leaf]
            if _PACKED_SETTINGS in name:
                if leaf not in found.loaded:
                    self.copies[name] = weight
            elif f"{name}.absmax" in names or _row_scales(name) in names:
                continue  # The source lists them itself.
            elif "bitsandbytes.Int8Params" in lineage(type(weight)) or _is(layer, "Linear8bitLt"):
                self._eight_bit(found, leaf, layer)
            else:
                self._four_bit(found, leaf, layer)

    def _find_listed(self, found: Found) -> None:
        """A state dict and a checkpoint list the scales themselves."""
        leaves = {name: leaf for leaf, name in enumerate(found.names)}
        for name, (form, scales) in saved_formats(dict(zip(found.names, found.tensors, strict=True))).items():
            own = {role: leaves[scale] for role, scale in scales.items()}
            if all(_is_whole(found, leaf) for leaf in (leaves[name], *own.values())):
                self._add_weight(found, leaves[name], form, own)

    def _four_bit(self, found: Found, leaf: int, layer: Any) -> None:
        name, weight = found.names[leaf], found.tensors[leaf]
        # FSDP replaces the parameter, and the layer then has the only reference.
        for holder in weight, layer:
            if holder is not None and (kind := self._read(holder, "quant_state.quant_type")):
                break
        else:
            if weight.dtype == torch.uint8 and leaf not in found.loaded:
                raise _without_scales(name, 4)
            return
        _check_whole(found, leaf, 4)
        size = self._read(holder, "quant_state.blocksize")
        self.formats[name] = f"{kind} in blocks of {size}, stored as {weight.dtype}"
        nested = self._read(holder, "quant_state.nested")
        scales = {
            key: self._add(found, f"{name}.{key}", self._read(holder, f"quant_state.{path}"), leaf)
            for key, path in (_FOUR_BIT | _NESTED if nested else _FOUR_BIT).items()
        }
        if self._mergeable:
            shape, dtype, nested_size, for_cpu = (
                self._read(holder, f"quant_state.{path}")
                for path in ("shape", "dtype", "state2.blocksize", "packing_format_for_cpu")
            )
            form = Format(tuple(shape), dtype, 4, size, nested_size if nested else 0, for_cpu=bool(for_cpu))
            self._add_weight(found, leaf, form, scales)

    def _eight_bit(self, found: Found, leaf: int, layer: Any) -> None:
        name, weight = found.names[leaf], found.tensors[leaf]
        state = getattr(layer, "state", None)
        if weight.dtype != torch.int8:
            if self._writable and state is not None:
                # With has_fp16_weights, a layer in eval mode would go on with the copy that it quantised.
                state.reset_grads()
                self._read(layer, "state.CB")
            return
        # The first forward pass moves both from the parameter to the layer.
        values = self._read(weight, "CB")
        if values is None and state is not None:
            values = self._read(layer, "state.CB")
        if self._writable and values is not None and values.data_ptr() != weight.data_ptr():
            raise LayoutError(
                f"bitsandbytes computes with another copy of {name} since its layer was moved. Run a forward "
                "pass first, which makes them one."
            )
        scales = self._read(weight, "SCB")
        if scales is None and state is not None:
            scales = self._read(layer, "state.SCB")
        if scales is not None:
            _check_whole(found, leaf, 8)
            own = {"SCB": self._add(found, _row_scales(name), scales, leaf)}
            if self._mergeable:
                self._add_weight(found, leaf, _eight_bit_format(weight), own)
        elif leaf not in found.loaded:
            raise _without_scales(name, 8)

    def _read(self, root: object, path: str) -> Any:
        value = self._watch.read(root, path)
        self._reads += isinstance(value, torch.Tensor)
        return value

    def _add(self, found: Found, name: str, tensor: torch.Tensor, leaf: int) -> int:
        """Returns the scale's index in `Found`. `tensor` must be the last value that the watch has read."""
        self.scales.append(Scale(name, tensor, leaf))
        self._places.append(self._reads - 1)
        return len(found.names) + len(self.scales) - 1

    def _add_weight(self, found: Found, leaf: int, form: Format, scales: dict[str, int]) -> None:
        """Only if the rank holds one run of the weight's bytes, as it does under any kind of FSDP."""
        weight = found.tensors[leaf]
        parts, local = parts_of(found.names[leaf], leaf, weight), local_of(weight)
        strides = dense_strides(tuple(weight.shape))
        firsts = {sum(map(operator.mul, part.offset, strides)) - part.start for part in parts}
        in_order = all(
            size == 1 or own == dense
            for part in parts
            for size, own, dense in zip(part.extent, part.strides, strides, strict=True)
        )
        if len(firsts) <= 1 and in_order:
            first, each = min(firsts, default=0), 8 * local.itemsize // form.bits
            held = range(math.prod(form.shape))[first * each : (first + local.numel()) * each]
            self.weights[leaf] = Quantization(form, held, scales)


def saved_formats(tensors: Mapping[str, Any]) -> dict[str, tuple[Format, dict[str, str]]]:
    """The quantised weights of a state dict, each with the names of all that only describes it."""
    formats = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            continue
        weight, packed, _ = name.partition(_PACKED_SETTINGS)
        if packed and weight in tensors:
            form = _four_bit_format(name, tensor)
            roles = [*_FOUR_BIT, *(("nested_absmax", "nested_quant_map") if form.nested_block else ())]
            scales = {role: f"{weight}.{role}" for role in roles} | {"settings": name}
        elif tensor.dtype == torch.int8 and tensor.ndim == 2:
            form, scales = _eight_bit_format(tensor), {"SCB": _row_scales(name)}
            if f"{name}_format" in tensors:
                scales["settings"] = f"{name}_format"
        else:
            continue
        if all(scale in tensors for scale in scales.values()):
            formats[weight] = form, scales
    return formats


def _four_bit_format(name: str, settings: torch.Tensor) -> Format:
    try:
        saved = json.loads(bytes(settings.tolist()))
        shape, dtype = tuple(map(int, saved["shape"])), getattr(torch, saved["dtype"])
        nested = int(saved.get("nested_blocksize", 0)), float(saved.get("nested_offset", 0))
        return Format(shape, dtype, 4, int(saved["blocksize"]), *nested)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise LayoutError(f"{name} does not hold bitsandbytes' settings. Save the model again.") from None


def _eight_bit_format(weight: Any) -> Format:
    return Format(tuple(weight.shape), torch.float32, 8, weight.shape[-1])


def _has_adapter(found: Found) -> bool:
    return bool(found.adapted) or (not found.modules and any(".lora_" in f".{name}" for name in found.names))


def _is(layer: object, *classes: str) -> bool:
    return any(f"bitsandbytes.{name}" in lineage(type(layer)) for name in classes)


def _weights(found: Found) -> Iterator[tuple[int, Any]]:
    """The index of each tensor that may be bitsandbytes', and its layer if the source shows that."""
    kinds = {type(module): module for module in found.modules}
    ours = {
        cls for cls, module in kinds.items() if _is(module, "Linear4bit", "Embedding4bit", "Linear8bitLt")
    }
    # By name, as under FSDP1 a layer's own attribute is not the source's entry.
    named = zip(found.prefixes, found.modules, strict=True)
    layers = {prefix + "weight": module for prefix, module in named if type(module) in ours}
    types = {cls for cls in set(map(type, found.tensors)) if cls is not torch.Tensor}
    types = {cls for cls in types if lineage(cls) & {"bitsandbytes.Params4bit", "bitsandbytes.Int8Params"}}
    if found.modules and not layers and not types:
        return
    for leaf, (name, tensor) in enumerate(zip(found.names, found.tensors, strict=True)):
        if type(tensor) in types or (layers and name in layers):
            yield leaf, layers.get(name)
        elif not found.modules and _is_detached(found, leaf):
            yield leaf, None


def _is_detached(found: Found, leaf: int) -> bool:
    """Whether it is what `detach` leaves of a 4-bit weight: one column of bytes, or its packed settings."""
    name, tensor = found.names[leaf], found.tensors[leaf]
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        return False
    if _PACKED_SETTINGS in name:
        return True
    if not name.endswith("weight") or tensor.dtype != torch.uint8 or tensor.is_nested:
        return False
    return (found.boxes[leaf][1] if found.boxes else tuple(tensor.shape))[1:] == (1,)


def _row_scales(name: str) -> str:
    return name.removesuffix("weight") + "SCB"


def _is_whole(found: Found, leaf: int) -> bool:
    return not found.boxes or found.boxes[leaf][1] == tuple(found.tensors[leaf].shape)


def _check_whole(found: Found, leaf: int, bits: int) -> None:
    if not _is_whole(found, leaf):
        raise _without_scales(found.names[leaf], bits)


def _without_scales(name: str, bits: int) -> LayoutError:
    return LayoutError(
        f"{name} is a {bits}-bit weight of bitsandbytes, and does not show which scales are its own. Pass "
        "the module itself."
    )
