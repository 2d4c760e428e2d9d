"""The tensors of a quantised checkpoint, as the agents derive them from a float one's."""

import functools
import re
from collections.abc import Sequence

import torch

from weightsync._proto import window_pb2 as pb


def format_for(name: str, formats: Sequence[pb.Format]) -> pb.Format | None:
    """By the configuration's lists alone. Only a float weight with two axes or more has one."""

    def listed(patterns: Sequence[str]) -> bool:
        return any(pattern.fullmatch(name) for pattern in _compiled(tuple(patterns)))

    return next((each for each in formats if listed(each.targets) and not listed(each.ignored)), None)


@functools.lru_cache(maxsize=16)
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """A configuration may have more than `re` remembers."""
    return [re.compile(pattern) for pattern in patterns]


def outputs_of(format_: pb.Format, name: str, shape: Sequence[int]) -> list[tuple[str, torch.Tensor]]:
    """The names of the tensors that stand for a weight, and those on the meta device. Its codes are first."""
    *stack, rows, columns = shape
    if format_.transposed:
        rows, columns = columns, rows
    made = []
    for output in format_.outputs:
        cells = [
            -(-size // cell) if cell else 1 for size, cell in ((rows, output.rows), (columns, output.columns))
        ]
        sizes = [] if output.scalar else list(output.shape) or [*stack, *cells, *filter(None, [output.tail])]
        made.append(
            (name + output.suffix, torch.empty(sizes, dtype=getattr(torch, output.dtype), device="meta"))
        )
    return made
