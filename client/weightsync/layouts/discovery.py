"""Finds an engine's shards from what its own loader would write."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from weightsync._rank.loader import Load
from weightsync._rank.names.tables import is_table
from weightsync._rank.own_hooks import OwnHooks
from weightsync._rank.sources.overlap import storage_of
from weightsync.errors import LayoutError
from weightsync.layouts import derived, loading, proof
from weightsync.layouts.attributes import tensors_of, views_among
from weightsync.layouts.cuts import Cuts, plain
from weightsync.layouts.derived import Step
from weightsync.layouts.loading import Metas, NotFollowed
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.probe import Notes, undisturbed
from weightsync.shard import Ignored, Loaded, Shard

Gather = Callable[[Any], list[Any]]
"""Gives every rank of a replica the values of all of them, in their order."""


def alone(value: Any) -> list[Any]:
    return [value]


class EngineLayout(OwnHooks):
    """A `Subscriber`'s target. Pass `load=` as well, if `loaded` is not empty."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        checkpoint: Metas,
        unused: Metas,
        notes: Notes | None = None,
        steps: Sequence[Step] = (),
        reason: str = "",
    ) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.unused = unused
        """The checkpoint's tensors that the loader drops on every rank. A trainer may have them or not."""
        self.loaded = (
            checkpoint if notes is None else {name: checkpoint[name] for name in sorted(notes.computed)}
        )
        """The canonical tensors that only the engine's loader can place."""
        self.reason = reason
        """Why the whole model must be loaded and finalised again at each update, if it must."""
        self.dummy = manifest.dummy
        """Whether the engine started without its checkpoint's values."""
        self.proven = notes is None
        """If not, call `prove` before the first update."""
        self.casts = derived.Casts(model)
        self._manifest, self._notes, self._steps = manifest, notes or Notes(), steps
        self._cuts = Cuts(lambda: tensors_of(model), self._notes.cuts)
        # They are made once, because new storage would look like an engine that has moved.
        self._wanted = [_stand_in(name, tensor) for name, tensor in self.loaded.items()]
        # Nothing shows what a loader that could not be followed really drops, so it is given these too.
        self._unused = [
            _stand_in(name, tensor, optional=True) if reason else Ignored.named(name)
            for name, tensor in unused.items()
        ]
        self._placed = {cut.spot.key for cut in self._notes.cuts} | {
            spot.key for spot, _ in self._notes.fills
        }

    def __call__(self) -> list[Shard]:
        return [*self.taken(dummy=self.dummy), *self._unused, *self._other_parameters()]

    def taken(self, *, dummy: bool = False) -> list[Shard]:
        """The shards for what the engine takes from a trainer, in place or through its loader."""
        wanted = [dataclasses.replace(each, dummy=True) for each in self._wanted] if dummy else self._wanted
        return [*self._cuts(dummy=dummy), *wanted]

    def _other_parameters(self) -> list[Shard]:
        tensors, parameters = tensors_of(self.model), dict(self.model.named_parameters())
        placed = {key: tensors[key] for key in sorted(self._placed)}
        settled = self._placed | self._notes.derived | views_among(placed | parameters)
        shards = []
        for key, parameter in parameters.items():
            if key in settled or parameter.numel() == 0:
                continue
            # The agent refuses by name what no loader fills and no trainer has, unless it is excluded.
            filled = bool(self.reason) or key in self._notes.written
            kind, name = (Loaded, f"engine.{key}") if filled else (Shard, key)
            shards.append(
                kind(name, plain(parameter), (0,) * parameter.ndim, parameter.shape, dummy=self.dummy)
            )
        return shards

    def prove(self, reload: Load, gather: Gather = alone) -> "EngineLayout":
        """Returns this layout if the engine's memory bears it out, or else one that loads it whole.

        Every rank calls it. `reload` loads and finalises, and is run on generated values if `dummy` is set.
        """
        if self.dummy:
            self.casts.look()
            reason = proof.against_generated(self.model, self._notes.cuts, self.checkpoint, reload)
        else:
            reason = proof.against_checkpoint(self.model, self._notes.cuts, self._manifest)
        if reason := next(filter(None, gather(reason)), ""):
            whole = EngineLayout(self.model, self._manifest, self.checkpoint, self.unused, reason=reason)
            whole.dummy, whole.casts = self.dummy, self.casts
            return whole
        self.proven = True
        return self

    def fill_padding(self) -> None:
        """Writes the constants that the loader would. Memory that was discarded has lost them."""
        tensors = tensors_of(self.model)
        with torch.inference_mode():
            for spot, value in self._notes.fills:
                spot.view(tensors).fill_(value)

    def prepare(self) -> None:
        self.casts.look()
        self.fill_padding()

    def refresh(self) -> None:
        """Brings what the engine derives from its weights up to date. A `Subscriber` calls it."""
        derived.refresh(self.model, self._steps)
        self.casts.refresh()


