"""The unit in which a rank describes its memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.sources.parts import Spelling
from weightsync._rank.sources.stage import Stage as Stage


@functools.cache
def _no_memory(dtype: torch.dtype, axes: int) -> torch.Tensor:
    """One for all, as new storage would look like an engine that has moved."""
    with torch.inference_mode(False):
        return torch.empty((0,) * axes, dtype=dtype, device="cpu")


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the box at `offset` in the canonical tensor `name`, whose whole shape is `shape`.

    `tensor` may be any strided view. It is read and written in place, never copied.
    """

    name: str
    tensor: torch.Tensor
    offset: Sequence[int]
    shape: Sequence[int]
    dummy: bool = field(default=False, kw_only=True)
    """The engine started without this tensor's real values, so it may not be excluded."""
    optional: bool = field(default=False, kw_only=True)
    """The other side need not have `name`."""
    self_kept: bool = field(default=False, kw_only=True)
    """With `optional`: unless updates write it, offloads do not save it and audits leave it alone."""


@dataclass(frozen=True, eq=False)
class Computed(Shard):
    """A trainer's shard whose canonical values are `formula` of its `tensor`.

    They are computed box by box as they are read, and `tensor` is never written.
    """

    formula: Formula = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Loaded(Shard):
    """Memory that the engine's loader fills. It is checked and offloaded, and no piece is written to it."""

    wanted: bool = False
    """It has no memory, and says that the loader needs the trainer's `name`, in this shape and dtype."""
    reason: str = field(default="", kw_only=True)
    """With `wanted`: why the tensor goes whole to the loader, for reports."""


@dataclass(frozen=True, eq=False)
class Arranged(Shard):
    """An engine's shard that its kernel keeps in another order: `tensor.reshape(extent)` is the box.

    `tensor` is a strided view with more axes, a run of which makes each axis of the box. It is written and
    verified in place.
    """

    extent: Sequence[int] = field(kw_only=True)
    reason: str = field(default="", kw_only=True)


@dataclass(frozen=True, eq=False)
class Sliced(Shard):
    """A box that the engine computes with before it keeps it. `tensor` gives only its extent and dtype.

    The tensors that the stage's `finalise` writes are listed as `Loaded`.
    """

    stage: Stage = field(kw_only=True)
    reason: str = field(default="", kw_only=True)
    extent: Sequence[int] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        extent = tuple(self.extent or self.tensor.shape) or (1,)
        vars(self).update(extent=extent, tensor=_no_memory(self.tensor.dtype, len(extent)))
        if not self.shape:
            vars(self).update(offset=(0,), shape=(1,))


@dataclass(frozen=True, eq=False)
class Ignored(Shard):
    """It has no memory, and says that the engine needs no place for the trainer's `name`."""

    @classmethod
    def named(cls, name: str) -> "Ignored":
        return cls(name, _no_memory(torch.uint8, 1), (0,), (1,))


@dataclass(frozen=True, eq=False)
class Spelt(Shard):
    """A shard of a model whose spellings are known."""

    spelling: Spelling = field(kw_only=True)
