"""Finds the trainer's name for an engine's adapted layer, where one side's model lies inside the other's."""

from collections.abc import Iterable, Sequence

from weightsync._proto import window_pb2 as pb
from weightsync._rank.lora.scales import block_of
from weightsync._rank.views import Views

# How a layer's name starts on one side, and how it starts in another spelling.
Starts = list[list[str]]


def starts_of(views: Views) -> Starts:
    pairs = {
        _difference(info.name, alias)
        for info, traits in zip(views.infos, views.traits, strict=True)
        if traits & pb.Shard.ADAPTER
        for alias, _ in info.spelling.aliases
    }
    return [list(pair) for pair in sorted(pairs)]


def trainers_names(
    names: Sequence[str], views: Views, theirs: Iterable[Starts], blocks: set[str]
) -> Sequence[str]:
    """As with tensors, one spelling serves for all: the one under which the trainer knows the most.

    `blocks` are those that the trainer adapts.
    """

    def known(name: str) -> bool:
        return block_of(name) in blocks

    if all(map(known, names)):
        return names
    same = "", ""
    outer = dict.fromkeys([same, *(tuple(pair) for starts in theirs for pair in starts)])
    spellings = (
        [_restarted(_restarted(name, own, other), common, trainers) for name in names]
        for own, other in (same, *starts_of(views))
        for trainers, common in outer
    )
    return max(spellings, key=lambda spelt: sum(map(known, spelt)))


def _restarted(name: str, old: str, new: str) -> str:
    return new + name[len(old) :] if name.startswith(old) else name


def _difference(name: str, alias: str) -> tuple[str, str]:
    """What is left of each without the last words that they share."""
    first, second = name.split("."), alias.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return "".join(f"{word}." for word in first), "".join(f"{word}." for word in second)
