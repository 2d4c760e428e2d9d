"""Carries the parts of a version that are not tensors, above all an adapter's configuration and scaling.

A description has up to three lines of JSON: the adapter under lora.mode Adapter, and after a tag each, the
settings of PEFT's layers otherwise, and the modules' other state. An engine gets those of all the trainer's
ranks that hold different tensors, such as the stages of a pipeline.
"""

import copy
import dataclasses
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from weightsync._rank.lora import renaming, scales, settings, state
from weightsync._rank.lora.active import Active, find_active
from weightsync._rank.lora.config import alpha_of, rewrites_base, saved_config
from weightsync._rank.lora.layers import adapted_layers, forget_dora, remember
from weightsync._rank.views import Views
from weightsync.errors import LayoutError

_T = TypeVar("_T")
_FORMAT = 1
_SETTINGS, _STATE = b"peft ", b"state "
# What an engine may have been built with other values of. The rest shows in the tensors' names and shapes.
_ADOPTED = ("lora_alpha", "alpha_pattern", "use_rslora")


class _Description(NamedTuple):
    format: int
    config: dict[str, Any]
    scales: dict[str, float]
    layers: int
    own_base: bool  # whether the adapter fits only the trainer's base, and not the checkpoint's
    blocks: list[str] | None = None  # the model's blocks that the describing rank adapts
    starts: renaming.Starts | None = None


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
    return encode(
        saved_config(active),
        by_layer,
        own_base=rewrites_base(active.config),
        starts=renaming.starts_of(views),
    )


def encode(
    config: dict[str, Any],
    scaling: dict[str, float],
    *,
    own_base: bool,
    starts: renaming.Starts | None = None,
) -> bytes:
    """`scaling` is by layer."""
    table, blocks = scales.tabulate(scaling), scales.blocks_of(scaling)
    return _line(b"", _Description(_FORMAT, config, table, len(scaling), own_base, blocks, starts))


def with_state(adapter: bytes, views: Views, exclude: tuple[str, ...], *, merged: bool) -> bytes:
    """The whole description. `adapter` is from `describe`, under lora.mode Adapter."""
    lines = [adapter]
    if not adapter and not merged:
        lines.append(remember(views, "settings", None, lambda: _line(_SETTINGS, settings.describe(views))))
    lines.append(_unless_known(views, exclude, lambda: _line(_STATE, state.describe(views, exclude))))
    return b"\n".join(filter(None, lines))


def apply(
    description: bytes,
    views: Views,
    exclude: tuple[str, ...] = (),
    changing: Callable[[], None] = lambda: None,
) -> dict[str, Any] | None:
    """Gives the engine the trainer's settings, or refuses. Returns the adapter's configuration.

    `changing` is called before anything is changed that decides the engine's outputs.
    """
    lines = description.splitlines()
    own, other = (
        [line.removeprefix(tag) for line in lines if line.startswith(tag)] for tag in (_SETTINGS, _STATE)
    )
    adapters = [_parse(line) for line in lines if not line.startswith((_SETTINGS, _STATE))]

    def apply_settings() -> None:
        settings.apply([_read(settings.Settings, line) for line in own], views, changing)

    def apply_state() -> None:
        state.apply([_read(state.State, line) for line in other], views, exclude, changing)

    if own:
        remember(views, "settings", own, apply_settings)
    if adapters:
        remember(views, "adapter", description, partial(_apply_adapter, adapters, views, changing))
    if other:
        _unless_known(views, (other, exclude), apply_state)
    return adapters[0].config if adapters else None


def _unless_known(views: Views, key: object, compute: Callable[[], _T]) -> _T:
    return compute() if views.state.volatile else remember(views, "state", key, compute, watched=False)


def _line(tag: bytes, part: _Description | settings.Settings | state.State | None) -> bytes:
    if part is None:
        return b""
    return tag + json.dumps(part._asdict(), sort_keys=True, separators=(",", ":")).encode()


def _apply_adapter(ranks: list[_Description], views: Views, changing: Callable[[], None]) -> None:
    if ranks[0].own_base and not views.found.tensors:
        raise LayoutError(
            "the trainer's init_lora_weights changed its base, so the adapter does not fit the checkpoint. "
            "Pass the engine's base model as the target, so that the base is synced too."
        )
    if active := find_active(dataclasses.replace(views.found, adapted=adapted_layers(views)), "engine"):
        _adopt(ranks, active, views, changing)
    elif any(
        rank.config[key] != ranks[0].config[key] for rank in ranks for key in (*_ADOPTED, "rank_pattern")
    ):
        raise LayoutError(
            "the trainer's ranks scale their layers differently, and the engine's loader takes one "
            "configuration. Call set_scale on every rank alike, or use lora.mode Merged."
        )


def _adopt(ranks: list[_Description], active: Active, views: Views, changing: Callable[[], None]) -> None:
    config, name = ranks[0].config, active.name
    tables = [(rank.scales, set(rank.blocks or ())) for rank in ranks]
    names = renaming.trainers_names(
        [layer.name for layer in active.layers], views, (rank.starts or [] for rank in ranks), tables
    )
    blocks = set(scales.blocks_of(names))
    described = {block for rank in ranks for block in rank.blocks or blocks}
    unseen = len(active.layers) > sum(rank.layers for rank in ranks) or not blocks <= described
    if unseen and (config["alpha_pattern"] or config["rank_pattern"]):
        raise LayoutError(
            f"the engine adapts {len(active.layers)} layers, not all of which the trainer has, so the "
            "scaling that alpha_pattern and rank_pattern give them is unknown. Use one model for both."
        )
    scalings = []
    for layer, theirs in zip(active.layers, names, strict=True):
        if bool(layer.module.use_dora.get(name)) != config["use_dora"]:
            raise LayoutError(
                f"the trainer's adapter has use_dora={config['use_dora']}, and the engine's {layer.name} "
                "does not. Build both from the same LoraConfig."
            )
        if (scaling := scales.look_up_among(tables, theirs)) is None:
            raise LayoutError(
                f"the engine adapts {layer.name}, and the trainer does not. Build both from the same "
                "LoraConfig."
            )
        scalings.append(scaling)

    for module, scaling in zip((layer.module for layer in active.layers), scalings, strict=True):
        if module.scaling[name] != scaling:
            changing()
        module.scaling[name] = scaling
        # PEFT's set_scale computes the scaling anew from these.
        module.lora_alpha[name] = alpha_of(scaling, module.r[name], config["use_rslora"])
        getattr(module, "use_rslora", {})[name] = config["use_rslora"]
        forget_dora(module)
    if active.config is not None and any(getattr(active.config, key) != config[key] for key in _ADOPTED):
        # Other models may have been built from the same object.
        active.configs[name] = copy.copy(active.config)
        vars(active.config).update({key: copy.copy(config[key]) for key in _ADOPTED})


def _parse(data: bytes) -> _Description:
    return _read(_Description, data, _is_sound)


def _read(kind: Callable[..., _T], data: bytes, sound: Callable[[_T], bool] = bool) -> _T:
    try:
        if sound(part := kind(**json.loads(data))):
            return part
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
        and all(type(block) is str for block in description.blocks or ())
        and all(list(map(type, pair)) == [str, str] for pair in description.starts or ())
        and all(type(number) in (int, float) and abs(number) < 1e100 for number in numbers)
        and all(type(flag) is bool for flag in flags)
    )
