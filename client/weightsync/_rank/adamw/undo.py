"""Undoes one AdamW step, to find the elements whose cast values it may have changed."""

import functools
import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from weightsync._rank.adamw.marks import Marks
from weightsync._rank.adamw.memory import Scratch, chunk_elements, elements, local, memory_order
from weightsync._rank.sources.parts import dtype_name

_EXACT = (torch.float32, torch.float64)
_HALF_ULP = 2.0**-24


class Irreversible(Exception):
    """The message is the reason, as a clause."""


class Settings(NamedTuple):
    """A parameter group's, as one step used them."""

    rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    decoupled: bool
    amsgrad: bool

    @property
    def decay(self) -> float:
        return 1 - self.rate * self.weight_decay

    @staticmethod
    def of(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> "Settings":
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        rate, beta1, beta2, epsilon, weight_decay = map(float, numbers)
        decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
        return Settings(rate, beta1, beta2, epsilon, weight_decay, decoupled, group["amsgrad"])


def refusal(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> str:
    """Why no step of `optimizer` on a parameter of `dtype` can be undone, or nothing."""
    # A subclass with a step of its own may do anything.
    if inspect.unwrap(type(optimizer).step) not in [
        inspect.unwrap(known.step) for known in (torch.optim.AdamW, torch.optim.Adam)
    ]:
        return f"the steps of {type(optimizer).__name__} cannot be undone"
    if dtype not in _EXACT:
        return f"a step on {dtype_name(dtype)} weights cannot be undone"
    return ""


def mark_step(
    parameter: torch.Tensor,
    state: Mapping[str, torch.Tensor],
    count: float,
    settings: Settings,
    dtypes: Collection[torch.dtype],
    marks: Marks,
    scratch: Scratch,
) -> None:
    """Marks what step number `count`, just taken, may have changed in any of `dtypes`."""
    if settings.weight_decay and not settings.decoupled:
        raise Irreversible("its weight decay is coupled to the gradient")
    if not 0.5 <= (decay := settings.decay) <= 1:
        raise Irreversible(f"weight decay multiplied it by {decay:.3g} in one step, which cannot be undone")
    weights = local(parameter)
    moments = [local(state["exp_avg"]), local(state["max_exp_avg_sq" if settings.amsgrad else "exp_avg_sq"])]
    for moment in moments:
        if moment.dtype not in _EXACT:
            raise Irreversible(f"its optimizer state is {dtype_name(moment.dtype)}")
        if moment.shape != weights.shape:
            raise Irreversible("its optimizer state is not sharded as it is")

    order = memory_order(weights)
    tensors = [tensor.permute(order) for tensor in (weights, *moments)]
    size = chunk_elements(weights.device)
    for start in range(0, marks.count, size):
        current, first, second = (elements(tensor, start, start + size) for tensor in tensors)
        marks.add(start, _may_differ(current, first, second, count, settings, dtypes, scratch))


def _may_differ(
    current: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    count: float,
    settings: Settings,
    dtypes: Collection[torch.dtype],
    scratch: Scratch,
) -> torch.Tensor:
    """The step was `current = previous * decay - scale * direction`."""
    decay, root = settings.decay, math.sqrt(1 - settings.beta2**count)
    scale = settings.rate * root / (1 - settings.beta1**count)
    direction = torch.sqrt(second.to(current.dtype), out=scratch.like(current, "direction")).add_(
        settings.epsilon * root
    )
    torch.div(first, direction, out=direction)
    flags = scratch.like(current, "flags", torch.bool)
    if any(dtype.itemsize != 2 for dtype in dtypes):  # No rounding hides a step.
        return flags.copy_(direction) if decay == 1 else flags.fill_(True)

    previous = torch.add(current, direction, alpha=scale, out=scratch.like(current, "previous"))
    # Each rounding of a weight, in the step or here, adds half a unit in the last place.
    rounding = 4 * _HALF_ULP
    if 1 - decay > _HALF_ULP / 2:  # Less than that is lost in fp32.
        previous.mul_(1 / decay)
        rounding = 8 * _HALF_ULP / decay**2
    # Fused and capturable steps may work out 1 - beta ** count in fp32, where most of its digits cancel.
    drift = 2 * _HALF_ULP * (16 + 1 / (1 - settings.beta1) + 1 / (1 - settings.beta2))
    margin = torch.abs(previous, out=scratch.like(current, "margin"))
    margin.add_(direction.abs_(), alpha=drift * scale / decay / rounding)

    # Casts are monotonic, so all values in between cast alike if the two ends do.
    low = torch.sub(previous, margin, alpha=rounding, out=direction).clamp_max_(current)
    high = previous.add_(margin, alpha=rounding).clamp_min_(current)
    low.nan_to_num_(nan=0.0)  # Two NaNs would have equal bits.
    ends = (low, "low"), (high, "high")
    differences = []
    for dtype in dtypes:
        lowest, highest = (scratch.like(end, name, dtype).copy_(end).view(torch.int16) for end, name in ends)
        differences.append(lowest.bitwise_xor_(highest))
    return flags.copy_(functools.reduce(torch.Tensor.bitwise_or_, differences))