def _stand_in(name: str, meta: torch.Tensor, *, optional: bool = False) -> Shard:
    empty = torch.empty((0,) * max(meta.ndim, 1), dtype=meta.dtype, device="cpu")
    return Loaded(name, empty, tuple(empty.shape), tuple(meta.shape) or (1,), wanted=True, optional=optional)


def discover(
    model: nn.Module,
    manifest: Manifest,
    dtype: torch.dtype,
    load: Load,
    *,
    finalise: Step | None = None,
    derive: Step | None = None,
    target: nn.Module | None = None,
    reason: str = "",
    asleep: bool = False,
    gather: Gather = alone,
) -> EngineLayout:
    """Every rank of a replica calls it. `finalise` is what the engine runs once after it has loaded.

    Neither that nor `load` changes the model here. `reason` says why the model must be loaded whole anyway.
    `derive` is the engine's own hook for after a write in place. For a draft model, `target` is the model
    that it may share tensors with. An engine that is `asleep`, or on dummy weights, cannot be compared with
    its checkpoint yet: see `prove`.
    """
    listed = manifest.in_dtype(dtype)
    tensors = _used(model, listed, load, target, gather)
    unused = {name: meta for name, meta in listed.items() if name not in tensors}
    notes = finalised = Notes()
    try:
        if not reason:
            notes, finalised = _follow(model, tensors, load, finalise)
    except NotFollowed as error:
        reason = str(error)
    if reason := next(filter(None, gather(reason)), ""):
        return EngineLayout(model, manifest, tensors, unused, reason=reason)

    notes.written |= notes.derived & {cut.spot.key for cut in notes.cuts}
    if not all(gather(_derives_again(model, tensors, load, notes))):
        notes.written |= notes.read | notes.derived
    _agree_on_loaded(notes, gather)
    if notes.computed and not all(gather(_takes_part(model, tensors, load, notes))):
        reason = f"its loader must be given {min(notes.computed)}, and does not do its work on a part"
        return EngineLayout(model, manifest, tensors, unused, reason=reason)
    notes.derived = (notes.derived - notes.written) | finalised.derived
    filled, parameters = set[str]().union(*notes.routes.values()), dict(model.named_parameters())
    if derive is not None and parameters.keys() - filled:
        with undisturbed(model) as watch, contextlib.suppress(Exception):
            derive()
        notes.derived |= watch.notes.derived - filled

    steps: list[Callable[[], object]] = []
    if sources := {cut.name for cut in notes.cuts if cut.spot.key in notes.read}:
        cuts = [cut for cut in notes.cuts if cut.name in sources]
        steps.append(functools.partial(derived.load_again, model, cuts, load))
    outdated = finalised.read & (filled | parameters.keys()) or (
        (steps or notes.computed) and finalised.used & notes.changed
    )
    steps += filter(None, [derive, finalise if outdated else None])
    layout = EngineLayout(model, manifest, tensors, unused, notes, steps)
    return layout if asleep or manifest.dummy else layout.prove(load, gather)


