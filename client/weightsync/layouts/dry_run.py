"""Tells which modules an engine leaves alone, without the memory that a trial takes."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.layouts.attributes import same_view
from weightsync.layouts.probe import undisturbed
from weightsync.layouts.replay import Replay
from weightsync.layouts.results import Result
from weightsync.layouts.unit import Unit

_RAW = torch.Tensor.data_ptr, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__dlpack__


def has_its_floats(replay: Replay) -> bool:
    """Whether the parameters are floats, and still those that the loader wrote."""
    return all(
        blank.dtype in PLAIN_FLOATS
        and (kept := blank.survivor()) is not None
        and kept is replay.live(replay.places[blank])
        for blank in replay.parameters
    )


def is_quiet(model: nn.Module, unit: Unit) -> bool:
    """Whether finalising touches no weight's values, and makes nothing that could hold them."""
    live = {blank: unit.replay.live(unit.replay.places[blank]) for blank in unit.replay.parameters}
    tensors = unit.stand_ins() | live
    given = set(map(storage_of, tensors.values()))
    with unit.replay.installed(tensors) as finalise:
        weights = {key for key, _ in model.named_parameters()}
        try:
            with undisturbed(model) as watch:
                found = finalise(_NoAddresses(set(map(storage_of, live.values()))))
        except Exception:
            return False
    notes = watch.notes
    if notes.read or weights & (notes.written | notes.derived | {spot.key for spot, _ in notes.fills}):
        return False
    return all(_is_nothing_new(result, given) for result in found.values())


def _is_nothing_new(result: Result, given: Container[int]) -> bool:
    if not result.is_tensor:
        return result.equals(Result(result.live, None))
    if isinstance(result.live, torch.Tensor) and same_view(result.new, result.live):
        return True
    return storage_of(result.new) in given or result.new.numel() == 1


class _NoAddresses(TorchFunctionMode):
    """Stops a kernel that would reach the live weights past the dispatcher."""

    def __init__(self, weights: Container[int]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW and storage_of(args[0]) in self._weights:
            raise RuntimeError("it is given a weight's address")
        return func(*args, **kwargs or {})
