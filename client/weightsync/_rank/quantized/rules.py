"""Scale rules: from the largest size in a block to its scale, and to the factor that makes its codes.

Each follows its namesake's operations on a CPU. All tensors here are float32.
"""

import math
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from weightsync._rank.executors.codes import Arithmetic
from weightsync._rank.executors.lists import as_bits
from weightsync._rank.quantized.recipe import KINDS, Recipe
from weightsync.errors import SpecError

Choice: TypeAlias = str | Callable[[Tensor], Tensor]
ScaleRule: TypeAlias = Choice | Mapping[str, Choice]

_FLOAT32 = torch.finfo(torch.float32)
_MANTISSA = 23
_BIAS = 127
_NVFP4_RANGE = 448.0 * 6.0


class Rule(NamedTuple):
    arithmetic: Arithmetic
    scales: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Gives the scales and the factors. Its second argument is NVFP4's: the global scale of each block."""
    global_scale: Callable[[Tensor], Tensor] | None = None
    """From the largest size in a whole weight."""
    global_suffix: str = ""
    """Whose convention that follows. The other's is its reciprocal."""


def _arithmetic(recipe: Recipe, *, multiplies: bool = False, rounds: bool = False) -> Arithmetic:
    code = KINDS[recipe.kind].code
    return Arithmetic(code, multiplies, rounds, *code.limits)


def _largest(recipe: Recipe) -> int:
    return KINDS[recipe.kind].code.limits[1]


def _over(values: Tensor, divisor: float) -> Tensor:
    """A GPU would multiply by a Python number's reciprocal, and give other bits."""
    return values / values.new_full((1,), divisor)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()


def _or_else(scales: Tensor, value: float) -> Tensor:
    return scales.masked_fill(scales == 0, value)


def _power(biased: Tensor) -> Tensor:
    """Two to the power of biased exponents, which are int32."""
    return (biased.clamp(0, 2 * _BIAS) << _MANTISSA).clamp_(min=1 << _MANTISSA - 1).view(torch.float32)


def _power_above(scales: Tensor) -> Tensor:
    return _power(scales.log2().ceil_().clamp_(min=-_BIAS).int() + _BIAS)


def _power_below(amax: Tensor, recipe: Recipe) -> Tensor:
    """The scale that gives `amax` the exponent of the largest code."""
    return _power((amax.view(torch.int32) >> _MANTISSA) - int(math.log2(_largest(recipe))))


def _e4m3(scales: Tensor) -> Tensor:
    return scales.clamp(max=448).to(torch.float8_e4m3fn).float()


def _transformers(recipe: Recipe) -> Rule:
    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        factors = (amax.reciprocal() * 448).clamp_(max=_FLOAT32.max).masked_fill_(amax == 0, 1)
        if not recipe.power_of_two:
            return factors.reciprocal(), factors
        scale = _power_above(factors.reciprocal().clamp_(min=_FLOAT32.tiny))
        return scale, scale.reciprocal()

    return Rule(_arithmetic(recipe, multiplies=True), scales)


def _clamped_fp8(recipe: Recipe, least: float) -> Rule:
    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = _over(amax.clamp(min=least), 448)
        scale = _power_above(scale) if recipe.power_of_two else scale
        return scale, scale.reciprocal()

    return Rule(_arithmetic(recipe, multiplies=True), scales)


