"""A short table of every layer's scaling, or of another setting.

A key is a layer's name with its last few numbers replaced by "#", and the key with the most numbers wins.
So one entry serves a projection in every block, or in every expert of one block.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_T = TypeVar("_T", bound=Hashable)


@functools.lru_cache(maxsize=1 << 17)
def _keys(name: str) -> tuple[str, ...]:
    """From the most general to the name itself."""
    words = name.split(".")
    keys = [name]
    for index in reversed(range(len(words))):
        if re.fullmatch("[0-9]+", words[index]):
            words[index] = "#"
            keys.append(".".join(words))
    return tuple(reversed(keys))


def tabulate(scales: Mapping[str, _T]) -> dict[str, _T]:
    table: dict[str, _T] = {}

    def add(names: list[str], depth: int, inherited: _T | None) -> None:
        groups = defaultdict(list)
        for name in names:
            groups[_keys(name)[depth]].append(name)
        for key, group in groups.items():
            counts = Counter(scales[name] for name in group)
            usual = counts.most_common(1)[0][0]
            if usual != inherited:
                table[key] = usual
            if len(counts) > 1:
                add(group, depth + 1, usual)

    add(list(scales), 0, None)
    return table


def look_up(table: Mapping[str, _T], name: str) -> _T | None:
    return next((table[key] for key in reversed(_keys(name)) if key in table), None)


def look_up_among(tables: Sequence[tuple[Mapping[str, _T], set[str]]], name: str) -> _T | None:
    """Each table comes with the blocks that it was made from. One with the layer's block is asked first."""
    block = block_of(name)
    found = (look_up(table, name) for table, blocks in sorted(tables, key=lambda pair: block not in pair[1]))
    return next((value for value in found if value is not None), None)


def block_of(name: str) -> str:
    """The name up to its first number, such as `model.layers.3`. A pipeline stage holds whole blocks."""
    found = re.match(r"(?:[^.]*\.)*?[0-9]+(?![^.])", name)
    return found[0] if found else name


def blocks_of(names: Iterable[str]) -> list[str]:
    return sorted(set(map(block_of, names)))
