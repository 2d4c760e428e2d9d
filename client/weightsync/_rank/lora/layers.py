"""Finds a source's PEFT layers, and follows the settings that they compute with."""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from weightsync._rank.sources.found import AdaptedLayer
from weightsync._rank.sources.sharding import local_of
from weightsync._rank.sources.watch import AttributeWatch
from weightsync._rank.views import Views

_T = TypeVar("_T")
SCALING = ("scaling", "lora_alpha", "use_rslora")
_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")


class _Owner(NamedTuple):
    prefix: str
    layer: "weakref.ref[Any]"


class _Remembered(NamedTuple):
    key: object
    watch: AttributeWatch
    result: Any


def adapted_layers(views: Views) -> list[AdaptedLayer]:
    """For a mapping or a list of shards, these are the process's LoRA layers whose factors it holds."""
    found = views.found
    if found.modules or "peft" not in sys.modules:
        return found.adapted
    pointers = zip(views.addresses[0], found.names, strict=True)
    names = {pointer: name for pointer, name in pointers if pointer and ".lora_" in "." + name}
    infos, owners = views.notes.get("owners", (None, []))
    # The search goes through the whole heap, so it is not repeated for a source of new copies.
    if infos is not views.infos or any(_prefix(owner.layer(), names) != owner.prefix for owner in owners):
        prefixes = [(_prefix(layer, names), layer) for layer in (_all_layers() if names else ())]
        owners = [_Owner(prefix, weakref.ref(layer)) for prefix, layer in prefixes if prefix is not None]
        owners.sort(key=lambda owner: owner.prefix)
        views.notes["owners"] = views.infos, owners
    return [AdaptedLayer(prefix, layer, range(0)) for prefix, held in owners if (layer := held()) is not None]


def _all_layers() -> list[Any]:
    classes = [sys.modules["peft.tuners.lora.layer"].LoraLayer]
    for cls in classes:
        classes += (derived for derived in cls.__subclasses__() if derived not in classes)
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _prefix(layer: Any, names: dict[int, str]) -> str | None:
    holders = vars(layer).get("_modules", {}) if layer is not None else {}
    for key in "lora_A", "lora_embedding_A":
        for factor in holders[key].parameters() if key in holders else ():
            if name := names.get(local_of(factor).data_ptr()):
                return name.partition(key)[0].replace("base_layer.", "")
    return None


def layer_name(layer: AdaptedLayer) -> str:
    # target_parameters wraps one module once for each of its parameters.
    return str(layer.prefix + vars(layer.module).get("parameter_name", "")).removesuffix(".")


def forget_dora(layer: Any) -> None:
    """Under DoraCaching it holds the norms and the product of the previous version."""
    for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():
        vars(magnitude).get("_dora_cache", {}).clear()


def remember(views: Views, topic: str, key: object, compute: Callable[[], _T], *, watched: bool = True) -> _T:
    """Calls `compute` again only if `key`, the source or, if `watched`, a PEFT layer has changed."""
    key = views.state, key
    last = views.notes.get(topic)
    if last is None or last.key != key or last.watch.match() is None:
        views.notes.pop(topic, None)
        result = compute()
        last = views.notes[topic] = _Remembered(key, _watch(views) if watched else AttributeWatch(), result)
    known: _T = last.result
    return known


def _watch(views: Views) -> AttributeWatch:
    watch = AttributeWatch()
    for _, layer, _ in adapted_layers(views):
        for name in (*_SWITCHES, *SCALING):
            watch.read(layer, name)
        for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():
            if not vars(magnitude).get("_dora_cache"):
                watch.read(magnitude, "_dora_cache")
    watch.finish()
    return watch
