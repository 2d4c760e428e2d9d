"""Finds an engine's shards from what its own loader would write."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from weightsync._rank.loader import Load, Weights
from weightsync.layouts import proof
from weightsync.layouts.cuts import Cuts, plain
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.probe import Notes, tensors_of, undisturbed
from weightsync.shard import Loaded, Shard

Gather = Callable[[Any], list[Any]]
"""Gives every rank of a replica the values of all of them, in their order."""

# Old checkpoints have these, and no trainer does.
_RECOMPUTED = re.compile(r"(inv_freq|cos_cached|sin_cached|\.attn\.bias|\.masked_bias)$")


def alone(value: Any) -> list[Any]:
    return [value]


class EngineLayout:
    """A `Subscriber`'s target. Pass `load=` as well, if `loaded` is not empty."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        checkpoint: Mapping[str, torch.Tensor],
        notes: Notes | None = None,
        reason: str = "",
    ) -> None:
        self.model, self.checkpoint = model, checkpoint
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
        self._manifest, self._notes = manifest, notes or Notes()
        self._cuts = Cuts(lambda: tensors_of(model), self._notes.cuts)
        # They are made once, because new storage would look like an engine that has moved.
        self._stand_ins = {
            name: torch.empty((0,) * max(tensor.ndim, 1), dtype=tensor.dtype, device="cpu")
            for name, tensor in self.loaded.items()
        }
        self._placed = {cut.spot.key for cut in self._notes.cuts} | {
            spot.key for spot, _ in self._notes.fills
        }

    def __call__(self) -> list[Shard]:
        shards = self._cuts(dummy=self.dummy)
        for name, empty in self._stand_ins.items():
            shape = tuple(self.loaded[name].shape) or (1,)
            shards.append(Loaded(name, empty, tuple(empty.shape), shape, wanted=True, dummy=self.dummy))
        for key, parameter in self.model.named_parameters():
            if key in self._placed or parameter.numel() == 0:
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
            reason = proof.against_generated(self.model, self._notes.cuts, self.checkpoint, reload)
        else:
            reason = proof.against_checkpoint(self.model, self._notes.cuts, self._manifest)
        if reason := next(filter(None, gather(reason)), ""):
            whole = EngineLayout(self.model, self._manifest, self.checkpoint, reason=reason)
            whole.dummy = self.dummy
            return whole
        self.proven = True
        return self

    def fill_padding(self) -> None:
        """Writes the constants that the loader would. Memory that was discarded has lost them."""
        tensors = tensors_of(self.model)
        with torch.inference_mode():
            for spot, value in self._notes.fills:
                spot.view(tensors).fill_(value)


def discover(
    model: nn.Module,
    manifest: Manifest,
    dtype: torch.dtype,
    load: Load,
    *,
    finalise: Callable[[], object] | None = None,
    reason: str = "",
    asleep: bool = False,
    gather: Gather = alone,
) -> EngineLayout:
    """Every rank of a replica calls it. `finalise` is what the engine runs once after it has loaded.

    Neither that nor `load` changes the model here. `reason` says why there is no need to try them. An
    engine that is `asleep`, or on dummy weights, cannot be compared with its checkpoint yet: see `prove`.
    """
    tensors = {name: meta for name, meta in manifest.in_dtype(dtype).items() if not _RECOMPUTED.search(name)}
    notes = Notes()
    if not reason and finalise is not None:
        reason = _rework(model, finalise)
    if not reason:
        notes, reason = _trace(model, tensors, load)
    if reason := next(filter(None, gather(reason)), ""):
        return EngineLayout(model, manifest, tensors, reason=reason)

    # A tensor of the engine is either written in place or left to the loader, and on all ranks alike.
    loaded: set[str] = set()
    while True:
        notes.written |= notes.read | {cut.spot.key for cut in notes.cuts if cut.name in loaded}
        notes.computed |= {cut.name for cut in notes.cuts if cut.spot.key in notes.written}
        if (agreed := set().union(*gather(notes.computed))) == loaded:
            break
        loaded = agreed
    notes.cuts = [cut for cut in dict.fromkeys(notes.cuts) if cut.name not in loaded]
    notes.fills = [(spot, value) for spot, value in notes.fills if spot.key not in notes.written]
    notes.computed = loaded
    layout = EngineLayout(model, manifest, tensors, notes)
    return layout if asleep or manifest.dummy else layout.prove(load, gather)


def _rework(model: nn.Module, finalise: Callable[[], object]) -> str:
    """A reason to use the loader, if `finalise` touches any parameter. Otherwise empty."""
    failure = ""
    with undisturbed(model) as watch:
        try:
            finalise()
        except Exception as error:
            failure = (
                f"what the engine does after loading cannot be followed ({type(error).__name__}: {error})"
            )
    notes = watch.notes
    touched = notes.read | notes.written | {spot.key for spot, _ in notes.fills}
    first = next((key for key, _ in model.named_parameters() if key in touched), None)
    return f"the engine reworks {first} after loading it" if first else failure


def _trace(model: nn.Module, tensors: Mapping[str, torch.Tensor], load: Load) -> tuple[Notes, str]:
    """A loader that needs a tensor's values raises. It is then run again without any of that kind."""
    skipped: set[str] = set()
    blamed: str | None = None

    def probes() -> Weights:
        nonlocal blamed
        for name, tensor in tensors.items():
            if name not in skipped:
                blamed = name
                yield name, watch.probe(name, tensor.shape, tensor.dtype)
        blamed = None

    while True:
        blamed = None
        try:
            with undisturbed(model) as watch:
                load(probes())
        except Exception as error:
            if blamed is None:
                return Notes(), f"the engine's loader cannot be followed ({type(error).__name__}: {error})"
            skipped.update(_alike(blamed, tensors))
            continue
        notes = watch.notes
        notes.computed |= skipped
        emptied = next((key for key, each in model.named_parameters() if each.numel() == 0), None)
        if skipped and emptied:  # as when a kernel has taken it over in a packed form
            return Notes(), f"the engine empties {emptied} after loading it"
        if skipped:  # Where those would have gone is not known.
            notes.written |= tensors_of(model).keys() - {cut.spot.key for cut in notes.cuts}
        return notes, ""


def _alike(name: str, names: Mapping[str, object]) -> Iterator[str]:
    pattern = re.compile(re.sub(r"\d+", r"\\d+", re.escape(name)))
    return (other for other in names if pattern.fullmatch(other))