def _compressed_tensors(recipe: Recipe) -> Rule:
    """It computes in the checkpoint's float type."""
    dtype = recipe.float_type

    def power_of_two(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        mantissa = round(-math.log2(torch.finfo(dtype).eps))
        bits = as_bits(amax.to(dtype)) + (1 << mantissa - 2) >> mantissa << mantissa
        nearest = torch.minimum(bits.view(dtype).float(), 2 * amax)  # The bits may be an infinity's.
        scale = _or_else(_rounded(_power_below(nearest, recipe), dtype), 1)
        return scale, scale

    def plain(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        stored = getattr(torch, recipe.scale_dtype)
        scale = _rounded(_over(amax, 7.5 if recipe.kind == "int4" else 448), dtype)
        scale = _or_else(_rounded(_rounded(scale, stored), dtype), torch.finfo(stored).eps)
        return scale, scale

    if recipe.kind == "nvfp4":
        rule = _nvfp4(recipe, dtype)
    elif recipe.power_of_two:
        rule = Rule(_arithmetic(recipe, rounds=True), power_of_two)
    else:
        rule = Rule(_arithmetic(recipe, rounds=recipe.scale_dtype == recipe.dtype), plain)
    return rule._replace(arithmetic=rule.arithmetic._replace(adds_zero=recipe.kind in ("mxfp4", "nvfp4")))


def _nvfp4(recipe: Recipe, dtype: torch.dtype, real: Callable[[Tensor], Tensor] | None = None) -> Rule:
    """`real` gives the blocks' scales, before the global one is taken out of them."""

    def global_scale(amax: Tensor) -> Tensor:
        inverse = _rounded(amax.clamp(min=torch.finfo(dtype).tiny).reciprocal(), dtype)
        return _rounded(inverse * _NVFP4_RANGE, dtype).nan_to_num(posinf=1)

    def scales(amax: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        scale = _or_else(_e4m3(whole * (real(amax) if real else _rounded(_over(amax, 6), dtype))), 0.125)
        return scale, scale / whole

    return Rule(_arithmetic(recipe), scales, global_scale, "_global_scale")


def _verl(recipe: Recipe) -> Rule:
    return _nvfp4(recipe, torch.float32) if recipe.kind == "nvfp4" else _clamped_fp8(recipe, 1e-10)


def _torchao(recipe: Recipe) -> Rule:
    def fp8(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = _or_else(_rounded(_over(amax, 448), recipe.float_type), 1)
        return scale, scale

    def nvfp4(amax: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        scale = _e4m3((_over(amax, 6) / whole).clamp_(min=2**-6))
        return scale, (whole.reciprocal() / scale).clamp_(max=_FLOAT32.max)

    def global_scale(amax: Tensor) -> Tensor:
        return _or_else(_over(amax, _NVFP4_RANGE), 1).clamp_(min=_FLOAT32.tiny)

    if recipe.kind == "nvfp4":
        return Rule(_arithmetic(recipe, multiplies=True), nvfp4, global_scale, "_scale_2")
    if recipe.power_of_two:
        return _floor(recipe)
    return Rule(_arithmetic(recipe), fp8)


def _sevenths(recipe: Recipe) -> Rule:
    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = _over(amax, 7).clamp_(min=1e-5)
        return scale, scale

    return Rule(_arithmetic(recipe)._replace(low=-7), scales)


def _floor(recipe: Recipe, carry: int = 0) -> Rule:
    """`carry` is added to the bits of each size first."""

    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = _power_below(amax.view(torch.int32) + carry, recipe)
        return scale, scale.clamp(min=_FLOAT32.tiny)

    return Rule(_arithmetic(recipe), scales)


def _even(recipe: Recipe) -> Rule:
    """The size is rounded to a code's precision first."""
    return _floor(recipe, 1 << _MANTISSA - (2 if recipe.kind == "mxfp4" else 4))


def _round_up(recipe: Recipe) -> Rule:
    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = _power_above(_over(amax, _largest(recipe)))
        return scale, scale.masked_fill(scale < _FLOAT32.tiny, 1)

    return Rule(_arithmetic(recipe), scales)


def _from_function(recipe: Recipe, function: Callable[[Tensor], Tensor]) -> Rule:
    def checked(amax: Tensor) -> Tensor:
        scale = function(amax.clone())
        if not isinstance(scale, Tensor) or scale.shape != amax.shape:
            raise SpecError("scale_rule must return a tensor of the shape that it is given.")
        scale = scale.to(amax)
        right = scale.isfinite() & (scale > 0)
        if recipe.power_of_two:
            right &= scale == _power(scale.view(torch.int32) >> _MANTISSA)
        if (wrong := ~right & (amax > 0)).any():
            needed = "a power of two" if recipe.power_of_two else "a finite number above zero"
            raise SpecError(
                f"scale_rule gave {float(scale[wrong][0])} for a block whose largest size is "
                f"{float(amax[wrong][0])}. A scale of {recipe.name} must be {needed}."
            )
        return scale.masked_fill(~right, 1)

    def scales(amax: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        scale = checked(amax)
        if not recipe.power_of_two:  # The codes are to fit the scale that the engine gets.
            stored = torch.finfo(dtype := getattr(torch, recipe.scale_dtype))
            scale = _rounded(scale.clamp_(stored.tiny * stored.eps, stored.max), dtype)
        return scale, scale

    if recipe.kind == "nvfp4":
        return _nvfp4(recipe, torch.float32, checked)
    return Rule(_arithmetic(recipe), scales)


# Each with the kinds that it fits.
_NAMED: dict[str, tuple[Callable[[Recipe], Rule], tuple[str, ...]]] = {
    "transformers": (_transformers, ("fp8", "mxfp8")),
    "compressed-tensors": (_compressed_tensors, tuple(KINDS)),
    "torchao": (_torchao, ("fp8", "mxfp8", "mxfp4", "nvfp4")),
    "deepseek": (lambda recipe: _clamped_fp8(recipe, 1e-4), ("fp8", "mxfp8")),
    "verl": (_verl, ("fp8", "nvfp4")),
    "amax/7": (_sevenths, ("int4",)),
    "floor": (_floor, ("fp8", "mxfp8", "mxfp4")),
    "even": (_even, ("fp8", "mxfp8", "mxfp4")),
    "round_up": (_round_up, ("fp8", "mxfp8", "mxfp4")),
}


class Rules:
    """A trainer's choice for each kind of format."""

    def __init__(self, given: ScaleRule | None = None) -> None:
        self._source = "scale_rule"
        if given is None and (given := os.environ.get("WEIGHTSYNC_SCALE_RULE") or None):
            self._source = "WEIGHTSYNC_SCALE_RULE"
            if "=" in given:
                pairs = (pair.partition("=") for pair in given.split(","))
                given = {kind.strip(): name.strip() for kind, _, name in pairs}
        self._chosen: dict[str, Choice] = {}
        if isinstance(given, Mapping):
            self._chosen = dict(given)
        elif given is not None:
            # An engine in another format may join at any time, and must not stop the trainer.
            named = _NAMED.get(given) if isinstance(given, str) else None
            self._chosen = dict.fromkeys(named[1] if named else KINDS, given)
        for kind, choice in self._chosen.items():
            if kind not in KINDS:
                raise SpecError(f"{self._source} has the key {kind!r}. The formats are {', '.join(KINDS)}.")
            if not callable(choice) and not (isinstance(choice, str) and choice in _NAMED):
                raise SpecError(f"{self._source} has {choice!r}. The rules are {', '.join(_NAMED)}.")
            self._check_fit(kind, choice)

    def name(self, recipe: Recipe) -> str:
        choice = self._chosen.get(recipe.kind, recipe.rule)
        return choice if isinstance(choice, str) else "a function"

    def of(self, recipe: Recipe) -> Rule:
        choice = self._chosen.get(recipe.kind, recipe.rule)
        return _NAMED[choice][0](recipe) if isinstance(choice, str) else _from_function(recipe, choice)

    def _check_fit(self, kind: str, choice: Choice) -> None:
        if isinstance(choice, str) and kind not in _NAMED[choice][1]:
            fitting = ", ".join(name for name, (_, kinds) in _NAMED.items() if kind in kinds)
            raise SpecError(
                f"{self._source} is {choice!r}, which is no rule for {KINDS[kind].title}. Choose one of "
                f"{fitting}."
            )
