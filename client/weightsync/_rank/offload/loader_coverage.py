"""Tracks which tensors an engine's loader rewrites in full. An offload need not save those."""

from collections.abc import Callable, Iterable

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.binding import Binding
from weightsync._rank.offload.load_watch import Key, LoadWatch


def _key(shard: pb.Shard) -> Key:
    return shard.name, tuple(shard.offset)


class LoaderCoverage:
    """One load is watched for each set of tensors that the loader is given."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._known = LoadWatch({})
        self._given: pb.Layout | None = None  # the loader's input in the load that `_known` watched
        self._next: LoadWatch | None = None
        self._required: set[Key] = set()  # shards with no saved copy, which the next load must rewrite

    def prepare(self, given: pb.Layout) -> None:
        """Call it before a load, while the engine's tensors are still bound."""
        self._next = LoadWatch(tensors) if given != self._given and (tensors := self._tensors()) else None

    def run(self, load: Callable[[], None], given: pb.Layout) -> None:
        watch, self._next = self._next, None
        if watch is None:
            return load()
        watch.run(load)
        self._binding.refresh()
        watch.conclude(self._tensors())
        self._binding.drop()
        self._known, self._given = watch, pb.Layout.FromString(given.SerializeToString())

    def mark(self, shards: Iterable[pb.Shard], *, offloading: bool) -> None:
        marked = [s for s in shards if s.traits & pb.Shard.LOADED and self._known.rewrites(_key(s))]
        for shard in marked:
            shard.traits |= pb.Shard.REWRITTEN
        if offloading:
            self._required = set(map(_key, marked))

    def require(self, shards: Iterable[pb.Shard]) -> None:
        """The next load must rewrite these shards, as their saved copies are lost."""
        self._required |= set(map(_key, shards))

    def confirm(self) -> None:
        """Call it after the load. Raises unless every required shard was rewritten."""
        for name, _ in sorted(key for key in self._required if not self._known.rewrites(key)):
            raise errors.CheckError(
                f"there is no source for {name}: no copy is left from before the engine was offloaded or "
                "scrambled, and the loader was not seen to write all of it. If spec.transfer.exclude has "
                "grown since, undo that and publish again. Otherwise restart the engine."
            )
        self.require_nothing()

    def require_nothing(self) -> None:
        self._required = set()

    def _tensors(self) -> dict[Key, torch.Tensor]:
        views = self._binding.views
        loaded = [number for number, traits in enumerate(views.traits) if traits & pb.Shard.LOADED]
        return {
            (views.infos[n].name, views.infos[n].offset): views.tensors[n]
            for n in loaded
            if views.infos[n].is_own and views.tensors[n].numel()
        }
