"""The modules of a model that its engine reworks after loading, each in the tier that suits it."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from weightsync._rank.loader import Load, Weights
from weightsync._rank.sources.overlap import storage_of
from weightsync.layouts import dry_run, trials, verdict
from weightsync.layouts.attributes import entries, has_memory, held_in, same_bits, tensors_of
from weightsync.layouts.cuts import Cut, Spot
from weightsync.layouts.loading import NotFollowed
from weightsync.layouts.probe import Notes
from weightsync.layouts.record import Before, Blank, record_of
from weightsync.layouts.replay import Alias, Finaliser, Replay, Results, as_at_start, dressed
from weightsync.layouts.results import Path
from weightsync.layouts.unit import Unit, UnitStage
from weightsync.layouts.verdict import Home, Tier, Verdict
from weightsync.shard import Shard

_NUMBER = re.compile(r"\b\d+\b")


class Repacking:
    """It passes over the modules that finalising leaves alone. For a draft, `target` is the model."""

    def __init__(
        self,
        model: nn.Module,
        finalisers: Sequence[Finaliser] = (),
        target: nn.Module | None = None,
        *,
        dummy: bool = False,
    ) -> None:
        self._model = model
        self._targets = set(map(storage_of, target.parameters())) if target is not None else set()
        self.units: list[Unit] = []
        self.unrecorded: list[Finaliser] = []
        self.failure = ""
        """Why the units cannot be finalised one at a time, if they cannot."""
        self._verdicts: dict[Unit, Verdict] = {}
        self._stages: dict[Unit, UnitStage] = {}
        self._read_as_loaded: set[Unit] = set()
        self._kinds: dict[Unit, object] = {}
        self._homes: dict[str, Callable[[], Any]] = {}
        self.cuts: list[Cut] = []
        """Of the units that are written in place. Their keys are those of `homes`."""
        self.fills: list[tuple[Spot, Any]] = []
        self._as_loaded: dict[str, torch.Tensor] = {}
        if finalisers:
            self._find_units(finalisers, target, dummy)

    def _find_units(self, finalisers: Sequence[Finaliser], target: nn.Module | None, dummy: bool) -> None:
        record, keys = record_of(self._model), {module: key for key, module in self._model.named_modules()}
        theirs = set(target.modules()) if target is not None else set()
        owners: dict[object, set[nn.Module]] = defaultdict(set)
        for module in (*keys, *theirs):
            for each in module._parameters.values():
                owners["live", id(each)].add(module)
            for table, before in () if module in theirs else record.get(module, ()):
                for blank in before.values() if table is module._parameters else ():
                    owners[getattr(blank, "storage", None)].add(module)
        aliases = _aliases(self._model, record, keys)
        quiet: dict[object, bool] = {}
        for finaliser in (each for each in finalisers if theirs.isdisjoint(each.modules)):
            if not all(module in record for module in finaliser.modules):
                self.unrecorded.append(finaliser)
                continue
            replay = Replay(finaliser, record, keys, aliases)
            unit = Unit(replay, self._shared(replay, owners), dummy=dummy)
            if dry_run.has_its_floats(replay):
                if (kind := replay.kind()) not in quiet:
                    quiet[kind] = dry_run.is_quiet(self._model, unit)
                if quiet[kind]:
                    continue
            self.units.append(unit)

    def _shared(self, replay: Replay, owners: Mapping[object, set[nn.Module]]) -> dict[Blank, torch.Tensor]:
        shared, inside = {}, set(replay.modules)
        for blank, place in replay.places.items():
            live = replay.live(place)
            if blank.is_like(live) and owners.get(("live", id(live)), inside) - inside:
                shared[blank] = live
            elif owners.get(blank.storage, inside) - inside and blank.end > blank.begin:
                if (survivor := blank.survivor()) is not None:
                    shared[blank] = survivor
                elif blank in replay.parameters:
                    self.failure = f"the engine reworks {replay.label(place)}, which another module shares"
        return shared

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Inside it, the units have stand-ins for the tensors that the loader wrote."""
        with contextlib.ExitStack() as stack:
            blanks: dict[int, tuple[Unit, Blank]] = {}
            for unit in self.units:
                tensors = unit.stand_ins()
                stack.enter_context(unit.replay.installed(tensors))
                blanks |= {
                    id(tensor): (unit, blank) for blank, tensor in tensors.items() if blank not in unit.shared
                }
            self._as_loaded = tensors_of(self._model) if self.units else {}
            for key, tensor in self._as_loaded.items():
                if id(tensor) in blanks:
                    unit, blank = blanks[id(tensor)]
                    unit.keys[key] = blank
            yield

    def take(self, notes: Notes, whole: Sequence[Unit]) -> None:
        """Moves the units' cuts and fills out of `notes`. The units of `whole` go to the loader."""
        owners = {key: unit for unit in self.units for key in unit.keys}
        written = {cut.spot.key for cut in notes.cuts} | notes.written
        loaded = {storage_of(tensor) for key, tensor in self._as_loaded.items() if key in written}
        loaded |= self._targets
        live = tensors_of(self._model)
        for key in (written & self._as_loaded.keys()) - owners.keys():
            if live.get(key) is not self._as_loaded[key]:
                raise NotFollowed(f"the engine reworks {key}, which another module shares")
        self._as_loaded = {}
        for unit in whole:
            unit.whole = True
        for key in (notes.derived - notes.written) & owners.keys():
            raise NotFollowed(f"the engine's loader derives {key}, which is then reworked")
        for cut in (cut for cut in notes.cuts if cut.spot.key in owners):
            unit = owners[cut.spot.key]
            unit.cuts.append(cut)
            unit.boxes.setdefault(unit.keys[cut.spot.key], []).append(cut.spot)
        for spot, value in (fill for fill in notes.fills if fill[0].key in owners):
            owners[spot.key].fills.append((spot, value))
        reached = set[str]().union(*notes.routes.values())
        for unit in self.units:
            unit.borrowed = {blank for blank, tensor in unit.shared.items() if storage_of(tensor) in loaded}
            for key, blank in unit.keys.items() if unit.whole else ():
                if key in reached or (blank in unit.replay.parameters and blank.dtype.is_floating_point):
                    unit.boxes[blank] = [Spot(key, blank.shape, blank.strides, 0)]
        notes.cuts = [cut for cut in notes.cuts if cut.spot.key not in owners]
        notes.fills = [fill for fill in notes.fills if fill[0].key not in owners]

    def must_leave(self, storages: set[int]) -> None:
        """Notes the units that a hook reads, which expects them as they were loaded."""
        for unit in self.units:
            parameters = (
                each for module in unit.replay.modules for each in held_in(module._parameters).values()
            )
            self._read_as_loaded.update([] if storages.isdisjoint(map(storage_of, parameters)) else [unit])

    def decide(self, *, asleep: bool) -> bool:
        """Returns whether any unit's tier has changed. While `asleep`, the tiers are guessed."""
        before, verdicts, known = self._verdicts, dict[Unit, Verdict](), dict[object, Verdict]()
        weights = set(map(storage_of, held_in(dict(self._model.named_parameters())).values()))
        with as_at_start():
            for number, unit in enumerate(self.units):
                kind = self._kinds[unit] = unit.kind()
                seed = len(trials.SEEDS) * number
                found = verdict.guess(unit) if asleep else verdict.judge(unit, weights, known.get(kind), seed)
                known.setdefault(kind, found)
                if found.tier is not Tier.LEFT and unit in self._read_as_loaded:
                    raise NotFollowed(f"the engine derives from {unit.replay.key} before it reworks that")
                verdicts[unit] = found
        self._verdicts, self._stages, self._homes, self.cuts, self.fills = verdicts, {}, {}, [], []
        for unit in (unit for unit in self.units if not unit.whole):
            self._lay_out(unit, verdicts[unit])
        return any(found.tier is not self._verdicts[unit].tier for unit, found in before.items())

    def _lay_out(self, unit: Unit, found: Verdict) -> None:
        replay, reason = unit.replay, f"the engine {found.how} {_NUMBER.sub('*', unit.replay.key)}"
        if found.tier is Tier.STAGED:
            self._stages[unit] = UnitStage(unit, found.dependent, reason)
        elif found.tier is Tier.LEFT:
            self.cuts += unit.cuts
            self.fills += [fill for fill in unit.fills if unit.keys[fill[0].key] in unit.boxes]
            for key in {cut.spot.key for cut in unit.cuts}:
                self._homes[key] = functools.partial(replay.live, replay.places[unit.keys[key]])
        for cut in unit.cuts if found.tier is Tier.ARRANGED else ():
            for home, (corner, extent, spot) in found.pieces_of(unit, cut.spot):
                key = f"{replay.label(home.path)} as {home.dtype}"
                self._homes[key] = functools.partial(_live_flat, replay, home)
                offset = tuple(at + step for at, step in zip(cut.offset, corner, strict=True))
                box = None if spot.extent == extent else extent
                self.cuts.append(
                    Cut(spot._replace(key=key), cut.name, offset, cut.shape, box=box, reason=reason)
                )

    def homes(self) -> dict[str, torch.Tensor]:
        return {key: tensor for key, find in self._homes.items() if has_memory(tensor := find())}

    def sliced(self) -> list[Shard]:
        return [shard for stage in self._stages.values() for shard in stage.shards]

    def finalised(self) -> dict[str, torch.Tensor]:
        """The tensors that finalising has left in the units."""
        paths = ((unit.replay, path) for unit, found in self._verdicts.items() for path in found.held)
        return held_in({replay.label(path): replay.live(path) for replay, path in paths})

    def dependent(self, *, derived: bool) -> set[str]:
        """The keys of those that change with the weights: the ones that `refresh` writes, or the others."""
        return {
            unit.replay.label(path)
            for unit, found in self._verdicts.items()
            if derived == (found.derives and not unit.whole)
            for path in found.dependent
        }

    def parameters(self) -> set[int]:
        """The ids of the units' live parameters."""
        modules = (module for unit in self.units for module in unit.replay.modules)
        return {id(each) for module in modules for each in module._parameters.values()}

    def refresh(self) -> None:
        for unit, found in self._verdicts.items():
            if found.derives:
                unit.derive(found.dependent)

    def load(self, units: Sequence[Unit], load: Load, weights: Weights) -> None:
        """Runs the engine's loader, which must be given all that `units` need, and then finalises them."""
        with as_at_start():
            with contextlib.ExitStack() as stack:
                tensors = [unit.unloaded(unit.shared) for unit in units]
                finalisers = [
                    stack.enter_context(unit.replay.installed(dressed(own) | dict(unit.shared)))
                    for unit, own in zip(units, tensors, strict=True)
                ]
                load(weights)
                found = [finalise() for finalise in finalisers]
            for unit, own, results in zip(units, tensors, found, strict=True):
                unit.adopt(results, own, self._verdicts[unit].dependent)

    def check_stages(self, values: Callable[[Cut], torch.Tensor | None]) -> str:
        """Given the values that the engine has loaded, one stage of each kind must give what it holds."""
        with as_at_start():
            for unit in {self._kinds[unit]: unit for unit in self._stages}.values():
                if (path := _first_wrong(unit, self._verdicts[unit], values)) is not None:
                    return f"{unit.replay.label(path)} is not what finalising its module alone gives"
        return ""


