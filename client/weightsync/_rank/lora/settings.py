"""Where no LoRA mode describes the adapter: carries the scaling of PEFT's layers, and compares the rest."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from weightsync._rank.lora import renaming, scales
from weightsync._rank.lora.active import KNOWN_OPTIONS, configs_of
from weightsync._rank.lora.config import plain
from weightsync._rank.lora.layers import SCALING, adapted_layers, forget_dora, layer_name
from weightsync._rank.sources.found import AdaptedLayer
from weightsync._rank.views import Views
from weightsync.errors import LayoutError

# Tensors' names leave out the name of the only active adapter, so the two sides may call it differently.
_THE_ACTIVE = ""
_SWITCHES = {
    "active": "set_adapter()",
    "merged": "merge_adapter() or unmerge_adapter()",
    "disabled": "enable_adapter_layers(), or leave disable_adapter(),",
}


class Settings(NamedTuple):
    layers: dict[str, str]  # a table of JSON, as `scales` makes it
    blocks: list[str]
    options: dict[str, dict[str, Any]]  # by active adapter
    starts: renaming.Starts


def describe(views: Views) -> Settings | None:
    if not (layers := adapted_layers(views)):
        return None
    by_layer = {layer_name(layer): json.dumps(_of_layer(layer.module), sort_keys=True) for layer in layers}
    table, configs = scales.tabulate(by_layer), _active_configs(views, layers)
    options = {name: _options(config) for name, config in configs.items()}
    return Settings(table, scales.blocks_of(by_layer), options, renaming.starts_of(views))


def apply(ranks: list[Settings], views: Views, changing: Callable[[], None]) -> None:
    if not (layers := adapted_layers(views)):
        return
    for adapter, config in _active_configs(views, layers).items():
        theirs = ranks[0].options.get(adapter, {})
        for key, own in _options(config).items():
            if theirs.get(key, own) != own:
                raise LayoutError(
                    f"the engine's adapter has {key}={own}, and the trainer's has {theirs[key]}. Build both "
                    "from the same configuration."
                )
    adopted, tables = [], [(rank.layers, set(rank.blocks)) for rank in ranks]
    names = list(map(layer_name, layers))
    blocks = {block for rank in ranks for block in rank.blocks}
    spelt = renaming.trainers_names(names, views, (rank.starts for rank in ranks), blocks)
    for layer, name, key in zip(layers, names, spelt, strict=True):
        if (text := scales.look_up_among(tables, key)) is None:
            continue  # Its tensors are excluded, or the agent would have refused.
        theirs, own = json.loads(text), _of_layer(layer.module)
        for switch, call in _SWITCHES.items():
            if theirs[switch] != own[switch]:
                raise LayoutError(
                    f"in {name}, the engine's {switch} adapters are {_listed(own[switch])}, and the "
                    f"trainer's are {_listed(theirs[switch])}. Call {call} so that they agree."
                )
        adopted.append((layer.module, theirs))
    for module, theirs in adopted:
        forget_dora(module)
        for key in SCALING:
            for adapter in _numbers(module, key):
                own = getattr(module, key)
                if (value := theirs[key].get(_alias(module, adapter), own[adapter])) != own[adapter]:
                    changing()
                    own[adapter] = value


def _alias(layer: Any, adapter: str) -> str:
    return _THE_ACTIVE if list(layer.active_adapters) == [adapter] else adapter


def _listed(aliases: list[str]) -> str:
    return ", ".join(alias or "the one that is selected" for alias in aliases) or "none"


def _numbers(layer: Any, key: str) -> dict[str, float]:
    values = getattr(layer, key, None)
    pairs = values.items() if isinstance(values, dict) else ()
    return {adapter: value for adapter, value in pairs if isinstance(value, int | float)}


def _of_layer(layer: Any) -> dict[str, Any]:
    # PEFT selects an adapter in every layer, also in those that lack it.
    held = {name for key in layer.adapter_layer_names for name in getattr(layer, key, ())}
    active = [adapter for adapter in layer.active_adapters if adapter in held]
    switches = {
        "active": active,
        "merged": layer.merged_adapters,
        "disabled": active * layer.disable_adapters,
    }
    described: dict[str, Any] = {
        key: sorted(_alias(layer, adapter) for adapter in adapters) for key, adapters in switches.items()
    }
    for key in SCALING:
        described[key] = {_alias(layer, adapter): value for adapter, value in _numbers(layer, key).items()}
    return described


def _active_configs(views: Views, layers: list[AdaptedLayer]) -> dict[str, Any]:
    first: Any = layers[0].module
    configs = {name: configs_of(views.found, name)[1].get(name) for name in first.active_adapters}
    return {_alias(first, name): config for name, config in configs.items() if config is not None}


def _options(config: Any) -> dict[str, Any]:
    """The options that may affect outputs, and show neither in the tensors nor in the scaling."""
    return {
        key: value
        for key, value in plain(config.to_dict()).items()
        if key == "peft_type" or not (key in KNOWN_OPTIONS or "dropout" in key or "init" in key.split("_"))
    }
