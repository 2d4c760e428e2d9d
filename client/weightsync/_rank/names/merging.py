"""Folds a model's spellings into one list of tensors, with aliases where only the names differ."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from weightsync._rank.names.conversions import Converted
from weightsync._rank.sources.parts import Held, Spelling

_ALL = (1 << 32) - 1
# Half of a rank's limit on shards. A spelling that would pass it is left out.
_MOST_ALTERNATE_PARTS = 1 << 19


def merge(
    own: Sequence[Converted], others: Iterable[tuple[int, Sequence[Converted]]], prefix: str = ""
) -> tuple[list[Held], list[Held]]:
    """`own`, and the alternates: the tensors that only `others` have. Each of those comes with its mask."""
    tensors = {each.origin: each for each in own}
    names: dict[Hashable, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    left, room = _ALL, _MOST_ALTERNATE_PARTS
    for mask, spelt in others:
        parts = sum(len(each.held.parts) or 1 for each in spelt if each.origin not in tensors)
        # Not every renaming can be undone.
        if parts > room or len({each.held.name for each in spelt}) < len(spelt):
            continue
        left, room = left & ~mask, room - parts
        for each in spelt:
            tensors.setdefault(each.origin, each)
            names[each.origin][each.held.name] |= mask
    for each in own:
        names[each.origin][each.held.name] |= left

    alternates = list(tensors.values())[len(own) :]
    families = _families([*own, *alternates], prefix) if alternates else {}

    def finished(each: Converted) -> Held:
        masks = names[each.origin]
        absent = _ALL & ~sum(masks.values())
        aliases = tuple((prefix + name, mask) for name, mask in masks.items() if name != each.held.name)
        family = families.get(each.sources[0], 0) if absent else 0
        return each.held._replace(name=prefix + each.held.name, spelling=Spelling(absent, aliases, family))

    return list(map(finished, own)), list(map(finished, alternates))


def _families(tensors: Sequence[Converted], prefix: str) -> dict[str, int]:
    """A number for each source. Those that any spelling cuts one tensor from have the same."""
    groups: dict[str, set[str]] = {}
    for sources in {id(each.sources): each.sources for each in tensors}.values():
        joined = set(sources).union(*_distinct(groups[name] for name in sources if name in groups))
        groups |= dict.fromkeys(joined, joined)
    numbers = {id(group): number_of(prefix + min(group)) for group in _distinct(groups.values())}
    return {name: numbers[id(group)] for name, group in groups.items()}


def _distinct(groups: Iterable[set[str]]) -> Iterable[set[str]]:
    return {id(group): group for group in groups}.values()


def number_of(text: str) -> int:
    """The same in every process, and never 0."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") | 1
