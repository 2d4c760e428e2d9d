"""Lists the ways in which files and programs spell one transformers model.

Each is a bit of a mask, as in pb.Shard. The agent takes the lowest of those that fit equally well.
"""

import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from weightsync._rank.names import before_5, conversions
from weightsync._rank.names.conversions import Converted, is_prefix_change
from weightsync._rank.names.scaled import ScaledSaver
from weightsync._rank.sources.parts import Held

Spelt = list[Converted]


class Kind(enum.IntEnum):
    OWN = 0
    LIVE = 1
    SAVED = 2  # by a model that was built from its configuration
    PUBLISHED = 3  # with every prefix that loading would drop
    SAVED_UNCONVERTED = 4  # with the live shapes, such as fused experts
    PUBLISHED_UNCONVERTED = 5
    PUBLISHED_TRANSPOSED = 6
    LOADED = 7  # the files that this one came from; last, as it may differ from rank to rank


# Added to a kind: the base model's prefix is dropped or added; an adapter keeps its live names.
_REBASED, _LIVE_ADAPTER = 8, 16


def _outer_prefixes(transforms: Sequence[Any]) -> list[Any]:
    return [each for each in transforms if is_prefix_change(each) and not each.scope_prefix]


class Speller:
    """`live` has the model's tensors, and `adapters` those that PEFT has added. `ties` names equal ones."""

    def __init__(
        self, model: Any, live: Mapping[str, Held], adapters: Sequence[Held], ties: Mapping[str, Hashable]
    ) -> None:
        self._model, self._live, self._adapters, self._ties = model, live, adapters, ties
        self._saver = ScaledSaver(model, live)
        self._unchanged = [Converted.unchanged(name, held) for name, held in live.items()]
        self._known: dict[Hashable, Spelt] = {(False, ()): self._unchanged}
        self._converts = conversions.available()
        self._published = conversions.transforms_of(model) if self._converts else []
        self._saved = [each for each in self._published if not is_prefix_change(each)]

    def own(self) -> Spelt:
        """The canonical spelling: as saved, but for reshaped tensors, which have fewer parts as they live."""
        saved = self._save(self._saved)
        # One whose name would not tell the two apart has to be as in the files.
        taken = {each.held.name for each in saved}
        stay = {each.sources for each in saved if each.reshaped and taken.isdisjoint(each.sources)}
        names = {name for sources in stay for name in sources}
        return [
            *(each for each in saved if not (each.reshaped and each.sources in stay)),
            *(each for each in self._unchanged if each.held.name in names),
            *self._adapters_named(lambda name: name),
        ]

    def others(self) -> Iterator[tuple[int, Spelt]]:
        """Each with its mask. Those that are left out are the same as `own`."""
        masks: dict[Hashable, int] = {}
        made: dict[Hashable, Spelt] = {}
        rebase = self._rebase()
        for kind, (tensors, transforms) in self._kinds().items():
            outer = _outer_prefixes(transforms)
            for number in kind, kind + _REBASED, kind + _LIVE_ADAPTER, kind + _REBASED + _LIVE_ADAPTER:
                rebased = rebase if number & _REBASED else None
                follows = bool(self._adapters) and not number & _LIVE_ADAPTER
                key = id(tensors), rebased, follows and tuple(map(conversions.signature, outer)), follows
                masks[key] = masks.get(key, 0) | 1 << number
                if key not in made:
                    made[key] = self._finish(tensors, rebased, outer if follows else None)
        return ((masks[key], tensors) for key, tensors in made.items())

    def outer_prefixes(self) -> list[Any]:
        """The renamings by which this model loads from the files of a larger one."""
        return _outer_prefixes(self._published)

    def _kinds(self) -> dict[Kind, tuple[Spelt, Sequence[Any]]]:
        if not self._converts:
            return {
                Kind.LIVE: (self._unchanged, ()),
                Kind.SAVED: (before_5.save(self._model, self._unchanged), ()),
            }
        loaded = vars(self._model).get("_weight_conversions") or ()
        loaded = [each for each in loaded if not conversions.is_a_quantizers(each)]
        transforms = {
            Kind.LIVE: [],
            Kind.SAVED: self._saved,
            Kind.PUBLISHED: self._published,
            Kind.SAVED_UNCONVERTED: conversions.split(self._saved)[0],
            Kind.PUBLISHED_UNCONVERTED: conversions.split(self._published)[0],
            Kind.PUBLISHED_TRANSPOSED: self._published,
            Kind.LOADED: loaded,
        }
        kinds: dict[Kind, tuple[Spelt, Sequence[Any]]] = {}
        for kind, used in transforms.items():
            try:
                kinds[kind] = self._save(used, kind), used
            except NotImplementedError:  # A conversion that only loads.
                continue
        return kinds

    def _save(self, transforms: Sequence[Any], kind: Kind = Kind.SAVED) -> Spelt:
        transposed = kind is Kind.PUBLISHED_TRANSPOSED and any(
            map(conversions.transposes_if_needed, transforms)
        )
        key = transposed, tuple(map(conversions.signature, transforms))
        if key not in self._known:
            # The conversions that a model was loaded with include its quantiser's for the scales.
            save = self._saver.whole.save if kind is Kind.LOADED else self._saver.save
            self._known[key] = save(transforms, transposed=transposed)
        return self._known[key]

    def _rebase(self) -> tuple[str, str] | None:
        """The start of a name to drop, and the one to add, as loading does between a model and its base."""
        if not (prefix := self._model.base_model_prefix):
            return None
        inside = {self._ties[name] for name in self._live if name.startswith(prefix + ".")}
        if not inside:
            return "", prefix + "."
        return (prefix + ".", "") if inside.issuperset(self._ties[name] for name in self._live) else None

    def _finish(self, tensors: Spelt, rebase: tuple[str, str] | None, outer: Sequence[Any] | None) -> Spelt:
        """Adds the adapter. With `outer`, it has the live names of the larger model that the files are of."""
        drop, add = rebase or ("", "")
        if rebase:
            tensors = [each.named(add + each.held.name.removeprefix(drop)) for each in tensors]
        if outer is None:
            return tensors + self._adapters_named(lambda name: name)
        renamings = [each.reverse_transform() for each in reversed(outer)]
        return tensors + self._adapters_named(lambda name: add + conversions.renamed(name, renamings))

    def _adapters_named(self, rename: Callable[[str], str]) -> Spelt:
        return [Converted.unchanged(held.name, held).named(rename(held.name)) for held in self._adapters]
