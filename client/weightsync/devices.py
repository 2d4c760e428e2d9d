"""Where torch's CUDA tensors meet the driver."""

import collections
import operator
from collections.abc import Sequence

import torch

from weightsync import driver


def gpu_of(tensors: Sequence[torch.Tensor]) -> int | None:
    """The ordinal of the GPU that holds most of the bytes that are on one."""
    held: collections.Counter[int] = collections.Counter()
    for tensor in filter(operator.attrgetter("is_cuda"), tensors):
        held[tensor.get_device()] += tensor.nbytes
    return held.most_common(1)[0][0] if held else None


def as_tensor(memory: driver.Imported, ordinal: int) -> torch.Tensor:
    """The tensor and its views keep `memory` alive."""
    tensor = torch.as_tensor(memory, device=torch.device("cuda", ordinal))
    if tensor.data_ptr() != memory.address:
        raise driver.DriverError("torch made a copy of it.")
    return tensor
