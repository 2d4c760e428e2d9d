"""Spells the scales of FP8 weights, which a model's own conversions do not mention."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightsync._rank.names.conversions import Converted, Saver
from weightsync._rank.sources.parts import Held

_SUFFIXES = "_scale_inv", "_scale"


class ScaledSaver:
    """Each scale is renamed and cut as its weight is."""

    def __init__(self, model: Any, live: Mapping[str, Held]) -> None:
        self.whole = Saver(model, live)
        """It takes a scale for a tensor like any other."""
        rest = dict(live)
        weights = [name for name, held in live.items() if held.dtype == torch.float8_e4m3fn]
        self._scales: dict[str, Saver] = {}
        for suffix in _SUFFIXES:
            found = {
                name: rest.pop(name + suffix)._replace(name=name) for name in weights if name + suffix in rest
            }
            if found:
                self._scales[suffix] = Saver(model, found)
        self._rest = Saver(model, rest) if self._scales else self.whole

    def save(self, transforms: Sequence[Any], *, transposed: bool = False) -> list[Converted]:
        saved = self._rest.save(transforms, transposed=transposed)
        for suffix, saver in self._scales.items():
            for each in saver.save(transforms, transposed=transposed):
                origin = each.origin + suffix if isinstance(each.origin, str) else (each.origin, suffix)
                sources = tuple(name + suffix for name in each.sources)
                saved.append(each.named(each.held.name + suffix)._replace(origin=origin, sources=sources))
        return saved
