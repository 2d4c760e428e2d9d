"""An engine's model and its drafts, as the one target and the one loader that a `Subscriber` takes."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from weightsync._rank.loader import Load, Weights
from weightsync._rank.own_hooks import OwnHooks
from weightsync.layouts.attributes import keeping_addresses
from weightsync.layouts.discovery import EngineLayout, Gather
from weightsync.shard import Ignored, Shard

_log = logging.getLogger("weightsync")


@dataclasses.dataclass
class Model:
    layout: EngineLayout
    load: Load  # some tensors, into the live model
    reload: Load  # all of them, and finalise
    prefix: str = ""  # of its names in a sync

    def take(self, weights: Weights) -> Any:
        return self._run(self.reload if self.layout.reason else self.layout.loader(self.load), weights)

    def prove(self, gather: Gather) -> bool:
        """Returns whether the layout had to give way to another. Dummy weights are overwritten."""
        before, self.layout = (
            self.layout,
            self.layout.prove(functools.partial(self._run, self.reload), gather),
        )
        return self.layout is not before

    def _run(self, load: Load, weights: Weights) -> Any:
        with keeping_addresses(self.layout.model, parameters=not self.layout.reason):
            return load(weights)


class Models(OwnHooks):
    def __init__(self, main: Model, drafts: Sequence[Model]) -> None:
        self.quantization = main.layout.quantization
        if any(draft.layout.quantization not in (None, self.quantization) for draft in drafts):
            _log.warning("The draft model keeps its weights, as it is quantised, and not as the model is.")
            drafts = [draft for draft in drafts if draft.layout.quantization in (None, self.quantization)]
        self._main, self._drafts = main, drafts
        self._layouts = [model.layout for model in (main, *drafts)]
        self.needs_loader = any(layout.loaded for layout in self._layouts)
        taken = {draft.prefix + name for draft in drafts for name in draft.layout.checkpoint}
        self._for_drafts = taken - main.layout.checkpoint.keys()
        self._dropped = [
            Ignored.named(draft.prefix + name)
            for draft in drafts
            if draft.prefix
            for name in draft.layout.unused
        ]

    def __call__(self) -> list[Shard]:
        shards = [shard for shard in self._main.layout() if shard.name not in self._for_drafts]
        for draft in self._drafts:
            shards += (
                dataclasses.replace(shard, name=draft.prefix + shard.name, optional=True, self_kept=True)
                for shard in draft.layout.taken()
            )
        return shards + self._dropped

    def load(self, weights: Weights) -> Any:
        """A loader takes its tensors in one call, so those of a draft wait in host memory for their turn."""
        waiting: list[dict[str, torch.Tensor]] = [{} for _ in self._drafts]

        def for_main() -> Weights:
            for name, tensor in weights:
                wanted = False
                for draft, held in zip(self._drafts, waiting, strict=True):
                    if name.startswith(draft.prefix) and name[len(draft.prefix) :] in draft.layout.loaded:
                        # Loaders may change what they are given.
                        shared = wanted or name in self._main.layout.loaded
                        held[name[len(draft.prefix) :]], wanted = tensor.clone() if shared else tensor, True
                if not wanted or name in self._main.layout.loaded:
                    yield name, tensor

        rest, result = for_main(), None
        if (first := next(rest, None)) is not None:
            result = self._main.take(itertools.chain([first], rest))
        for draft, held in zip(self._drafts, waiting, strict=True):
            if held and draft.layout.reason and (missing := draft.layout.loaded.keys() - held.keys()):
                _log.warning(
                    "The draft model keeps its weights. It must be loaded whole, and the trainer has no %s.",
                    draft.prefix + min(missing),
                )
            elif held:
                draft.take((name, held.pop(name)) for name in list(held))
        return result

    def prepare(self) -> None:
        for layout in self._layouts:
            layout.prepare()

    def refresh(self) -> None:
        for layout in self._layouts:
            layout.refresh()
