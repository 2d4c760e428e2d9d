"""The unit in which a rank describes its memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the box at `offset` in the canonical tensor `name`, whose whole shape is `shape`.

    `tensor` may be any strided view. It is read and written in place, never copied.
    """

    name: str
    tensor: torch.Tensor
    offset: Sequence[int]
    shape: Sequence[int]
