"""Finalises a unit with made-up values, beside the live model, to see what the engine does with them."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from weightsync._rank.executors.lists import as_bits
from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.layouts.arrangement import palette
from weightsync.layouts.probe import mutated_by
from weightsync.layouts.record import Blank
from weightsync.layouts.replay import Results, Tensors
from weightsync.layouts.unit import Unit

Values = Callable[[Blank], torch.Tensor]
"""Gives the same values for a whole tensor at each call."""

_PERIOD = 65521  # A prime, so that no tiling moves every element by a multiple of it.
_EXPONENTS = (-12, 12), (-60, -30), (13, 60)  # The last two meet the bounds of any clamp.
SEEDS = range(len(_EXPONENTS))


def uniform(blank: Blank, digit: int = 0) -> torch.Tensor:
    return palette(blank.dtype, blank.device)[digit].expand(blank.shape)


def tame(blank: Blank) -> torch.Tensor:
    """Values that differ, and that any kernel takes."""
    return _tiled(_marks(blank.dtype), blank, 0)


@functools.cache
def _marks(dtype: torch.dtype) -> torch.Tensor:
    marks = as_bits(palette(dtype, torch.device("cpu")))
    digits = torch.randint(len(marks), (_PERIOD,), generator=torch.Generator().manual_seed(0), device="cpu")
    return marks[digits].view(dtype)


def wild(unit: Unit, seed: int) -> Values:
    """Random values from all of a dtype's range. Scales are positive."""
    starts = {blank: 7919 * (seed + 101 * number) for number, blank in enumerate(unit.replay.places)}

    def values(blank: Blank) -> torch.Tensor:
        positive = "scale" in str(unit.replay.places[blank][-1])
        return _tiled(
            _random(blank.dtype, positive, _EXPONENTS[seed % len(_EXPONENTS)]), blank, starts[blank]
        )

    return values


@functools.cache
def _random(dtype: torch.dtype, positive: bool, exponents: tuple[int, int]) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    if dtype in PLAIN_FLOATS:
        powers, signs = torch.rand(2, _PERIOD, dtype=torch.float64, generator=generator, device="cpu")
        limits, (low, high) = torch.finfo(dtype), exponents
        sizes = (2 ** (low + powers * (high - low))).clamp(limits.tiny, limits.max)
        return torch.as_tensor(sizes if positive else sizes * (signs - 0.5).sign(), dtype=dtype, device="cpu")
    most = 2 if dtype == torch.bool else 255 if positive else 256
    bits = torch.randint(
        most, (_PERIOD * dtype.itemsize,), dtype=torch.uint8, generator=generator, device="cpu"
    )
    if "float8" in str(dtype):
        values = bits.view(dtype).float()
        bits[~values.isfinite() | (values.signbit() & positive)] = 1
    return bits.view(dtype)


def _tiled(period: torch.Tensor, blank: Blank, start: int) -> torch.Tensor:
    count, start, bits = math.prod(blank.shape), start % _PERIOD, as_bits(period)
    bits = bits[: start + count].to(blank.device)
    if start + count > _PERIOD:
        bits = bits.repeat(-(-(start + count) // _PERIOD))
    return bits[start : start + count].view(blank.dtype).view(blank.shape)


def inputs(unit: Unit, own: Values, borrowed: Values = uniform) -> Tensors:
    """The unit's tensors, with those values where the loader writes."""
    tensors = unit.unloaded({})
    for blank in unit.borrowed:
        tensors[blank].copy_(borrowed(blank))
    for blank, spots in unit.boxes.items():
        values = own(blank)
        if not unit.fills and unit.is_covered(blank):
            tensors[blank].copy_(values)
            continue
        laid_out = {blank: laid_like(blank, values)}
        for spot in spots:
            unit.view(spot, tensors).copy_(unit.view(spot, laid_out))
    return tensors


def laid_like(blank: Blank, values: torch.Tensor) -> torch.Tensor:
    if blank.is_like(values):
        return values
    return torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device=blank.device).copy_(
        values
    )


def run(unit: Unit, own: Values, borrowed: Values = uniform) -> Results:
    return unit.replay.finalise(inputs(unit, own, borrowed))


class Fence(TorchDispatchMode):
    """Notes whether an operation reads one of the live model's `weights`, and stops any that writes one."""

    def __init__(self, weights: Container[int]) -> None:
        super().__init__()
        self._weights = weights
        self.read = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._any_live(mutated_by(func, args, kwargs or {})):
            raise RuntimeError("it writes to another module's weight")
        self.read |= not func.is_view and self._any_live(_pytree.tree_leaves((args, kwargs)))
        return func(*args, **kwargs or {})

    def _any_live(self, values: list[Any]) -> bool:
        tensors = (each for each in values if isinstance(each, torch.Tensor) and each.layout == torch.strided)
        return any(storage_of(tensor) in self._weights for tensor in tensors)
