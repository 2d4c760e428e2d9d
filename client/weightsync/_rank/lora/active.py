"""Finds the one adapter that a PEFT model computes with, and refuses what neither mode implements."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple, cast

from weightsync._rank.lora.layers import layer_name
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import lineage
from weightsync.errors import LayoutError

# Every other option is refused when it is set, so one that a later PEFT adds cannot pass unnoticed.
KNOWN_OPTIONS = frozenset(
    {
        # What is computed.
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
        *("bias", "lora_bias", "modules_to_save", "ensure_weight_tying"),
        # Where, which the wrapped layers show.
        *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
        # How it starts and is trained.
        *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config"),
        *("lora_ga_config", "lora_dropout", "inference_mode", "runtime_config"),
        # Labels, and settings of options that are refused.
        *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
        *("megatron_core", "qalora_group_size"),
    }
)


class Layer(NamedTuple):
    name: str
    module: Any
    frozen: range  # the indices of the wrapped layer's tensors
    holder: str  # the prefix of its adapter's tensors


class Active(NamedTuple):
    name: str
    layers: list[Layer]  # those that have this adapter
    configs: dict[str, Any]  # the model's own, by adapter; empty if the source is only a part of the model
    root: str  # the prefix of the model that the configuration's names start from

    @property
    def config(self) -> Any:
        return self.configs.get(self.name)


def find_active(found: Found, side: str) -> Active | None:
    """None if there are no PEFT layers. `side` is "trainer" or "engine"."""
    if not found.adapted:
        return None
    names = {name for layer in found.adapted for name in cast(Any, layer.module).active_adapters}
    if len(names) != 1:
        raise LayoutError(
            f"the {side}'s active adapters are {sorted(names)}, and exactly one can be synced. Choose it "
            "with set_adapter()."
        )
    (name,) = names
    root, configs = configs_of(found, name)
    if name in configs:
        _check_options(configs[name], side)
    layers, around = [], Counter(adapted.prefix for adapted in found.adapted)
    for adapted in found.adapted:  # Of layers that wrap one another, the innermost comes first.
        around[adapted.prefix] -= 1
        holder = adapted.prefix + "base_layer." * around[adapted.prefix]
        layer = Layer(layer_name(adapted), adapted.module, adapted.frozen, holder)
        _check_layer(layer, name, side)
        if name in layer.module.scaling:
            layers.append(layer)
    if not layers:
        raise LayoutError(
            f"no layer of the {side} has its active adapter {name!r}. Choose another with set_adapter()."
        )
    return Active(name, layers, configs, root)


def configs_of(found: Found, name: str) -> tuple[str, dict[str, Any]]:
    """The prefix of the model that has the adapter `name`, and its configurations by adapter."""
    for prefix, module in zip(found.prefixes, found.modules, strict=True):
        if name in (configs := vars(module).get("peft_config", {})):
            return prefix, configs
    return "", {}


def _check_options(config: Any, side: str) -> None:
    kind = getattr(config.peft_type, "value", config.peft_type)
    if kind != "LORA":
        raise LayoutError(
            f"the {side}'s adapter is of type {kind}, and lora.mode implements only LORA. Set lora.mode to "
            "None, and give both sides the same PEFT model."
        )
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in KNOWN_OPTIONS and value and value != field.default:
            raise LayoutError(
                f"the {side}'s adapter sets {field.name}, which lora.mode does not implement. Unset it, or "
                "set lora.mode to None and give both sides the same PEFT model."
            )


def _check_layer(layer: Layer, name: str, side: str) -> None:
    module = layer.module
    if "peft.LoraLayer" not in lineage(module.__class__):
        raise LayoutError(
            f"the {side}'s {layer.name} is a {type(module).__name__}, which is not a LoRA layer. Set "
            "lora.mode to None, and give both sides the same PEFT model."
        )
    if module.merged_adapters:
        raise LayoutError(
            f"the {side}'s adapter is merged into the base of {layer.name}. Call unmerge_adapter() first."
        )
    if module.disable_adapters:
        raise LayoutError(
            f"the {side}'s adapter is disabled in {layer.name}. Sync outside disable_adapter(), or call "
            "enable_adapter_layers()."
        )
    variant = getattr(module, "lora_variant", {}).get(name)
    if variant is not None and not type(variant).__name__.startswith("Dora"):
        raise LayoutError(
            f"the {side}'s {layer.name} uses {type(variant).__name__}, which lora.mode does not implement. "
            "Use plain LoRA, or set lora.mode to None and give both sides the same PEFT model."
        )
