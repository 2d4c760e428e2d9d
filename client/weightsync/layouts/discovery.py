"""Finds an engine's shards from what its own loader would write."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from weightsync.layouts.cuts import Cut, Cuts
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.probe import Notes, tensors_of, undisturbed
from weightsync.loader import Load, Weights
from weightsync.shard import Loaded, Shard

Gather = Callable[[Any], list[Any]]
"""Gives every rank of a replica the values of all of them, in their order."""

# Old checkpoints have these, and no trainer does.
_RECOMPUTED = re.compile(r"(inv_freq|cos_cached|sin_cached|\.attn\.bias|\.masked_bias)$")


def alone(value: Any) -> list[Any]:
    return [value]


def _wanted(name: str, tensor: torch.Tensor) -> Loaded:
    shape = tuple(tensor.shape) or (1,)
    corner = (0,) * len(shape)
    return Loaded(name, torch.empty(corner, dtype=tensor.dtype, device="cpu"), corner, shape, wanted=True)


class EngineLayout:
    """A `Subscriber`'s target. Pass `load=` as well, if `loaded` is not empty."""

    def __init__(
        self, model: nn.Module, notes: Notes, loaded: Mapping[str, torch.Tensor], reason: str = ""
    ) -> None:
        self.loaded = loaded
        """The canonical tensors that only the engine's loader can place."""
        self.reason = reason
        """Why the whole model must be loaded and finalised again at each update, if it must."""
        self._model, self._notes = model, notes
        self._cuts = Cuts(lambda: tensors_of(model), notes.cuts)
        # They are made once, because new storage would look like an engine that has moved.
        self._wanted = [_wanted(name, tensor) for name, tensor in loaded.items()]
        self._placed = {cut.spot.key for cut in notes.cuts} | {spot.key for spot, _ in notes.fills}

    def __call__(self) -> list[Shard]:
        shards = [*self._cuts(), *self._wanted]
        for key, parameter in self._model.named_parameters():
            if key in self._placed or parameter.numel() == 0:
                continue
            # The agent refuses by name what no loader fills and no trainer has, unless it is excluded.
            filled = bool(self.reason) or key in self._notes.written
            kind, name = (Loaded, f"engine.{key}") if filled else (Shard, key)
            shards.append(kind(name, parameter.data, (0,) * parameter.ndim, parameter.shape))
        return shards

    def fill_padding(self) -> None:
        """Writes the constants that the loader would. Memory that was discarded has lost them."""
        tensors = tensors_of(self._model)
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
    gather: Gather = alone,
) -> EngineLayout:
    """Every rank of a replica calls it. `finalise` is what the engine runs once after it has loaded.

    Neither that nor `load` changes the model here. `reason` says why there is no need to try them.
    """
    tensors = {name: meta for name, meta in manifest.in_dtype(dtype).items() if not _RECOMPUTED.search(name)}
    notes = Notes()
    if not reason and finalise is not None:
        reason = _rework(model, finalise)
    if not reason:
        notes, reason = _trace(model, tensors, load)
    reason = reason or _contradiction(model, notes.cuts, manifest)
    if reason := next(filter(None, gather(reason)), ""):
        return EngineLayout(model, Notes(), tensors, reason)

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
    return EngineLayout(model, notes, {name: tensors[name] for name in sorted(loaded)})


def _rework(model: nn.Module, finalise: Callable[[], object]) -> str:
    """Says so if finalising does anything with a parameter."""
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


def _contradiction(model: nn.Module, cuts: list[Cut], manifest: Manifest) -> str:
    """Compares a row from the middle of one box in each of the engine's tensors with the checkpoint."""
    tensors = tensors_of(model)
    for cut in {cut.spot.key: cut for cut in cuts}.values():
        view = cut.spot.view(tensors)
        row = [size // 2 for size in view.shape[:-1]]
        offset = tuple(at + step for at, step in zip(cut.offset, [*row, 0], strict=False))
        saved = manifest.values(cut.name, offset, (*[1] * len(row), *view.shape[-1:]))
        if saved is None:
            continue
        held, saved = view[tuple(row)].cpu(), saved.flatten().to(view.dtype)
        if not torch.equal(held.contiguous().view(torch.uint8), saved.contiguous().view(torch.uint8)):
            return f"{cut.spot.key} does not hold {cut.name} where the loader put it"
    return ""
