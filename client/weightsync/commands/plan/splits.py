"""Which ranks would hold each tensor, going by the names that Hugging Face checkpoints use."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from weightsync.errors import SpecError

_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_EXPERT = re.compile(r"\.experts\.(?:(\d+)\.)?")
_BY_COLUMNS = re.compile(r"\.(?:o_proj|down_proj|out_proj|w2|wo|fc2|dense|dense_4h_to_h)\.")
_WHOLE = re.compile(r"\.(?:gate|router|q_a_proj|kv_a_proj_with_mqa|conv1d)\.|\.lora_")

Split = tuple[int, int, int, int]
"""The first rank, how many ranks, the axis and the parts. Rank `first + i` holds part `i % parts`."""


@dataclass(frozen=True)
class Side:
    """How the trainer or one replica is sharded. Ranks that the cuts leave over hold duplicates."""

    name: str
    ranks: int
    tp: int = 1
    pp: int = 1
    ep: int = 1
    fsdp: bool = False
    cuts_experts: bool = False

    def __post_init__(self) -> None:
        for flag, ways in ("tp", self.tp), ("ep", self.ep):
            if self.ranks % (self.pp * ways):
                raise SpecError(
                    f"--{self.name}-pp {self.pp} times --{self.name}-{flag} {ways} must divide the "
                    f"{self.name}'s {self.ranks} ranks."
                )


class Splitter:
    def __init__(self, names: Collection[str], kv_heads: int | None) -> None:
        self._kv_heads = kv_heads
        self._layers = 1 + max((int(found[1]) for name in names if (found := _LAYER.search(name))), default=0)
        numbers = [found[1] for name in names if (found := _EXPERT.search(name))]
        self._experts = 1 + max((int(number) for number in numbers if number), default=0)
        self._has_experts = bool(numbers)

    def check(self, side: Side) -> None:
        if side.pp > self._layers:
            raise SpecError(f"--{side.name}-pp is {side.pp}, and the checkpoint has {self._layers} layers.")
        if side.ep > 1 and not self._has_experts:
            raise SpecError(f"--{side.name}-ep is {side.ep}, and no tensor has '.experts.' in its name.")

    def split(self, name: str, shape: Sequence[int], side: Side) -> Split:
        if side.fsdp:
            return 0, side.ranks, 0, side.ranks
        ranks = side.ranks // side.pp
        if layer := _LAYER.search(name):
            first = int(layer[1]) * side.pp // self._layers * ranks
        else:
            first = 0 if "embed" in name else side.ranks - ranks

        parts = side.tp
        if (expert := _EXPERT.search(name)) and side.ep > 1:
            if expert[1] is None:  # All the experts are in one tensor.
                return first, ranks, 0, side.ep
            ranks //= side.ep
            first += int(expert[1]) * side.ep // self._experts * ranks
            parts = ranks if side.cuts_experts else 1
        if _WHOLE.search(name) or len(shape) < 2:
            return first, ranks, 0, 1
        if self._kv_heads and re.search(r"\.[kv]_proj\.", name):
            parts = min(parts, self._kv_heads)
        axis = len(shape) - (1 if _BY_COLUMNS.search(name) else 2)
        return (
            first,
            ranks,
            axis,
            min(parts, max(1, shape[axis])),
        )  # Ranks that share a block all hold its scale.
