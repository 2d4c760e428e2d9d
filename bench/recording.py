"""Real AdamW steps on a small model, which the benchmark tiles over a large one."""

import torch

from bench.limits import one_core
from bench.workload import Llama

SMALL = Llama(hidden=256, layers=4, vocabulary=256)
"""Larger than a slot, so no frame holds a change twice for a compressor to find."""

LEARNING_RATE = 1e-6
_SETTLING_STEPS = 40
"""AdamW's first steps move every element by the whole learning rate, which is not typical of a run."""


@one_core()  # So that the values do not depend on the number of CPUs.
def record(states: int) -> torch.Tensor:
    """One row for each of `states` consecutive steps: all of `SMALL`'s fp32 weights, end to end."""
    torch.manual_seed(0)
    model = SMALL.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    zipf = 1 / torch.arange(1, SMALL.vocabulary + 1)
    rows = []
    for step in range(_SETTLING_STEPS + states):
        tokens = torch.multinomial(zipf, 4 * 32, replacement=True).view(4, 32)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= _SETTLING_STEPS:
            rows.append(torch.cat([parameter.detach().flatten() for parameter in model.parameters()]))
    return torch.stack(rows)


def changed(recording: torch.Tensor, step: int, elements: int) -> int:
    """How many bf16 values `step` changes in a model of `elements` over which the recording is tiled."""
    before, after = recording[step - 1 : step + 1].bfloat16().view(torch.int16)
    differs = before != after
    tiles, rest = divmod(elements, len(differs))
    return tiles * int(differs.sum()) + int(differs[:rest].sum())
