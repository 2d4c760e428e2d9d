"""Decides at each publish which shards' marks (a bit for each element that may have changed) are valid."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank import devices
from weightsync._rank.adamw.checksum import checksum
from weightsync._rank.adamw.marks import Marks
from weightsync._rank.adamw.memory import to_host
from weightsync._rank.adamw.owners import Optimizers, Owned, Owners
from weightsync._rank.adamw.watch import EDITED, StepWatch, Track
from weightsync._rank.executors.table import MARKS
from weightsync._rank.sources.parts import Ints
from weightsync._rank.views import Views

__all__ = ["NOT_FOLLOWED", "Detector", "Optimizers", "Placed"]

NOT_FOLLOWED = "its steps have not been followed since the last version"


class Placed(NamedTuple):
    """Where a shard's elements lie in some marks."""

    marks: Marks
    start: int
    strides: Ints
    device: int  # of the shard


class _Place(NamedTuple):
    """Where a shard lies in a parameter. It stays the same when the parameter moves."""

    key: int
    start: int
    strides: tuple[int, ...]


_Box = tuple[str, tuple[int, ...], tuple[int, ...]]  # a shard's name, offset and extent


@dataclass
class _FromVersion:
    """The last published version. Marks record changes from it."""

    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    tracks: dict[int, Track] = field(default_factory=dict)
    places: set[tuple[_Box, _Place]] = field(default_factory=set)
    version: int = 0


class Detector:
    """Does nothing until its first `prepare`, and keeps none of the trainer's memory alive."""

    def __init__(self, optimizer: Optimizers | None) -> None:
        self._optimizer = optimizer
        self._from = _FromVersion()
        self._next: _FromVersion | None = None
        self._watches: list[StepWatch] = []

    def prepare(
        self,
        views: Views,
        casts: Sequence[pb.Cast],
        computed: Collection[int],
        out: pb.Marks,
        derive: Callable[[Sequence[Placed | str]], Sequence[Placed | str]] | None = None,
    ) -> "Marked":
        """`casts` has each dtype in which this rank fills each shard.

        `derive` is given each shard's marks, or why it has none, and gives the same for further shards.
        """
        self._next = None
        wanted: dict[int, set[torch.dtype]] = defaultdict(set)
        for cast in casts:
            if isinstance(dtype := getattr(torch, cast.dtype, None), torch.dtype):
                wanted[cast.shard].add(dtype)

        owners = Owners(self._optimizer)
        reasons: dict[int, str] = {}
        places: dict[int, tuple[_Box, _Place]] = {}
        dtypes: dict[Owned, set[torch.dtype]] = defaultdict(set)
        for shard, (info, view) in enumerate(zip(views.infos, views.tensors, strict=True)):
            if shard in computed:
                reasons[shard] = (
                    "it is computed" if shard in views.computed else "an adapter is merged into it"
                )
            elif isinstance(found := owners.find(view), str):
                reasons[shard] = found
            elif shard not in wanted:
                reasons[shard] = "this rank does not send it"
            else:
                owned, start = found
                if owned.rounded:  # Whatever the engine holds is a cast of the model's own rounded values.
                    wanted[shard] = {view.dtype}
                dtypes[owned] |= wanted[shard]
                places[shard] = (info.name, info.offset, info.extent), _Place(owned.key, start, view.stride())

        upcoming = _FromVersion(owners.optimizers, _fresh_tracks(dtypes), set(places.values()))
        marked: dict[int, Placed] = {}
        for shard, (box, place) in places.items():
            if reason := self._why_unmarked(box, place, wanted[shard], upcoming.tracks[place.key]):
                reasons[shard] = reason
            else:
                device = devices.device_of(views.tensors[shard])
                marked[shard] = Placed(self._from.tracks[place.key].marks, place.start, place.strides, device)
        shards = [marked.get(shard) or reasons[shard] for shard in range(len(views.infos))]
        if derive is not None:
            shards += derive(shards)

        numbers: dict[str, int] = {}
        out.unmarked[:] = [
            numbers.setdefault(each, len(numbers) + 1) if isinstance(each, str) else 0 for each in shards
        ]
        out.reasons[:] = numbers
        out.since = self._from.version
        self._next = upcoming
        return Marked({shard: each for shard, each in enumerate(shards) if not isinstance(each, str)})

    def published(self, version: int) -> None:
        """Forgets the marks. If this publish was prepared, new ones are kept from here."""
        upcoming = self._next
        # The hooks stay if they can: a publish from another hook must not change the list that torch is in.
        if upcoming is None or upcoming.optimizers != [watch.optimizer for watch in self._watches]:
            self.close()
        if upcoming is not None:
            upcoming.version, self._from, self._next = version, upcoming, None
            self._watches = self._watches or [StepWatch(optimizer) for optimizer in upcoming.optimizers]
            for watch in self._watches:
                watch.follow(upcoming.tracks)

    def close(self) -> None:
        for watch in self._watches:
            watch.close()
        self._from, self._next, self._watches = _FromVersion(), None, []

    def _why_unmarked(self, box: _Box, place: _Place, dtypes: set[torch.dtype], now: Track) -> str:
        """Why a shard's marks may not cover its changes, or nothing."""
        track = self._from.tracks.get(place.key)
        if track is None or (box, place) not in self._from.places:
            return NOT_FOLLOWED
        if track.lost:
            return track.lost
        if (track.checksum, track.dtype, track.marks.count) != (now.checksum, now.dtype, now.marks.count):
            return EDITED
        if not dtypes <= track.dtypes:
            return "its marks were kept for another dtype"
        return ""


def _fresh_tracks(dtypes: Mapping[Owned, set[torch.dtype]]) -> dict[int, Track]:
    sums = to_host([checksum(owned.values, owned.values.dtype) for owned in dtypes])
    return {
        owned.key: Track(Marks(len(owned.values)), frozenset(casts), owned.values.dtype, value)
        for (owned, casts), value in zip(dtypes.items(), sums, strict=True)
    }


class Marked:
    """The marks of one publish, for the executors."""

    def __init__(self, marked: Mapping[int, Placed]) -> None:
        self._marked = marked
        self._packed = {shard: each.marks.packed(each.device) for shard, each in marked.items()}

    def table(self, size: int) -> bytes:
        table = bytearray(MARKS.pack(0, -1) * size)
        for shard, packed in self._packed.items():
            address = 0 if packed is None else packed.data_ptr()
            MARKS.pack_into(table, shard * MARKS.size, address, self._marked[shard].start)
        return bytes(table)

    def write(self, shard: int, offset: Ints, extent: Ints, out: torch.Tensor) -> None:
        marks, start, strides, _ = self._marked[shard]
        marks.write(start + sum(map(operator.mul, offset, strides)), extent, strides, out)
