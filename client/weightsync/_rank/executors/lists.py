"""The numbers and the bytes of agent/executor/list.h."""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

HOST_WINDOW, DEVICE_WINDOW = 0, 1
FLOATS = {1: torch.float16, 2: torch.bfloat16, 3: torch.float32, 4: torch.float64}
"""By list::Type. Any other dtype is type 0."""
TYPES = {dtype: number for number, dtype in FLOATS.items()}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
RESULT = struct.Struct("<QIIQ")

_STEP = struct.Struct("<6BxxIIQIIQII")
_AXIS = struct.Struct("<4I")


class Op(enum.IntEnum):
    FINGERPRINT = 0
    READ = 1
    DIFF = 2
    MARKED = 3
    WRITE = 4
    ADD = 5
    SET = 6


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers every bit survives, as does a dtype that torch can hold but not compute with."""
    return tensor.view(INTEGERS[tensor.itemsize])


def aligned(size: int) -> int:
    return -(-size // 64) * 64


@dataclass(frozen=True)
class Step:
    """A step with dense data that asks for its fingerprint. Only tests of an executor make these."""

    op: Op
    shard: int
    offset: Sequence[int]
    extent: Sequence[int]
    dtype: torch.dtype
    data: int = 0
    changes: int = 0
    count: int = 0

    def packed(self, memory: int) -> bytes:
        form = self.op, len(self.extent), TYPES.get(self.dtype, 0), self.dtype.itemsize, True, 0
        packed = _STEP.pack(*form, self.shard, memory, self.data, self.changes, self.count, self.shard, 0, 0)
        axes, stride = b"", 1
        for offset, extent in reversed([*zip(self.offset, self.extent, strict=True)]):
            axes, stride = _AXIS.pack(offset, extent, offset, stride) + axes, stride * extent
        return packed + axes
