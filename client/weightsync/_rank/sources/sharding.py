"""What a rank holds of a tensor that its framework may have sharded."""

from typing import Any

import torch

from weightsync._rank.sources.dtensor import dtensor_parts
from weightsync._rank.sources.lineage import is_dtensor
from weightsync._rank.sources.parts import Part, whole


def local_of(tensor: Any) -> torch.Tensor:
    """The plain memory behind one of `Found.tensors`."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def parts_of(name: str, leaf: int, tensor: Any) -> list[Part]:
    """The boxes of `tensor.shape` that `local_of(tensor)` holds. It needs no collective."""
    return dtensor_parts(name, leaf, tensor) if is_dtensor(tensor.__class__) else whole(leaf, tensor)


def gathered(tensor: Any) -> torch.Tensor:
    """All of a small tensor. If it is sharded, this is a collective."""
    tensor = tensor.detach()
    if is_dtensor(tensor.__class__):
        # An offloaded shard is on the CPU, where its mesh's collectives may not run.
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    result: torch.Tensor = tensor
    return result
