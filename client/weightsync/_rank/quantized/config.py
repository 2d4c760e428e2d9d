"""Reads a Hugging Face quantization_config, and refuses by key what a trainer cannot produce."""

import enum
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from weightsync._rank.quantized import patterns
from weightsync._rank.quantized.recipe import Recipe
from weightsync._rank.sources.parts import dtype_name
from weightsync.errors import SpecError

_FLOATS = "bfloat16", "float16", "float32"
_LONGEST_SIDE = 1 << 20
_STALE = "They were calibrated on the old weights and would go stale. Use a checkpoint without them."
_STATIC_ACTIVATIONS = "That needs static activation scales. " + _STALE
_STATIC_CACHE = "That needs static KV-cache scales. " + _STALE
_CLASSES = {"Linear": patterns.LINEAR, "Embedding": (patterns.EMBEDDING,)}
_STORAGE = {
    "fp8": ("float-quantized", "naive-quantized"),
    "mxfp8": ("mxfp8-quantized",),
    "int4": ("pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
}


class Group(NamedTuple):
    """A recipe, and the patterns for the weights that have it."""

    recipe: Recipe
    targets: list[str]
    ignored: list[str]


class _Section:
    """A mapping inside the configuration, which knows its own path."""

    def __init__(self, values: object, path: str) -> None:
        for method in "to_dict", "model_dump":
            if not isinstance(values, Mapping) and callable(convert := getattr(values, method, None)):
                values = convert()
        if not isinstance(values, Mapping):
            raise SpecError(f"{path} is {values!r:.200}. It must be a mapping.")
        self.values, self._path = values, path

    def get(self, key: str) -> Any:
        value = self.values.get(key)
        value = value.value if isinstance(value, enum.Enum) else value
        return str(value).lower().removeprefix("torch.") if isinstance(value, str | torch.dtype) else value

    def inner(self, key: str) -> "_Section":
        return _Section(self.values.get(key), f"{self._path}.{key}")

    def refusal(self, key: str, reason: str) -> SpecError:
        value = self.values.get(key)
        value = value.value if isinstance(value, enum.Enum) else value
        said = "is missing" if value is None else f"is {value!r:.200}"
        return SpecError(f"{self._path}.{key} {said}. {reason}")

    def choice(self, key: str, allowed: Collection[object], reason: str = "") -> Any:
        if (value := self.get(key)) not in list(allowed):
            listed = ", ".join(str(each) for each in allowed if each is not None)
            raise self.refusal(key, reason or f"A trainer produces only: {listed}.")
        return value

    def forbid(self, key: str, reason: str) -> None:
        if self.get(key):
            raise self.refusal(key, reason)

    def size(self, key: str) -> int:
        if not _is_size(value := self.get(key)):
            raise self.refusal(key, f"It must be a whole number from 1 to {_LONGEST_SIDE}.")
        return int(value)

    def block(self, key: str) -> tuple[int, int]:
        value = self.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
            value = [int(side) for side in value.split("x")]
        if not isinstance(value, list | tuple) or len(value) != 2 or not all(map(_is_size, value)):
            raise self.refusal(key, f"It must be two whole numbers from 1 to {_LONGEST_SIDE}.")
        return value[0], value[1]

    def modules(self, *keys: str, classes: bool = False) -> list[str]:
        """Patterns for the modules that these keys list."""
        found: list[str] = []
        for key in keys:
            entries = self.values.get(key) or []
            if not isinstance(entries, list | tuple) or not all(isinstance(each, str) for each in entries):
                raise self.refusal(key, "It must be a list of names of modules.")
            kinds = [each for each in entries if classes and each in _CLASSES]
            found += [pattern for each in kinds for pattern in _CLASSES[each]]
            for pattern in patterns.of_modules(each for each in entries if each not in kinds):
                try:
                    found.append(re.compile(pattern).pattern)
                except re.error as error:
                    raise self.refusal(key, f"One is no regular expression: {error.msg}.") from None
        return list(dict.fromkeys(found))


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value <= _LONGEST_SIDE


def read(config: object, dtype: torch.dtype) -> list[Group]:
    """`config` may also be a model's whole configuration. The first group that fits a weight has it."""
    section = _Section(config, "quantization_config")
    floats = dtype_name(dtype)
    while True:
        if section.get("dtype") is not None:
            floats = section.choice("dtype", _FLOATS)
        nested = [key for key in ("quantization_config", "text_config") if section.get(key)]
        if not nested or section.get("config_groups"):
            break
        section = _Section(section.values[nested[0]], "quantization_config")
    if floats not in _FLOATS:
        raise SpecError(
            f"A quantised checkpoint's dtype cannot be {floats}. Use one of {', '.join(_FLOATS)}."
        )
    readers = {
        "fp8": _fp8,
        "mxfp8": _fp8,
        "fbgemm_fp8": _fbgemm,
        "mxfp4": _gpt_oss,
        "compressed-tensors": _compressed_tensors,
        "modelopt": _modelopt,
    }
    return readers[section.choice("quant_method", readers)](section, floats)


def _linear_layers(recipe: Recipe, section: _Section) -> list[Group]:
    listed = section.modules("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    return [Group(recipe, [*patterns.LINEAR], [*listed, patterns.HEAD, *patterns.SELDOM_QUANTIZED])]


def _fp8(section: _Section, dtype: str) -> list[Group]:
    if section.choice("activation_scheme", (None, "dynamic", "static")) == "static":
        raise section.refusal("activation_scheme", _STATIC_ACTIVATIONS)
    section.forbid("kv_cache_scheme", _STATIC_CACHE)
    section.forbid("kv_cache_quant_algo", _STATIC_CACHE)
    section.forbid("modules_to_convert", "A trainer does not produce FP8 embeddings.")
    section.choice("fmt", (None, "e4m3"))
    section.choice("expert_dtype", (None, "fp8"))
    section.choice("store_dtype", (None, "fp8"))
    power = section.choice("scale_fmt", (None, "float", "ue8m0")) == "ue8m0"
    block = None if section.get("weight_block_size") is None else section.block("weight_block_size")
    if section.get("quant_method") == "mxfp8":  # Engines go by the method, whatever block is named.
        recipe = Recipe("mxfp8", 1, 32, dtype, "transformers", "_scale_inv", "uint8", power_of_two=True)
    elif block is None:
        recipe = Recipe("fp8", 0, 0, dtype, "transformers", "_scale", "float32", "", power, scale_axes=0)
    else:
        recipe = Recipe("fp8", *block, dtype, "transformers", "_scale_inv", "float32", power_of_two=power)
    return _linear_layers(recipe, section)


def _fbgemm(section: _Section, dtype: str) -> list[Group]:
    return _linear_layers(Recipe("fp8", 1, 0, dtype, "transformers", "_scale", "float32"), section)


def _gpt_oss(section: _Section, dtype: str) -> list[Group]:
    recipe = Recipe("mxfp4", 1, 32, dtype, "round_up", "_scales", "uint8", "_blocks", True, transposed=True)
    return [Group(recipe, [patterns.EXPERTS], section.modules("modules_to_not_convert"))]


def _modelopt(section: _Section, dtype: str) -> list[Group]:
    if section.get("quantization"):
        section = section.inner("quantization")
    section.forbid("kv_cache_scheme", _STATIC_CACHE)
    section.forbid("kv_cache_quant_algo", _STATIC_CACHE)
    if section.get("quant_algo") in ("fp8", "nvfp4"):
        raise section.refusal("quant_algo", _STATIC_ACTIVATIONS)
    if section.choice("quant_algo", ("mxfp8", "w4a16_nvfp4")) == "mxfp8":
        recipe = Recipe("mxfp8", 1, 32, dtype, "round_up", "_scale", "uint8", power_of_two=True)
    else:
        section.choice("group_size", (None, 16))
        recipe = Recipe("nvfp4", 1, 16, dtype, "torchao", "_scale", "float8_e4m3fn", global_suffix="_scale_2")
    return _linear_layers(recipe, section)


def _compressed_tensors(section: _Section, dtype: str) -> list[Group]:
    if section.get("kv_cache_scheme") and section.inner("kv_cache_scheme").get("dynamic") is not True:
        raise section.refusal("kv_cache_scheme", _STATIC_CACHE)
    if section.get("sparsity_config"):
        sparsity = section.inner("sparsity_config")
        sparsity.choice("format", (None, "dense"), "A trainer does not produce sparse weights.")
        sparsity.choice("sparsity_structure", (None, "unstructured"), "A trainer does not prune weights.")
    section.forbid("moe_sparsity_config", "A trainer does not produce sparse weights.")
    if section.get("transform_config") and section.inner("transform_config").get("config_groups"):
        raise section.refusal("transform_config", "A trainer does not rotate weights.")
    ignored = section.modules("ignore", classes=True)
    named: list[Group] = []
    by_expression: list[Group] = []
    by_class: list[Group] = []
    for name in (groups := section.inner("config_groups")).values:
        group = groups.inner(name)
        for key in "input_activations", "output_activations":
            if group.get(key):
                group.inner(key).choice("dynamic", (True,), _STATIC_ACTIVATIONS)
        if not group.get("weights"):
            continue
        recipe = _weights(group.inner("weights"), dtype)
        unsaved = section.get("quantization_status") in (None, "initialized")
        free = None, "mixed-precision", *(("dense", "fakequant") if unsaved else ())
        storage = _STORAGE[recipe.kind]
        (group if group.get("format") else section).choice(
            "format", (*free, *storage), f"A trainer produces {recipe.name} only as {storage[0]}."
        )
        if not (targets := group.modules("targets", classes=True)):
            raise group.refusal("targets", "It must list the modules that are quantised.")
        if linear := [each for each in targets if each in patterns.LINEAR]:
            by_class.append(Group(recipe, linear, [*ignored, *patterns.SELDOM_QUANTIZED]))
        others = [each for each in targets if each not in patterns.LINEAR]
        if expressions := [*filter(patterns.is_expression, others)]:
            by_expression.append(Group(recipe, expressions, ignored))
        if names := [each for each in others if each not in expressions]:
            named.append(Group(recipe, names, ignored))
    if not (found := named + by_expression + by_class):
        raise section.refusal("config_groups", "No group quantises weights.")
    return found


def _weights(weights: _Section, dtype: str) -> Recipe:
    weights.choice("symmetric", (None, True), "A trainer does not produce zero points.")
    weights.choice("dynamic", (None, False), "A checkpoint's weights have static scales.")
    # Ordering by weight changes how a checkpoint was calibrated, and nothing in its form.
    weights.choice(
        "actorder",
        (None, False, "weight", "static"),
        "A trainer does not order columns by their activations.",
    )
    integers = weights.choice("type", (None, "int", "float")) != "float"
    bits = weights.choice("num_bits", (4,) if integers else (4, 8))
    size = weights.get("group_size")
    strategy = weights.choice("strategy", (None, "tensor", "channel", "group", "tensor_group", "block"))
    strategy = strategy or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "block":
        rows, columns = weights.block("block_structure")
    elif strategy in ("group", "tensor_group"):
        rows, columns = 1, weights.size("group_size")
    else:
        rows, columns = int(strategy == "channel"), 0
    rule = "compressed-tensors"

    if bits == 4 and not integers:
        weights.choice("strategy", ("tensor_group",) if size == 16 else (None, "group"))
        if weights.choice("group_size", (16, 32)) == 32:
            weights.choice("scale_dtype", (None, "uint8"))
            return Recipe("mxfp4", 1, 32, dtype, rule, "_scale", "uint8", "_packed", power_of_two=True)
        weights.choice("scale_dtype", (None, "float8_e4m3fn"))
        return Recipe(
            "nvfp4", 1, 16, dtype, rule, "_scale", "float8_e4m3fn", "_packed", global_suffix="_global_scale"
        )
    if strategy == "tensor_group" or (integers and strategy not in ("group", "channel")):
        raise weights.refusal("strategy", f"A trainer does not produce that with {bits} bits of this type.")
    if not integers and (rows, columns) == (1, 32) and weights.get("scale_dtype") == "uint8":
        return Recipe("mxfp8", 1, 32, dtype, rule, "_scale", "uint8", power_of_two=True)
    scale_dtype = weights.choice("scale_dtype", (None, *_FLOATS)) or dtype
    if not integers:
        return Recipe("fp8", rows, columns, dtype, rule, "_scale", scale_dtype, scale_axes=2 if rows else 1)
    if columns % 8:
        raise weights.refusal("group_size", "It must be a multiple of 8, as one word holds that many codes.")
    return Recipe("int4", rows, columns, dtype, rule, "_scale", scale_dtype, "_packed")
