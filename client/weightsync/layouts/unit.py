"""Modules that the engine finalises together, and what its loader writes to them before that."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from weightsync.layouts.attributes import has_memory, unexpanded
from weightsync.layouts.cuts import Cut, Spot, plain
from weightsync.layouts.record import Blank
from weightsync.layouts.replay import Replay, Results, Tensors, as_at_start
from weightsync.layouts.results import Path
from weightsync.shard import Shard, Sliced, Stage


class Unit:
    """`shared` has the live tensor for each that also belongs to a module outside the unit."""

    def __init__(self, replay: Replay, shared: Mapping[Blank, torch.Tensor], *, dummy: bool) -> None:
        self.replay, self.shared, self._dummy = replay, shared, dummy
        self.keys: dict[str, Blank] = {}
        """Its own parameters and buffers, by the keys that they had in the model."""
        self.cuts: list[Cut] = []
        self.fills: list[tuple[Spot, Any]] = []
        self.boxes: dict[Blank, list[Spot]] = {}
        """What the loader writes in each of its own tensors."""
        self.borrowed: set[Blank] = set()
        """The shared tensors that updates write."""
        self.whole = False
        """Whether its tensors go whole to the loader."""

    def kind(self) -> tuple[object, ...]:
        places = self.replay.places
        boxes = ((places[blank], *(spot[1:] for spot in spots)) for blank, spots in self.boxes.items())
        return self.replay.kind(), self.whole, frozenset(map(places.get, self.borrowed)), *boxes

    def is_covered(self, blank: Blank) -> bool:
        spots = {
            *self.boxes.get(blank, ()),
            *(spot for spot, _ in self.fills if self.keys[spot.key] is blank),
        }
        return sum(math.prod(spot.extent) for spot in spots) >= math.prod(blank.shape)

    def stand_ins(self) -> Tensors:
        """For a loader or a finaliser that is only watched. They read nothing of the device's memory."""
        given = {
            blank: survivor
            for blank in self.replay.places.keys() - self.replay.parameters
            if not blank.small and (survivor := blank.survivor()) is not None
        }
        with as_at_start():
            tensors = self.replay.allocate({**given, **self.shared}, "cpu")
            for blank, tensor in tensors.items():
                if blank.small and blank not in self.shared:
                    _write(tensor, blank.values)
            return (
                {blank: blank.around(tensor) for blank, tensor in tensors.items()} | given | dict(self.shared)
            )

    def unloaded(self, given: Mapping[Blank, torch.Tensor]) -> Tensors:
        """Its tensors as the loader would leave them, apart from the checkpoint's values."""
        tensors = self.replay.allocate(given)
        for blank, tensor in tensors.items():
            if blank not in given and (values := self._initial(blank)) is not None:
                _write(tensor, values)
        for spot, value in self.fills:
            if self.keys[spot.key] not in given:
                self.view(spot, tensors).fill_(value)
        return tensors

    def _initial(self, blank: Blank) -> torch.Tensor | None:
        if blank in self.shared:
            return plain(self.shared[blank])
        if blank not in self.boxes:
            live = self.replay.live(self.replay.places[blank])
            return (
                plain(live) if not blank.small and has_memory(live) and blank.is_like(live) else blank.values
            )
        if not (blank.small or self.whole) and self.is_covered(blank):
            return None
        # Padding is at the ends of axes, so a large tensor's last value is that of its padding.
        last_is_loaded = any(_last(spot) == blank.last for spot in self.boxes[blank])
        known = not self._dummy and (blank.small or not last_is_loaded)
        return (
            blank.values
            if known
            else torch.zeros(blank.dtype.itemsize, dtype=torch.uint8, device="cpu").view(blank.dtype)[0]
        )

    def view(self, spot: Spot, tensors: Mapping[Blank, torch.Tensor]) -> torch.Tensor:
        return spot.view({spot.key: tensors[self.keys[spot.key]]})

    def adopt(self, found: Results, tensors: Tensors, dependent: Collection[Path]) -> None:
        """Brings the live model up to date with what finalising `tensors` has given."""
        self.replay.adopt(self.replay.without_untouched(found, tensors, but=dependent), dependent)

    def filled(self, values: Callable[[Cut], torch.Tensor | None]) -> Tensors | None:
        """With the checkpoint's values. None if a large tensor's are not known."""
        tensors = self.unloaded(self.shared)
        for cut in self.cuts:
            if (box := values(cut)) is not None:
                self.view(cut.spot, tensors).copy_(box)
            elif not self.keys[cut.spot.key].small:
                return None
        return tensors

    def derive(self, dependent: Collection[Path]) -> None:
        """Finalises the live tensors again, which is known to leave them as they are."""
        own = {blank: self.replay.live(self.replay.places[blank]) for blank in self.boxes}
        with as_at_start():
            tensors = self.unloaded({**own, **self.shared})
            self.adopt(self.replay.finalise(tensors), tensors, dependent)


def _last(spot: Spot) -> int:
    return spot.start + sum(
        (size - 1) * stride for size, stride in zip(spot.extent, spot.strides, strict=True)
    )


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    writable = unexpanded(tensor)
    writable.copy_(values[tuple(map(slice, writable.shape))] if values.ndim else values)


class UnitStage(Stage):
    def __init__(self, unit: Unit, dependent: Collection[Path], reason: str) -> None:
        self._unit, self._dependent = unit, dependent
        self._tensors: Tensors = {}
        self.shards: list[Shard] = [
            Sliced(
                cut.name,
                torch.empty(cut.extent, dtype=unit.keys[cut.spot.key].dtype, device="meta"),
                cut.offset,
                cut.shape,
                stage=self,
                reason=reason,
            )
            for cut in unit.cuts
        ]

    def open(self) -> Sequence[torch.Tensor]:
        with as_at_start():
            self._tensors = self._unit.unloaded(self._unit.shared)
            return [self._unit.view(cut.spot, self._tensors) for cut in self._unit.cuts]

    def finalise(self) -> None:
        with as_at_start():
            self._unit.adopt(self._unit.replay.finalise(self._tensors), self._tensors, self._dependent)

    def close(self) -> None:
        self._tensors = {}