def _used(model: nn.Module, listed: Metas, load: Load, target: nn.Module | None, gather: Gather) -> Metas:
    """The tensors that some rank's loader takes. A draft model takes none into what it shares."""
    tensors = {name: meta for name, meta in listed.items() if not is_table(name, meta.ndim)}
    try:
        routes, failure = loading.routes(model, tensors, load), ""
    except NotFollowed as error:
        routes, failure = {name: set() for name in tensors}, str(error)
    if target is None:
        # A tied head is dropped too, but a trainer whose head is its own must not go unnoticed.
        tied = {key for key, _ in model.named_parameters(remove_duplicate=False)} - tensors_of(model).keys()
        used = routes.keys() | {name for key in tied for name in _endings(key)}
    elif failure := next(filter(None, gather(failure)), ""):
        raise LayoutError(f"It could overwrite what it shares with the model, as {failure}.")
    else:
        theirs = set(map(storage_of, target.parameters()))
        shared = {key for key, parameter in model.named_parameters() if storage_of(parameter) in theirs}
        used = {name for name, keys in routes.items() if not keys & shared}
    used = set().union(*gather(used))
    return {name: meta for name, meta in tensors.items() if name in used}


def _endings(key: str) -> list[str]:
    return [key.split(".", skipped)[-1] for skipped in range(key.count(".") + 1)]


def _follow(model: nn.Module, tensors: Metas, load: Load, finalise: Step | None) -> tuple[Notes, Notes]:
    """What loading does, and what finalising does. That may read parameters, and derive others from them."""
    failure = ""
    with undisturbed(model) as watch:
        try:
            if finalise is not None:
                finalise()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    after = watch.notes
    changed = after.written | {spot.key for spot, _ in after.fills} | after.derived & after.read
    _check_not_reworked(model, changed | (after.read | after.derived if failure else set()))
    if failure:
        raise NotFollowed(f"what the engine does after loading cannot be followed ({failure})")
    notes = loading.trace(model, tensors, load)
    _check_not_reworked(model, after.derived & notes.written.union(*notes.routes.values()))
    return notes, after


def _check_not_reworked(model: nn.Module, keys: set[str]) -> None:
    if first := next((key for key, _ in model.named_parameters() if key in keys), None):
        raise NotFollowed(f"the engine reworks {first} after loading it")


def _derives_again(model: nn.Module, tensors: Metas, load: Load, notes: Notes) -> bool:
    """Whether the loader, given only the tensors that it derives from, derives as much and does no harm."""
    sources = {cut.spot.key for cut in notes.cuts} & notes.read - notes.written
    if not sources:
        return True
    names = {cut.name for cut in notes.cuts if cut.spot.key in sources}
    try:
        again = loading.trace(model, {name: meta for name, meta in tensors.items() if name in names}, load)
    except NotFollowed:
        return False
    changed = again.derived | {spot.key for spot, _ in again.fills} - sources
    harmed = again.computed or again.written or changed & set[str]().union(*notes.routes.values())
    return sources <= again.read and not harmed


def _takes_part(model: nn.Module, tensors: Metas, load: Load, notes: Notes) -> bool:
    """Whether the loader, given only the tensors that it must place, derives as much from them."""
    try:
        again = loading.trace(
            model, {name: tensors[name] for name in tensors if name in notes.computed}, load
        )
    except NotFollowed:
        return False
    loaded = set[str]().union(*(notes.routes[name] for name in notes.computed))
    return loaded & notes.read <= again.read and _derives_again(model, tensors, load, notes)


def _agree_on_loaded(notes: Notes, gather: Gather) -> None:
    """A tensor of the engine is either written in place or left to the loader, and on all ranks alike."""
    loaded: set[str] = set()
    while True:
        notes.written |= {cut.spot.key for cut in notes.cuts if cut.name in loaded}
        notes.computed |= {cut.name for cut in notes.cuts if cut.spot.key in notes.written}
        if (agreed := set().union(*gather(notes.computed))) == loaded:
            break
        loaded = agreed
    notes.cuts = [cut for cut in dict.fromkeys(notes.cuts) if cut.name not in loaded]
    notes.fills = [(spot, value) for spot, value in notes.fills if spot.key not in notes.written]
    notes.computed = loaded
