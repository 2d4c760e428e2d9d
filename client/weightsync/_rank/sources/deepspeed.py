"""Finds what a rank holds of the parameters that DeepSpeed's ZeRO-3 has partitioned."""

import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from weightsync._rank.sources.flat_slice import FlatSlice, dense_strides
from weightsync.errors import LayoutError

# Counts the GatheredParameters blocks that a parameter is in.
_DEPTH = "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR"
_GATHER = "publish inside deepspeed.zero.GatheredParameters"

# Each rank has other values under the same names. The attribute says over how many ranks.
SPLIT_LAYERS = {
    "deepspeed.TensorParallel_Layer": "tp_world_size",
    "deepspeed.MoE": "ep_size",
    "deepspeed.AutoEPMoELayer": "ep_size",
}


def is_partitioned(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def entries(parameters: Sequence[Any]) -> list[Any]:
    """For each of a source's partitioned parameters, its `FlatSlice`, or itself if that is not to be read.

    ZeRO-3 also keeps whole copies of small and of prefetched parameters. They come and go, and an edit of
    the partition does not reach them, so only what the caller has gathered counts as whole.
    """
    depth = getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), _DEPTH, None)
    whole = [each.ds_status.name == "AVAILABLE" for each in parameters]
    if depth is None:  # This release does not count the blocks.
        whole = [all(whole)] * len(whole)
    else:
        whole = [there and getattr(each, depth, 0) > 0 for there, each in zip(whole, parameters, strict=True)]
    by_id = {  # Tied names get one object, as in a plain module.
        id(each): each if gathered or unreadable(each) else _slice(each)
        for each, gathered in zip(parameters, whole, strict=True)
    }
    return [by_id[id(each)] for each in parameters]


def unreadable(parameter: Any) -> str:
    """Why its partition cannot be published, with advice, or nothing."""
    partition = parameter.ds_tensor
    if parameter.nvme_swapper is not None:
        return f"ZeRO-3 offloads it to NVMe. Set offload_param.device to cpu, or {_GATHER}."
    if hasattr(partition, "ds_quant_scale"):
        return f"ZeRO-3 keeps it quantised. Turn zero_quantized_nontrainable_weights off, or {_GATHER}."
    if hasattr(parameter, "weight_quantized"):
        return "ZeRO-Inference has quantised it. Remove weight_quantization from DeepSpeed's configuration."
    if partition.shape != (-(-parameter.ds_numel // dist.get_world_size(_group(parameter))),):
        return f"its partition is not an equal share of its group's, or was released. Instead, {_GATHER}."
    return ""


def check_not_split(name: str, module: Any, attribute: str) -> None:
    if (getattr(module, attribute, None) or 1) > 1:
        raise LayoutError(
            f"{name} is a {type(module).__name__}, which DeepSpeed's tensor or expert parallelism has split "
            "over ranks. Train with ZeRO alone, or describe each rank's part with weightsync.Shard."
        )


def _group(parameter: Any) -> Any:
    """Under MiCS the partitions repeat in each of several groups. hpZ only adds a second copy."""
    return getattr(getattr(parameter, "comm", None), "param_shard_group", parameter.ds_process_group)


def _slice(parameter: Any) -> FlatSlice:
    partition, shape, group = parameter.ds_tensor.detach(), parameter.ds_shape, _group(parameter)
    first = min(dist.get_rank(group) * len(partition), parameter.ds_numel)
    local = partition[: parameter.ds_numel - first]
    return FlatSlice(
        shape, dense_strides(shape), parameter.requires_grad, local, first, group, parameter.device
    )
