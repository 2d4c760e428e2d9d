"""Carries the parts of a version that are not tensors, above all an adapter's configuration and scaling.

A description has up to three lines of JSON: the adapter under lora.mode Adapter, and after a tag each, the
settings of PEFT's layers otherwise, and the modules' other state. An engine gets those of all the trainer's
ranks that hold different tensors, such as the stages of a pipeline.
"""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from weightsync._rank.lora import renaming, scales, settings, state
from weightsync._rank.lora.active import Active, find_active
from weightsync._rank.lora.config import alpha_of, renamed_config, rewrites_base, saved_config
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
    root: str = ""  # the prefix that the configuration's names lack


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
        root=active.root,
    )


def encode(
    config: dict[str, Any],
    scaling: dict[str, float],
    *,
    own_base: bool,
    starts: renaming.Starts | None = None,
    root: str = "",
) -> bytes:
    """`scaling` is by layer."""
    table, blocks = scales.tabulate(scaling), scales.blocks_of(scaling)
    return _line(b"", _Description(_FORMAT, config, table, len(scaling), own_base, blocks, starts, root))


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
    loaded: Sequence[str] = (),
) -> dict[str, Any] | None:
    """Gives the engine the trainer's settings, or refuses. Returns the adapter's configuration.

    `changing` is called before anything is changed that decides the engine's outputs. `loaded` names the
    tensors that its loader is given.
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
        apply_adapter = partial(_apply_adapter, adapters, views, changing, loaded)
        config = remember(views, "adapter", (description, loaded), apply_adapter)
    if other:
        _unless_known(views, (other, exclude), apply_state)
    return copy.deepcopy(config) if adapters else None


def _unless_known(views: Views, key: object, compute: Callable[[], _T]) -> _T:
    return compute() if views.state.volatile else remember(views, "state", key, compute, watched=False)


def _line(tag: bytes, part: _Description | settings.Settings | state.State | None) -> bytes:
    if part is None:
        return b""
    return tag + json.dumps(part._asdict(), sort_keys=True, separators=(",", ":")).encode()


def _apply_adapter(
    ranks: list[_Description], views: Views, changing: Callable[[], None], loaded: Sequence[str]
) -> dict[str, Any]:
    if ranks[0].own_base and not views.found.tensors:
        raise LayoutError(
            "the trainer's init_lora_weights changed its base, so the adapter does not fit the checkpoint. "
            "Pass the engine's base model as the target, so that the base is synced too."
        )
    config = _engines_config(ranks, views, loaded)
    if active := find_active(dataclasses.replace(views.found, adapted=adapted_layers(views)), "engine"):
        _adopt(ranks, config, active, views, changing)
    elif any(
        rank.config[key] != ranks[0].config[key] for rank in ranks for key in (*_ADOPTED, "rank_pattern")
    ):
        raise LayoutError(
            "the trainer's ranks scale their layers differently, and the engine's loader takes one "
            "configuration. Call set_scale on every rank alike, or use lora.mode Merged."
        )
    return config


def _scalings(ranks: list[_Description]) -> Callable[[str], float | None]:
    """By the trainer's name for a layer."""
    return partial(scales.look_up_among, [(rank.scales, set(rank.blocks or ())) for rank in ranks])


def _trainers_names(names: Sequence[str], ranks: list[_Description], views: Views) -> Sequence[str]:
    blocks = {block for rank in ranks for block in rank.blocks or ()}
    return renaming.trainers_names(names, views, (rank.starts or [] for rank in ranks), blocks)


def _engines_config(ranks: list[_Description], views: Views, loaded: Sequence[str]) -> dict[str, Any]:
    """The trainer's configuration, for the names that the engine has for the factors."""
    config, root, scaling_of = ranks[0].config, ranks[0].root, _scalings(ranks)
    tensors = (*loaded, *(info.name for info in views.infos))
    modules = sorted(
        {name.partition(".lora_")[0].replace(".base_layer", "") for name in tensors if ".lora_" in name}
    )
    if (theirs := _trainers_names(modules, ranks, views)) == modules:
        return config
    pairs = {new.removeprefix(root): old.removeprefix(root) for new, old in zip(modules, theirs, strict=True)}
    return renamed_config(config, pairs, lambda name: scaling_of(root + name) is not None)


def _adopt(
    ranks: list[_Description],
    config: dict[str, Any],
    active: Active,
    views: Views,
    changing: Callable[[], None],
) -> None:
    name, scaling_of = active.name, _scalings(ranks)
    names = _trainers_names([layer.name for layer in active.layers], ranks, views)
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
        if (scaling := scaling_of(theirs)) is None:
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
        and all(type(name) is str for name in (description.root, *(description.blocks or ())))
        and all(list(map(type, pair)) == [str, str] for pair in description.starts or ())
        and all(type(number) in (int, float) and abs(number) < 1e100 for number in numbers)
        and all(type(flag) is bool for flag in flags)
    )
