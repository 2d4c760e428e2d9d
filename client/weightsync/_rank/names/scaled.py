"""Spells the scales of FP8 weights, which a model's own conversions do not mention."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsync._rank.names.conversions import Converted, Saver, load
from weightsync._rank.sources.parts import Held

_SUFFIXES = "_scale_inv", "_scale"


def _apart(tensors: Mapping[str, Held]) -> tuple[dict[str, Held], dict[str, dict[str, Held]]]:
    """All but the scales; and by suffix the scales, under the names of their weights."""
    rest, scales = dict(tensors), {}
    weights = [name for name, held in tensors.items() if held.dtype == torch.float8_e4m3fn]
    for suffix in _SUFFIXES:
        if scaled := [name for name in weights if name + suffix in rest]:
            scales[suffix] = {name: rest.pop(name + suffix)._replace(name=name) for name in scaled}
    return rest, scales


def _as_scale(weight: Converted, suffix: str) -> Converted:
    origin = weight.origin + suffix if isinstance(weight.origin, str) else (weight.origin, suffix)
    sources = tuple(name + suffix for name in weight.sources)
    return weight.named(weight.held.name + suffix)._replace(origin=origin, sources=sources)


def load_scaled(model: Any, files: Mapping[str, Held]) -> Iterator[Converted]:
    """As `load`, with each scale renamed and joined as its weight is."""
    rest, scales = _apart(files)
    yield from load(model, rest)
    for suffix, some in scales.items():
        yield from (_as_scale(each, suffix) for each in load(model, some))


class ScaledSaver:
    """Each scale is renamed and cut as its weight is."""

    def __init__(self, model: Any, live: Mapping[str, Held]) -> None:
        self.whole = Saver(model, live)
        """It takes a scale for a tensor like any other."""
        rest, scales = _apart(live)
        self._scales = {suffix: Saver(model, some) for suffix, some in scales.items()}
        self._rest = Saver(model, rest) if scales else self.whole

    def save(self, transforms: Sequence[Any], *, transposed: bool = False) -> list[Converted]:
        saved = self._rest.save(transforms, transposed=transposed)
        for suffix, saver in self._scales.items():
            saved += [_as_scale(each, suffix) for each in saver.save(transforms, transposed=transposed)]
        return saved
