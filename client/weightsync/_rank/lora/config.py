"""Writes the adapter's PEFT configuration so that it gives the ranks and scaling that the layers have."""

import enum
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weightsync._rank.lora.active import Active

# These move part of the base into the adapter, and do so again in any model that is built from the file.
REWRITING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_Patterns = tuple[tuple[str, float], ...]


def rewrites_base(config: Any) -> bool:
    return str(config.init_lora_weights).lower().startswith(REWRITING_STARTS)


def saved_config(active: Active) -> dict[str, Any]:
    config: dict[str, Any] = plain(active.config.to_dict())
    config |= {key: bool(config[key]) for key in ("use_rslora", "use_dora")} | {"inference_mode": True}
    if rewrites_base(active.config):
        config["init_lora_weights"] = True
        config |= {key: None for key in ("corda_config", "astra_config", "lora_ga_config") if key in config}
        config["loftq_config"] = {}

    names = tuple(layer.name.removeprefix(active.root) for layer in active.layers)
    ranks = tuple(layer.module.r[active.name] for layer in active.layers)
    alphas = tuple(
        alpha_of(layer.module.scaling[active.name], rank, config["use_rslora"])
        for layer, rank in zip(active.layers, ranks, strict=True)
    )
    for usual, special, values in ("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas):
        # PEFT takes the first pattern that matches, and a file may have them sorted.
        patterns = tuple(sorted((config[special] or {}).items()))
        config[usual], patterns = _fit(config[usual], patterns, names, values)
        config[special] = dict(patterns)
    return config


def renamed_config(
    config: dict[str, Any], modules: Mapping[str, str], is_layer: Callable[[str], bool]
) -> dict[str, Any]:
    """For other names than it was written for. `modules` has each adapted module's old name, by its new one.

    `is_layer` tells the old names of the modules and parameters that are adapted.
    """
    leaves = sorted({target.rpartition(".")[2] for target in config.get("target_parameters") or ()})
    whole = {new: old for new, old in modules.items() if is_layer(old)}
    parameters = {
        f"{new}.{leaf}": f"{old}.{leaf}"
        for new, old in modules.items()
        for leaf in leaves
        if is_layer(f"{old}.{leaf}")
    }
    if not (layers := whole | parameters):
        return config
    config = config | dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    config |= {"target_modules": sorted(whole), "target_parameters": sorted(parameters) or None}
    for usual, special in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
        patterns = tuple(config[special].items())
        values = look_up(config[usual], patterns, layers.values())
        config[usual], patterns = _fit(config[usual], tuple(sorted(patterns)), tuple(layers), tuple(values))
        config[special] = dict(patterns)
    return config


def alpha_of(scaling: float, rank: int, rslora: bool) -> float:
    return tidy(float(scaling) * (math.sqrt(rank) if rslora else rank))


def tidy(value: float) -> float:
    """Engines expect an integer where the user gave one."""
    return round(value) if math.isclose(value, round(value), rel_tol=1e-12) else value


def look_up(usual: float, patterns: Iterable[tuple[str, float]], names: Iterable[str]) -> list[float]:
    """Each layer's rank or alpha, as PEFT finds it."""
    compiled = [(re.compile(rf"(.*\.)?({pattern})$"), value) for pattern, value in patterns]
    return [next((value for regex, value in compiled if regex.match(name)), usual) for name in names]


@functools.lru_cache(maxsize=4)
def _fit(
    usual: float, patterns: _Patterns, names: tuple[str, ...], values: tuple[float, ...]
) -> tuple[float, _Patterns]:
    """The given setting or a multiple of it, if that yields `values`. Otherwise one that lists exceptions."""
    given = look_up(usual, patterns, names)
    for factor in 1, values[0] / (given[0] or 1):
        if all(math.isclose(a * factor, b, rel_tol=1e-12) for a, b in zip(given, values, strict=True)):
            return tidy(usual * factor), tuple((key, tidy(value * factor)) for key, value in patterns)
    usual = Counter(values).most_common(1)[0][0]
    pairs = zip(names, values, strict=True)
    return usual, tuple(("^" + re.escape(name), value) for name, value in pairs if value != usual)


def plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value))
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)
