"""Real AdamW steps on a small model, which the benchmark tiles over a large one."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from bench.limits import one_core
from bench.workload import Llama

SMALL = Llama(hidden=256, layers=4, vocabulary=256)
"""Larger than a slot, so no frame holds a change twice for a compressor to find."""

LEARNING_RATE = 1e-6
_SETTLING_STEPS = 40
"""AdamW's first steps move every element by the whole learning rate, which is not typical of a run."""


@dataclass(frozen=True)
class Run:
    """Consecutive steps. Each row holds all of `SMALL`'s elements in fp32, end to end."""

    weights: torch.Tensor
    """After each step."""
    gradients: torch.Tensor
    """Of each step."""
    moments: dict[str, torch.Tensor]
    """The optimizer's, after the first step."""
    count: int
    """The number of the first step."""


def adamw(parameters: Iterable[torch.Tensor], rate: float = LEARNING_RATE) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=rate, fused=True)


@one_core()  # So that the values do not depend on the number of CPUs.
def record(states: int, rate: float = LEARNING_RATE) -> Run:
    torch.manual_seed(0)
    model = SMALL.build()
    parameters = list(model.parameters())
    optimizer = adamw(parameters, rate)
    zipf = 1 / torch.arange(1, SMALL.vocabulary + 1)
    weights, gradients, moments = [], [], {}
    for step in range(_SETTLING_STEPS + states):
        tokens = torch.multinomial(zipf, 4 * 32, replacement=True).view(4, 32)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        if step == _SETTLING_STEPS:
            moments = {
                key: _row(optimizer.state[p][key] for p in parameters) for key in ("exp_avg", "exp_avg_sq")
            }
        if step >= _SETTLING_STEPS:
            weights.append(_row(parameters))
            gradients.append(_row(p.grad for p in parameters if p.grad is not None))
        optimizer.zero_grad()
    return Run(torch.stack(weights), torch.stack(gradients), moments, _SETTLING_STEPS + 1)


def _row(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def changed(recording: torch.Tensor, step: int, elements: int) -> int:
    """How many bf16 values `step` changes in a model of `elements` over which the recording is tiled."""
    before, after = recording[step - 1 : step + 1].bfloat16().view(torch.int16)
    differs = before != after
    tiles, rest = divmod(elements, len(differs))
    return tiles * int(differs.sum()) + int(differs[:rest].sum())
