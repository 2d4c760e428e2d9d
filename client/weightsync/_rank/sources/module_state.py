"""Finds the state that a source has beside its parameters and buffers.

A tensor that a module computes with is synced like a buffer. Anything else is a value, which travels in the
version's description: `get_extra_state`, and what `state_dict` makes anew each time.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.sources.bnb import Quantized
from weightsync._rank.sources.cache import Contents
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.kinds import Given
from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.sharding import saves_collectively
from weightsync._rank.sources.state_dict import canonical_names
from weightsync._rank.sources.subclasses import is_opaque

EXTRA_STATE = "_extra_state"


class Value(NamedTuple):
    value: Any
    assign: Callable[[Any], object] | None = None


class _Saver(NamedTuple):
    """A module whose state dict has more than its parameters and buffers."""

    prefix: str
    module: "weakref.ref[Any]"
    keys: list[str]
    live: dict[str, object]  # where the tensors lie that are the module's own memory
    copied: list[str]


class ModuleState:
    """It keeps no tensor and no module alive."""

    def __init__(self, given: Given, found: Found, *, writable: bool) -> None:
        self._quantized = quantized = Quantized(found, writable=writable)
        self.formats = quantized.formats
        self.packed = {name: tensor.tolist() for name, tensor in quantized.copies.items()}
        self.names = [scale.name for scale in quantized.scales]
        self._tensors = [scale.tensor for scale in quantized.scales]
        self._weights = [scale.weight for scale in quantized.scales]
        quantized.scales, quantized.copies = [], {}

        kinds = {cls: _overrides(cls) for cls in set(map(type, found.modules))}
        named = [
            (prefix, module)
            for prefix, module in zip(found.prefixes, found.modules, strict=True)
            if kinds[type(module)] or module._state_dict_hooks
        ]
        self._extra = {
            prefix + EXTRA_STATE: weakref.ref(module)
            for prefix, module in named
            if "get_extra_state" in kinds[type(module)]
        }
        self._keys = _extra_keys(given) if isinstance(given, dict) else {}
        self._savers = list(self._find_savers(named, found))

    @property
    def volatile(self) -> bool:
        """Whether `values` has any. They may change at any time."""
        return bool(self._extra or self._keys or any(saver.copied for saver in self._savers))

    def add_to(self, found: Found) -> Found:
        """Adds the state's tensors to the scan that this object was made from. Call it once."""
        tensors, self._tensors = self._tensors, []
        return self._extended(found, tensors)

    def match(self, contents: Contents) -> Contents | None:
        """`contents` with the state's tensors, if those are as they were."""
        if (tensors := self._quantized.match()) is None:
            return None
        for saver in self._savers:
            saved = _saved(saver.module())
            if list(saved) != saver.keys or any(_place(saved[key]) != at for key, at in saver.live.items()):
                return None
            tensors += (saved[key] for key in saver.live)
        if not tensors and not self._quantized.weights:
            return contents
        return Contents(lambda: self._extended(contents.found(), tensors), lambda: contents.local() + tensors)

    def values(self, given: Any) -> dict[str, Value]:
        values = {name: Value(given[key]) for name, key in self._keys.items()}
        for name, reference in self._extra.items():
            module: Any = reference()
            settable = "set_extra_state" in _overrides(module.__class__)
            values[name] = Value(module.get_extra_state(), module.set_extra_state if settable else None)
        for saver in self._savers:
            saved = _saved(saver.module()) if saver.copied else {}
            values |= {saver.prefix + key: Value(saved[key]) for key in saver.copied}
        return values

    def _extended(self, found: Found, tensors: list[torch.Tensor]) -> Found:
        if not tensors and not self._quantized.weights:
            return found
        first = len(found.names)
        scales = dict(enumerate(self._weights, first))
        # Scales are as frozen as their weight, but without modules nothing would show that.
        buffers = range(first + len(scales) if found.modules else first, first + len(tensors))
        loaded = [leaf for leaf in range(first, first + len(tensors)) if scales.get(leaf, 0) in found.loaded]
        return dataclasses.replace(
            found,
            names=found.names + self.names,
            tensors=found.tensors + tensors,
            boxes=found.boxes and found.boxes + [((0,) * each.ndim, tuple(each.shape)) for each in tensors],
            buffers=found.buffers.union(buffers),
            adapters=found.adapters | {leaf for leaf, weight in scales.items() if weight in found.adapters},
            loaded=found.loaded | dict.fromkeys(loaded, False),
            quantized=self._quantized.weights,
        )

    def _find_savers(self, named: list[tuple[str, Any]], found: Found) -> Iterator[_Saver]:
        named = [(prefix, module) for prefix, module in named if _saves_more(module)]
        known = set(map(_storage, chain(found.tensors, self._tensors))) - {None} if named else set()
        for prefix, module in reversed(named):  # Children first, as a parent's state dict has theirs too.
            saved, again = _saved(module), _saved(module)
            deep = _has_hooks(module)
            parameters = dict(module.named_parameters(recurse=deep, remove_duplicate=False))
            own = parameters.keys() | dict(module.named_buffers(recurse=deep, remove_duplicate=False)).keys()
            live, copied = {}, []
            for key, value in saved.items():
                if key in own or key.endswith(EXTRA_STATE) or _storage(value) in known:
                    continue
                if _storage(value) is not None and _place(value) == _place(again.get(key)):
                    live[key] = _place(value)
                # Where parameters are missing, the copies are those in another form.
                elif parameters.keys() <= saved.keys():
                    copied.append(key)
            known.update(_storage(saved[key]) for key in live)
            self.names += (prefix + key for key in live)
            self._tensors += (saved[key] for key in live)
            if live or copied:
                yield _Saver(prefix, weakref.ref(module), list(saved), live, copied)


