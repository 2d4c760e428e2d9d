"""Gets at FSDP2's own shards. What a forward pass leaves in the module is only a copy of them."""

from typing import Any

from torch import nn

from weightsync.errors import LayoutError
from weightsync.layouts.lineage import is_dtensor, lineage


def reshard(module: Any, *, writable: bool) -> None:
    """Drops the gathered parameters, so that the next forward gathers again. Starts no collective."""
    if writable:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if groups is None else groups:
            # A prefetch that no forward has consumed holds the old weights, and reshard() leaves it.
            if group is not None and group._all_gather_result is not None:
                group.wait_for_unshard()
    module.reshard()


def check_not_a_fragment(module: nn.Module) -> None:
    """Refuses gathered parameters whose FSDP2 module lies outside the source, out of reach."""
    if "_is_fsdp_managed_module" not in vars(module) or "torch.FSDPModule" in lineage(module.__class__):
        return
    for name, parameter in module.named_parameters():
        if not is_dtensor(parameter.__class__):
            raise LayoutError(
                f"{name} is a gathered copy that belongs to an FSDP2 module around the one given. "
                "Pass that module, or call its reshard() first."
            )
