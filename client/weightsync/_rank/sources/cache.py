"""Skips the full scan of a source that has not changed since the last one.

The cache tests everything that `find` and `survey` read. It never says what changed: on any miss, they run.
"""

import dataclasses
import functools
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.sources import fsdp, pattern
from weightsync._rank.sources.found import AdaptedLayer, Found
from weightsync._rank.sources.kinds import Given
from weightsync._rank.sources.lineage import is_dtensor
from weightsync._rank.sources.modules import FLAT_STRATEGIES
from weightsync._rank.sources.pattern import ANY, AT, ATTRIBUTE, ENTRIES, GRAD, ITEMS, KEEP, Draft, Pattern
from weightsync._rank.sources.state_dict import canonical_names
from weightsync._rank.sources.subclasses import weight_attribute

# How each field of a `Shard` or of a subclass is tested, apart from its tensor.
_SHARD_FIELDS: dict[str, Callable[[Draft, Any], None]] = {
    **dict.fromkeys(("offset", "shape", "extent"), Draft.collection),
    **dict.fromkeys(("stage", "reason"), Draft.equal),
    **dict.fromkeys(("name", "dummy", "optional", "self_kept", "wanted", "formula", "spelling"), Draft.equal),
}


class Contents(NamedTuple):
    """Each is listed on demand. With many tensors that takes long, and most calls need only `local`."""

    found: Callable[[], Found]
    local: Callable[[], list[torch.Tensor]]  # the plain memory behind each of its tensors


class _Unsupported(Exception):
    """No pattern can follow this source."""


@functools.lru_cache(maxsize=64)
def _settings_of(cls: type) -> list[str]:
    names = [field.name for field in dataclasses.fields(cls) if field.name != "tensor"]
    if not _SHARD_FIELDS.keys() >= set(names):
        raise _Unsupported
    return names


class SourceCache:
    """The result of one scan, and a pattern that tests it. It keeps no tensor or module alive."""

    def __init__(self, recorded: Pattern, writer: "_Writer", found: Found) -> None:
        self._pattern = recorded
        self._bare = dataclasses.replace(
            found, tensors=[], modules=[], adapted=[], sharded=[], asked_for_adapters=[]
        )
        # Indices into a match's captures. Arrays keep them together in memory, which lists would not.
        self._tensors, self._local = array("q", writer.leaves), array("q", writer.local)
        self._modules = array("q", (writer.places[id(module)] for module in found.modules))
        self._adapted = [
            (prefix, writer.places[id(module)], frozen) for prefix, module, frozen in found.adapted
        ]
        self._sharded = list(map(weakref.ref, found.sharded))

    @staticmethod
    def record(given: Given, found: Found) -> "SourceCache | None":
        """Requires that `found` is what `given` holds, and that its tensors have passed their checks."""
        # What FSDP1 and ZeRO-3 leave in their modules does not show where the partitions are.
        if not pattern.available() or found.strategy in FLAT_STRATEGIES:
            return None
        writer = _Writer(found)
        try:
            writer.source(given)
        except (_Unsupported, RecursionError):
            return None
        recorded = Pattern.record(writer.draft, given)
        return None if recorded is None else SourceCache(recorded, writer, found)

    def match(self, given: Given, *, writable: bool) -> Contents | None:
        """If nothing has changed, the source's contents, which hold its tensors.

        Like `find`, this puts FSDP2 modules back in their sharded state.
        """
        for reference in self._sharded:
            if (module := reference()) is not None:
                fsdp.reshard(module, writable=writable)
        if (captured := self._pattern.match(given)) is None:
            return None
        if isinstance(given, nn.Module):
            fsdp.check_not_a_fragment(given)
        return Contents(lambda: self._found(captured), lambda: list(map(captured.__getitem__, self._local)))

    def _found(self, captured: list[Any]) -> Found:
        return dataclasses.replace(
            self._bare,
            tensors=list(map(captured.__getitem__, self._tensors)),
            modules=list(map(captured.__getitem__, self._modules)),
            adapted=[
                AdaptedLayer(prefix, captured[place], frozen) for prefix, place, frozen in self._adapted
            ],
        )


