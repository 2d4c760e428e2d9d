"""What a rank holds of a tensor that its framework may have sharded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from weightsync._rank.sources import fsdp1
from weightsync._rank.sources.dtensor import dtensor_parts
from weightsync._rank.sources.flat_slice import FlatSlice
from weightsync._rank.sources.lineage import is_dtensor
from weightsync._rank.sources.parts import Part, whole
from weightsync._rank.sources.subclasses import unwrapped


def local_of(tensor: Any) -> torch.Tensor:
    """The plain memory behind one of `Found.tensors`."""
    if isinstance(tensor, FlatSlice):
        return tensor.local
    local: torch.Tensor = unwrapped(getattr(tensor, "_local_tensor", tensor))
    return local


def parts_of(name: str, leaf: int, tensor: Any) -> list[Part]:
    """The boxes of `tensor.shape` that `local_of(tensor)` holds. It needs no collective."""
    if isinstance(tensor, FlatSlice):
        return tensor.parts(leaf)
    return (
        dtensor_parts(name, leaf, tensor) if is_dtensor(tensor.__class__) else whole(leaf, local_of(tensor))
    )


def gathered(tensor: Any) -> torch.Tensor:
    """All of a small tensor. If it is sharded, this is a collective."""
    if isinstance(tensor, FlatSlice):
        return tensor.gathered()
    result = local_of(tensor).detach()
    if is_dtensor(tensor.__class__):
        mesh, form = tensor.device_mesh, {"shape": tensor.shape, "stride": tensor.stride()}
        # An offloaded shard is on the CPU, where its mesh's collectives may not run.
        plain = type(tensor).from_local(result.to(mesh.device_type), mesh, tensor.placements, **form)
        result = plain.full_tensor()
    return result


def summed(tensor: Any, values: torch.Tensor) -> torch.Tensor:
    """The sum of `values` over ranks that together hold each element of `tensor` once.

    If it is sharded, this is a collective.
    """
    if isinstance(tensor, FlatSlice):
        values = values.to(tensor.device, copy=True)
        tensor.all_reduce(values)
    elif is_dtensor(tensor.__class__) and (mesh := tensor.device_mesh).get_coordinate() is not None:
        values = values.to(mesh.device_type, copy=True)
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                dist.all_reduce(values, group=mesh.get_group(axis))
    return values


def saves_collectively(module: nn.Module) -> bool:
    """Whether its `state_dict` may need the other ranks."""
    return any(is_dtensor(type(each)) or hasattr(each, fsdp1.MARK) for each in module.parameters())
