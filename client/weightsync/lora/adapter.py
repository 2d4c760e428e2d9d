"""Carries what an adapter is beside its tensors: its configuration, and each layer's scaling."""

import copy
import json
import math
from typing import Any, NamedTuple

from weightsync.errors import LayoutError
from weightsync.lora import scales
from weightsync.lora.active import Active, find_active
from weightsync.lora.config import alpha_of, rewrites_base, saved_config
from weightsync.views import Views

_FORMAT = 1
# What an engine may have been built with other values of. The rest shows in the tensors' names and shapes.
_ADOPTED = ("lora_alpha", "alpha_pattern", "use_rslora")


class _Description(NamedTuple):
    format: int
    config: dict[str, Any]
    scales: dict[str, float]
    layers: int
    own_base: bool  # whether the adapter fits only the trainer's base, and not the checkpoint's


def describe(views: Views) -> bytes:
    """The trainer's adapter, or nothing if it has no PEFT layers."""
    active = find_active(views.found, "trainer")
    if active is None:
        return b""
    if active.config is None:
        raise LayoutError(
            f"the trainer has PEFT layers, such as {active.layers[0].name}, but not their peft_config. Pass "
            "the whole PEFT model."
        )
    by_layer = {layer.name: float(layer.module.scaling[active.name]) for layer in active.layers}
    for name, scale in by_layer.items():
        if not math.isfinite(scale):
            raise LayoutError(f"the trainer's {name} has the scaling {scale}. Give it a finite one.")
    return encode(saved_config(active), by_layer, own_base=rewrites_base(active.config))


def encode(config: dict[str, Any], scaling: dict[str, float], *, own_base: bool) -> bytes:
    """`scaling` is by layer."""
    description = _Description(_FORMAT, config, scales.tabulate(scaling), len(scaling), own_base)
    return json.dumps(description._asdict(), sort_keys=True, separators=(",", ":")).encode()


def apply(description: bytes, views: Views) -> dict[str, Any] | None:
    """Makes the engine's PEFT layers, if it has any, scale as the trainer's do. Returns the configuration."""
    if not description:
        return None
    trainer = _parse(description)
    if trainer.own_base and not views.found.tensors:
        raise LayoutError(
            "the trainer's init_lora_weights changed its base, so the adapter does not fit the checkpoint. "
            "Pass the engine's base model as the target, so that the base is synced too."
        )
    if active := find_active(views.found, "engine"):
        _adopt(trainer, active)
    return trainer.config


def _adopt(trainer: _Description, active: Active) -> None:
    config, name = trainer.config, active.name
    if len(active.layers) > trainer.layers and (config["alpha_pattern"] or config["rank_pattern"]):
        raise LayoutError(
            f"the engine adapts {len(active.layers)} layers and a trainer rank only {trainer.layers}, so the "
            "scaling that alpha_pattern and rank_pattern give the others is unknown. Use lora.mode Merged."
        )
    scalings = []
    for layer in active.layers:
        if bool(layer.module.use_dora.get(name)) != config["use_dora"]:
            raise LayoutError(
                f"the trainer's adapter has use_dora={config['use_dora']}, and the engine's {layer.name} "
                "does not. Build both from the same LoraConfig."
            )
        if (scaling := scales.look_up(trainer.scales, layer.name)) is None:
            raise LayoutError(
                f"the engine adapts {layer.name}, and the trainer does not. Build both from the same "
                "LoraConfig."
            )
        scalings.append(scaling)

    for (_, module, _), scaling in zip(active.layers, scalings, strict=True):
        module.scaling[name] = scaling
        # PEFT's set_scale computes the scaling anew from these.
        module.lora_alpha[name] = alpha_of(scaling, module.r[name], config["use_rslora"])
        getattr(module, "use_rslora", {})[name] = config["use_rslora"]
        if config["use_dora"]:
            # Under DoraCaching it holds the norms and the product of the previous version.
            vars(module.lora_magnitude_vector[name]).get("_dora_cache", {}).clear()
    if active.config is not None and any(getattr(active.config, key) != config[key] for key in _ADOPTED):
        # Other models may have been built from the same object.
        active.configs[name] = copy.copy(active.config)
        vars(active.config).update({key: copy.copy(config[key]) for key in _ADOPTED})


def _parse(data: bytes) -> _Description:
    try:
        description = _Description(**json.loads(data))
        if _is_sound(description):
            return description
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise LayoutError(
        "the trainer's description of its adapter cannot be read. Run the same release of weightsync on "
        "both sides."
    )


def _is_sound(description: _Description) -> bool:
    config = description.config
    numbers = [
        *description.scales.values(),
        *config["alpha_pattern"].values(),
        *config["rank_pattern"].values(),
        *(description.layers, config["r"], config["lora_alpha"]),
    ]
    flags = description.own_base, config["use_rslora"], config["use_dora"]
    return (
        description.format == _FORMAT
        and all(type(number) in (int, float) and abs(number) < 1e100 for number in numbers)
        and all(type(flag) is bool for flag in flags)
    )