@functools.lru_cache(maxsize=4096)
def _overrides(cls: type) -> frozenset[str]:
    methods = ["get_extra_state", "set_extra_state", "_save_to_state_dict", "state_dict"]
    if any(name.startswith("bitsandbytes.") or name == "torch.ScriptModule" for name in lineage(cls)):
        methods = methods[:2]
    return frozenset(name for name in methods if getattr(cls, name) is not getattr(nn.Module, name))


def _saves_more(module: Any) -> bool:
    return "_save_to_state_dict" in _overrides(module.__class__) or _has_hooks(module)


def _has_hooks(module: Any) -> bool:
    """A sharded model's hooks do not count: they may be collectives, and ranks scan at different times."""
    hooked = module._state_dict_hooks or "state_dict" in _overrides(module.__class__)
    return bool(hooked) and not saves_collectively(module)


def _saved(module: Any) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    try:
        if _has_hooks(module):
            return dict(module.state_dict())
        module._save_to_state_dict(saved, "", True)
    except NotImplementedError:  # It cannot be saved, so it shows nothing more.
        return {}
    return saved


def _storage(value: Any) -> int | None:
    """None unless it is a plain tensor with memory."""
    if not isinstance(value, torch.Tensor) or is_opaque(type(value)):
        return None
    if nn.parameter.is_lazy(value) or value.layout != torch.strided or value.is_quantized or value.is_nested:
        return None
    return value.untyped_storage().data_ptr() or None


def _place(value: Any) -> object:
    return _storage(value) and (value.data_ptr(), value.device, value.dtype, value.shape, value.stride())


def _extra_keys(mapping: dict[str, Any]) -> dict[str, str]:
    """By canonical name."""
    if not any(key.endswith(EXTRA_STATE) for key in mapping):
        return {}
    # With a suffix they count as tensors, and lose their wrappers' names as those do.
    names = canonical_names(tuple(key + "_" * key.endswith(EXTRA_STATE) for key in mapping))
    return {
        name[:-1]: key
        for name, key in zip(names, mapping, strict=True)
        if name is not None and key.rpartition(".")[2] == EXTRA_STATE
    }
