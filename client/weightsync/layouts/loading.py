"""Runs an engine's loader on probes of a whole checkpoint."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from weightsync._rank.loader import Load, Weights
from weightsync.layouts.attributes import tensors_of
from weightsync.layouts.probe import Notes, Probe, WriteWatch, undisturbed

Metas = Mapping[str, torch.Tensor]


class NotFollowed(Exception):
    """Its text says why the whole model must go to the loader."""


def trace(model: nn.Module, tensors: Metas, load: Load) -> Notes:
    """What the loader writes where."""
    notes, skipped = _run(model, tensors, lambda _, weights: load(weights), own_layer=False)
    if skipped:
        if emptied := next((key for key, each in model.named_parameters() if each.numel() == 0), None):
            raise NotFollowed(f"the engine empties {emptied} after loading it")  # as when a kernel packs it
        notes.computed |= skipped
        # Where those would have gone is not known.
        notes.written |= tensors_of(model).keys() - {cut.spot.key for cut in notes.cuts}
    return notes


def routes(model: nn.Module, tensors: Metas, load: Load) -> dict[str, set[str]]:
    """The names that the loader has a use for, with the keys that they are known to reach.

    A parameter's own `weight_loader` is not called, so this also works once parameters are packed.
    """

    def run(watch: WriteWatch, weights: Weights) -> None:
        for key, parameter in model.named_parameters():
            recorder = _recorder(watch.notes, key, getattr(parameter, "weight_loader", None))
            vars(parameter).update(weight_loader=recorder, _weight_loader=recorder)  # It may be a property.
        load(weights)

    notes, skipped = _run(model, tensors, run, own_layer=True)
    return {name: set() for name in skipped} | notes.routes


def _recorder(notes: Notes, key: str, original: Any) -> Callable[..., bool]:
    def record(*args: Any, **kwargs: Any) -> bool:
        for leaf in _pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, Probe):
                notes.route(leaf.origin.names, [key])
        return True

    return functools.update_wrapper(record, original) if original else record


def _run(
    model: nn.Module, tensors: Metas, load: Callable[[WriteWatch, Weights], object], *, own_layer: bool
) -> tuple[Notes, set[str]]:
    """A loader that needs a tensor's values raises. It is then run again without any of that kind."""
    skipped: set[str] = set()
    last: list[str] = []

    def probes() -> Weights:
        for name, tensor in tensors.items():
            if name not in skipped:
                last[:] = [name]
                yield name, watch.probe(name, tensor.shape, tensor.dtype)
        last.clear()

    while True:
        last.clear()
        watch = WriteWatch(nn.Module())
        try:
            with undisturbed(model) as watch:
                load(watch, probes())
            return watch.notes, skipped
        except Exception as error:
            # A loader that sorts its input, or hands it to threads, fails long after it took the tensor.
            blamed = (watch.failure[1] if watch.failure and watch.failure[0] is error else None) or last
            if not blamed:
                cause = f"{type(error).__name__}: {error}"
                raise NotFollowed(f"the engine's loader cannot be followed ({cause})") from error
            skipped.update(other for name in blamed for other in _alike(name, tensors, own_layer))


def _alike(name: str, names: Iterable[str], own_layer: bool) -> Iterable[str]:
    """Those that differ from `name` only in their numbers, or with `own_layer` in all but the first."""
    first = re.search(r"\d+", name) if own_layer else None
    head, tail = (name[: first.end()], name[first.end() :]) if first else ("", name)
    pattern = re.compile(re.escape(head) + re.sub(r"\d+", r"\\d+", re.escape(tail)))
    return filter(pattern.fullmatch, names)
