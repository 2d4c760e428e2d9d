"""Finds an engine's shards from what its own loader would write."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from weightsync._rank.loader import Load
from weightsync._rank.names.tables import is_table
from weightsync._rank.quantized.declaration import formats_of
from weightsync._rank.sources.overlap import storage_of
from weightsync.errors import LayoutError
from weightsync.layouts import derived, groups, loading
from weightsync.layouts.agreement import Gather, alone, on_all_ranks
from weightsync.layouts.attributes import held_in, tensors_of
from weightsync.layouts.derived import Step
from weightsync.layouts.engine_layout import EngineLayout, Followed
from weightsync.layouts.loading import Metas, NotFollowed
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.probe import Notes, undisturbed
from weightsync.layouts.repacking import Repacking
from weightsync.layouts.replay import Finaliser
from weightsync.layouts.unit import Unit

__all__ = ["EngineLayout", "Gather", "alone", "discover"]

Routes = Mapping[str, set[str]]


def discover(
    model: nn.Module,
    manifest: Manifest,
    dtype: torch.dtype,
    load: Load,
    *,
    finalisers: Sequence[Finaliser] = (),
    finalise: Step | None = None,
    derive: Step | None = None,
    target: nn.Module | None = None,
    reason: str = "",
    asleep: bool = False,
    gather: Gather = alone,
) -> EngineLayout:
    """Every rank of a replica calls it. None of the engine's code that it runs changes the model.

    `finalisers` are what the engine does to single modules after loading, and need a `recording` of that.
    `finalise` is anything else that it runs once after loading. `reason` says why the model must be
    loaded whole anyway. `derive` is the engine's own hook for after a write in place. For a draft model,
    `target` is the model that it may share tensors with. An engine that is `asleep`, or on dummy weights,
    cannot be compared with its checkpoint yet: see `prove`.
    """
    if manifest.quantization is not None:
        formats_of(manifest.quantization, manifest.float_type)  # It refuses what no trainer produces.
    repacking = Repacking(model, () if reason else finalisers, target, dummy=manifest.dummy)
    with repacking.as_loaded():
        manifest = manifest.as_built(model, dtype, load, gather)
        listed = manifest.in_dtype(dtype)
        tensors, routes = _used(model, listed, load, target, gather)
    unused = {name: meta for name, meta in listed.items() if name not in tensors}
    try:
        with on_all_ranks(gather):
            if reason or repacking.failure:
                raise NotFollowed(reason or repacking.failure)
        rest = [*(each.run for each in repacking.unrecorded), *filter(None, [finalise])]
        followed = _follow(model, tensors, load, routes, repacking, rest, derive, gather, asleep=asleep)
    except NotFollowed as error:
        return EngineLayout(model, manifest, tensors, unused, reason=str(error))
    layout = EngineLayout(model, manifest, tensors, unused, followed)
    return layout if asleep or manifest.dummy else layout.prove(load, gather)


def _follow(
    model: nn.Module,
    tensors: Metas,
    load: Load,
    routes: Routes,
    repacking: Repacking,
    finalise: Sequence[Step],
    derive: Step | None,
    gather: Gather,
    *,
    asleep: bool,
) -> Followed:
    with on_all_ranks(gather):
        finalised = _watch(model, finalise)
    with repacking.as_loaded():
        with on_all_ranks(gather):
            notes = loading.trace(model, tensors, load)
            _check_not_reworked(model, finalised.derived & notes.written.union(*notes.routes.values()))
        needs = _leave_to_loader(model, tensors, load, notes, routes, repacking.units, gather)
    with on_all_ranks(gather):
        repacking.take(notes, list(needs))
        notes.derived = (notes.derived - notes.written) | finalised.derived
        filled, parameters = set[str]().union(*notes.routes.values()), dict(model.named_parameters())
        if derive is not None and (repacking.units or parameters.keys() - filled):
            made, read = _watch_deriving(model, derive)
            notes.derived |= made - filled
            repacking.must_leave(read)
        repacking.decide(asleep=asleep)

    steps: list[Step] = []
    if sources := {cut.name for cut in notes.cuts if cut.spot.key in notes.read}:
        cuts = [cut for cut in notes.cuts if cut.name in sources]
        steps.append(functools.partial(derived.load_again, model, cuts, load))
    outdated = finalised.read & (filled | parameters.keys()) or (
        (steps or notes.computed) and finalised.used & notes.changed
    )
    steps += [*filter(None, [derive]), *(finalise if outdated else ())]
    return Followed(load, notes, repacking, groups.grouped(needs), steps, guessed=asleep)


def _leave_to_loader(
    model: nn.Module,
    tensors: Metas,
    load: Load,
    notes: Notes,
    routes: Routes,
    units: Sequence[Unit],
    gather: Gather,
) -> dict[Unit, set[str]]:
    """Settles `notes.computed`. Returns the units that go to the loader, with their names."""
    keys, reworked = {cut.spot.key for cut in notes.cuts}, {key for unit in units for key in unit.keys}
    notes.written |= (notes.derived | notes.read & reworked) & keys
    if not all(gather(_derives_again(model, tensors, load, notes))):
        notes.written |= notes.read | notes.derived
    reach = {name: routes.get(name, set()) | notes.routes.get(name, set()) for name in tensors}
    needs = _agree_on_loaded(notes, units, reach, gather)
    if notes.computed and not all(gather(_takes_part(model, tensors, load, notes))):
        raise NotFollowed(
            f"its loader must be given {min(notes.computed)}, and does not do its work on a part"
        )
    return needs


def _used(
    model: nn.Module, listed: Metas, load: Load, target: nn.Module | None, gather: Gather
) -> tuple[Metas, Routes]:
    """The tensors that some rank's loader takes, and where to. A draft takes none into what it shares."""
    # No update changes a shape, and fused modules keep only one of theirs.
    tensors = {
        name: meta
        for name, meta in listed.items()
        if not (is_table(name, meta.ndim) or name.endswith(".weight_shape"))
    }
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
    return {name: meta for name, meta in tensors.items() if name in used}, routes