def _first_wrong(unit: Unit, found: Verdict, values: Callable[[Cut], torch.Tensor | None]) -> Path | None:
    def finalise() -> Results:
        return {} if (tensors := unit.filled(values)) is None else unit.replay.finalise(tensors)

    first = finalise()
    wrong = [
        path
        for path in found.dependent & first.keys()
        if first[path].is_tensor and not same_bits(*first[path])
    ]
    # Scratch memory that finalising leaves uninitialised changes between runs, and not with the values.
    again, other = (finalise(), trials.run(unit, trials.uniform)) if wrong else ({}, {})
    return next(
        (path for path in wrong if first[path].equals(again[path]) and not first[path].equals(other[path])),
        None,
    )


def _aliases(
    model: nn.Module, record: Mapping[nn.Module, list[Before]], keys: Mapping[nn.Module, str]
) -> dict[int, list[Alias]]:
    blanks = [
        Alias(keys[module], table, name, blank)
        for module, tables in record.items()
        for table, before in tables
        for name, blank in before.items()
        if isinstance(blank, Blank)
    ]
    registered = {id(module._parameters) for module in record}
    dropped = {each.blank.storage for each in blanks if id(each.table) in registered}
    dropped -= set(map(storage_of, held_in(dict(model.named_parameters())).values()))
    aliases = defaultdict(list)
    for each in (each for each in blanks if each.blank.storage in dropped):
        if has_memory(kept := each.blank.survivor()) and entries(each.table).get(each.name) is kept:
            aliases[each.blank.storage].append(each)
    return aliases


def _live_flat(replay: Replay, home: Home) -> torch.Tensor | None:
    return home.flat(live) if has_memory(live := replay.live(home.path)) else None
