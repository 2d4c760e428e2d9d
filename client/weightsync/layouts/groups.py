"""Hands an engine's loader the tensors of reworked modules, a few modules at a time."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightsync._rank.loader import Load, Weights
from weightsync.errors import LayoutError
from weightsync.layouts.probe import Notes
from weightsync.layouts.unit import Unit


class Group(NamedTuple):
    """The loader is given `names` together, and they reach no other unit than these."""

    units: list[Unit]
    names: set[str]


def needs_of(
    units: Sequence[Unit], notes: Notes, reach: Mapping[str, set[str]], blind: set[str]
) -> dict[Unit, set[str]]:
    """The units that the loader must fill, with the names that it takes for each.

    `reach` has the keys that each name goes to. Where those of `blind` go is not known.
    """
    owners = {key: unit for unit in units for key in unit.keys}
    needs: dict[Unit, set[str]] = defaultdict(set)
    for name in notes.computed:
        for key in reach.get(name, set()) & owners.keys():
            needs[owners[key]].add(name)
    if blind:
        filled: Counter[str] = Counter()
        for spot in {*(cut.spot for cut in notes.cuts), *(spot for spot, _ in notes.fills)}:
            filled[spot.key] += math.prod(spot.extent)
        for key, unit in owners.items():
            if (blank := unit.keys[key]) in unit.replay.parameters and filled[key] < math.prod(blank.shape):
                needs[unit] |= blind
    return needs


def grouped(needs: Mapping[Unit, Iterable[str]]) -> list[Group]:
    by_name: dict[str, Group] = {}
    for unit, names in needs.items():
        group = Group([unit], set(names))
        for other in {id(by_name[name]): by_name[name] for name in group.names & by_name.keys()}.values():
            group = Group(other.units + group.units, other.names | group.names)
        by_name.update(dict.fromkeys(group.names, group))
    return list({id(group): group for group in by_name.values()}.values())


def load_in_groups(
    groups: Sequence[Group],
    load_group: Callable[[Sequence[Unit], Load, Weights], None],
    load: Load,
    weights: Weights,
) -> Any:
    """A group's tensors wait in host memory until it has them all. The others go to `load` as they come."""
    numbers = {name: number for number, group in enumerate(groups) for name in group.names}
    waiting: dict[int, dict[str, torch.Tensor]] = {}

    def others() -> Weights:
        for name, tensor in weights:
            if (number := numbers.get(name)) is None:
                yield name, tensor
                continue
            waiting.setdefault(number, {})[name] = tensor
            if len(waiting[number]) == len(groups[number].names):
                load_group(groups[number].units, load, iter(waiting.pop(number).items()))

    rest, result = others(), None
    if (first := next(rest, None)) is not None:
        result = load(itertools.chain([first], rest))
    for number, held in waiting.items():
        raise LayoutError(
            f"the engine finalises {groups[number].units[0].replay.key} as a whole, and the update has "
            f"{min(held)} but not {min(groups[number].names - held.keys())}. Sync both or neither."
        )
    return result