def _endings(key: str) -> list[str]:
    return [key.split(".", skipped)[-1] for skipped in range(key.count(".") + 1)]


def _watch(model: nn.Module, finalise: Sequence[Step]) -> Notes:
    """What finalising the whole model does. It may read parameters, and derive others from them."""
    failure = ""
    with undisturbed(model) as watch:
        try:
            for step in finalise:
                step()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    after = watch.notes
    changed = after.written | {spot.key for spot, _ in after.fills} | after.derived & after.read
    _check_not_reworked(model, changed | (after.read | after.derived if failure else set()))
    if failure:
        raise NotFollowed(f"what the engine does after loading cannot be followed ({failure})")
    return after


def _watch_deriving(model: nn.Module, derive: Step) -> tuple[set[str], set[int]]:
    """The keys that it derives, and the storages that it reads. If it fails, that may be any."""
    read = set(map(storage_of, held_in(tensors_of(model)).values()))
    with undisturbed(model) as watch, contextlib.suppress(Exception):
        derive()
        read = watch.notes.used
    return watch.notes.derived, read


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


def _agree_on_loaded(
    notes: Notes, units: Sequence[Unit], reach: Routes, gather: Gather
) -> dict[Unit, set[str]]:
    """A tensor or a unit of the engine is left to the loader wholly or not at all, and on all ranks alike."""
    loaded: set[str] = set()
    blind = {name for name in notes.computed if not reach[name]}
    while True:
        notes.computed |= loaded
        needs = groups.needs_of(units, notes, reach, blind)
        notes.written |= {key for unit in needs for key in unit.keys}
        notes.written |= {cut.spot.key for cut in notes.cuts if cut.name in loaded}
        notes.computed |= {cut.name for cut in notes.cuts if cut.spot.key in notes.written}
        if (agreed := set().union(*gather(notes.computed))) == loaded:
            break
        loaded = agreed
    notes.cuts = [cut for cut in dict.fromkeys(notes.cuts) if cut.name not in loaded]
    notes.fills = [(spot, value) for spot, value in notes.fills if spot.key not in notes.written]
    notes.computed = loaded
    return needs