class _Writer:
    """Writes a source's pattern.

    A mapping or a list may hold new objects over the same memory, as a callable gives. Modules and their
    tensors must be the same objects, so that `places` tells apart two that are alike.
    """

    def __init__(self, found: Found) -> None:
        self.draft = Draft()
        self.leaves: list[int] = []
        self.local: list[int] = []
        self.places: dict[int, int] = {}  # by id
        self._found = found
        self._captured = 0
        self._plain: dict[int, int] = {}  # by a tensor's place, that of the memory behind it
        self._synced = set(map(id, found.tensors))
        self._asked = set(map(id, found.asked_for_adapters))

    def source(self, given: Given) -> None:
        found = self._found
        if isinstance(given, nn.Module):
            self._module(given)
            needed = [*found.tensors, *found.modules, *(layer.module for layer in found.adapted)]
            if not self.places.keys() >= {*map(id, needed), *self._asked}:
                raise _Unsupported
            self.leaves = [self.places[id(tensor)] for tensor in found.tensors]
        elif isinstance(given, dict):
            self._mapping(given)
        else:
            self._shards(given)
        self.local = list(map(self._plain.__getitem__, self.leaves))

    def _mapping(self, mapping: dict[Any, Any]) -> None:
        draft = self.draft
        draft.instance(mapping, 1)
        draft.words += ENTRIES, len(mapping)
        for name, (key, tensor) in zip(canonical_names(tuple(mapping)), mapping.items(), strict=True):
            draft.key(key)
            if name is None:
                draft.words.append(ANY)
            else:
                self.leaves.append(self._captured)
                self._tensor(tensor, same=False)

    def _shards(self, shards: Sequence[Any]) -> None:
        draft = self.draft
        draft.instance(shards, 1)
        draft.words += ITEMS, len(shards)
        for shard in shards:
            cls: type = type(shard)
            names = _settings_of(cls)
            draft.instance(shard, len(names) + 1)
            for name in names:
                draft.field(name)
                _SHARD_FIELDS[name](draft, getattr(shard, name))
            draft.field("tensor")
            self.leaves.append(self._captured)
            self._tensor(shard.tensor, same=False)

    def _module(self, module: Any) -> None:
        draft, asked, buffers = self.draft, id(module) in self._asked, module._buffers
        self._capture(module, 4 + asked + bool(buffers), same=True)
        draft.prefetch_fields(6)
        self._members("_parameters", module._parameters, self._own_tensor)
        self._members("_buffers", buffers, self._own_tensor)
        if buffers:
            draft.field("_non_persistent_buffers_set")
            draft.collection(module._non_persistent_buffers_set)
        if asked:
            draft.field("active_adapters", ATTRIBUTE)
            draft.collection(module.active_adapters)
        self._members("_modules", module._modules, self._module)

    def _members(self, name: str, members: Any, write: Callable[[Any], None]) -> None:
        draft, ordered = self.draft, type(members) is OrderedDict
        if not ordered and type(members) is not dict:
            raise _Unsupported
        draft.field(name)
        draft.instance(members, 1 + ordered)
        if ordered:  # Its order is kept apart from its entries.
            draft.items(members)
        draft.words += ENTRIES, len(members)
        for key, member in dict.items(members):
            draft.key(key)
            if member is None:
                draft.equal(None)
            else:
                write(member)

    def _own_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._synced:
            self._tensor(tensor, same=True)
        else:
            self.draft.words.append(ANY)

    def _tensor(self, tensor: Any, *, same: bool) -> None:
        draft, distributed, place = self.draft, is_dtensor(type(tensor)), self._captured
        self._capture(tensor, 2 + distributed, same=same)
        draft.words += GRAD, 0
        if distributed:
            spec = tensor._spec
            draft.field("_spec")
            draft.instance(spec, 4)
            draft.prefetch_fields(2)
            for name in "mesh", "placements", "tensor_meta":
                draft.field(name)
                draft.equal(getattr(spec, name))
            tensor = self._inner(tensor, "_local_tensor")
        if attribute := weight_attribute(type(tensor)):
            tensor = self._inner(tensor, attribute)
        self._plain[place] = self._captured - 1
        draft.memory(tensor)

    def _inner(self, tensor: Any, attribute: str) -> Any:
        self.draft.field(attribute)
        inner = getattr(tensor, attribute)
        self._capture(inner, 1, same=False)
        return inner

    def _capture(self, value: object, tests: int, *, same: bool) -> None:
        """Has a match capture `value`. The caller must write `tests` more tests of it."""
        self.draft.instance(value, tests + 1 + same)
        self.draft.words.append(KEEP)
        if same:
            self.draft.words += AT, id(value)
            self.places[id(value)] = self._captured
        self._captured += 1
