"""Gets at FSDP2's own shards. What a forward pass leaves in the module is only a copy of them."""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from weightsync._rank.sources.lineage import is_dtensor, lineage
from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.sharding import local_of
from weightsync.errors import LayoutError

_SHARDING = frozenset({"torch.FSDPModule", "torch.FullyShardedDataParallel"})


def reshard(module: Any, *, writable: bool) -> None:
    """Drops the gathered parameters, so that the next forward gathers again. Starts no collective."""
    if writable:
        for group in _groups(module):
            # A prefetch that no forward has consumed holds the old weights, and reshard() leaves it.
            if group._all_gather_result is not None:
                group.wait_for_unshard()
    module.reshard()


def owners(tensors: Sequence[Any]) -> list[nn.Module]:
    """The FSDP2 modules whose shards are among these. A state dict does not lead to them."""
    distributed = set(filter(is_dtensor, set(map(type, tensors))))
    if not distributed:
        return []
    storages = {_storage(tensor) for tensor in tensors if type(tensor) in distributed}
    return [
        module
        for module in list(
            importlib.import_module("torch.distributed._composable_state")._module_state_mapping
        )
        if "torch.FSDPModule" in lineage(module.__class__)
        and any(_storage(p.sharded_param) in storages for group in _groups(module) for p in group.fsdp_params)
    ]


def _storage(tensor: Any) -> int:
    return storage_of(local_of(tensor))


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group is not None]


def is_fragment(module: nn.Module) -> bool:
    """Whether it lies inside a module that either FSDP has sharded."""
    return "_is_fsdp_managed_module" in vars(module) and _SHARDING.isdisjoint(lineage(module.__class__))


def check_not_a_fragment(module: nn.Module) -> None:
    """Refuses gathered parameters whose FSDP2 module lies outside the source, out of reach."""
    if not is_fragment(module):
        return
    for name, parameter in module.named_parameters():
        if not is_dtensor(parameter.__class__):
            raise LayoutError(
                f"{name} is a gathered copy that belongs to an FSDP2 module around the one given. "
                "Pass that module, or call its reshard() first."
            )
