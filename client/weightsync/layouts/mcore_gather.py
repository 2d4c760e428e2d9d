"""Under --overlap-param-gather, a step updates each rank's own range, and the next forward pass the rest."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightsync.errors import LayoutError


class Gather:
    def __init__(self, given: Sequence[Any], chunks: Sequence[Any]) -> None:
        self._given, self._chunks = given, chunks
        self._first = True

    def force(self, *, copies: bool) -> None:
        """`copies` is whether the publish reads other tensors than the model's, which may then be asleep."""
        first, self._first = self._first, False
        for wrapper in self._wrappers():
            groups = wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups
            # The layer-wise optimizer gathers some groups itself, in its step.
            groups = [group for group in groups if getattr(group, "param_sync_via_bucket_group", True)]
            due = [group for group in groups if not group.param_gather_dispatched]
            if not due and all(group.param_gather_handle is None for group in groups):
                continue
            if copies and first:  # A gather is also due before any step.
                continue
            if copies:
                raise LayoutError(
                    "under --overlap-param-gather, Megatron has not gathered the last step's weights, so "
                    "their copies are stale. Call each chunk's start_param_sync(force_sync=True) first."
                )
            with torch.no_grad():
                wrapper.start_param_sync(force_sync=True)
            # Megatron would otherwise skip the gather of a step that comes before its next backward pass.
            for group in due:
                group.param_gather_dispatched = False
            if (device := groups[0].buckets[0].grad_data.device).type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    def _wrappers(self) -> Iterator[Any]:
        for outer, chunk in zip(self._given, self._chunks, strict=True):
            # A chunk that was passed without its wrapper still has that one's hook.
            hooks = filter(inspect.isfunction, chunk._forward_pre_hooks.values())
            around: list[Any] = [inspect.getclosurevars(hook).nonlocals.get("self") for hook in hooks]
            while outer is not chunk:
                around.append(outer)
                outer = outer.module
            for each in dict.fromkeys(around):
                if hasattr(each, "bucket_groups") and each.ddp_config.overlap_param_gather:
                    yield each
