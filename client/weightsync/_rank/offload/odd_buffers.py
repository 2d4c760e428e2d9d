"""Buffers that are not plain memory, such as sparse ones. The agent cannot read those, so torch does."""

from collections.abc import Iterable

import torch

from weightsync._rank.checker.inventory import unsynced_buffers
from weightsync._rank.sources.found import Found


class OddBuffers:
    def __init__(self, found: Found, names: Iterable[str]) -> None:
        buffers = dict(unsynced_buffers(found))
        self._copies = {
            name: buffers[name].detach().to("cpu", copy=True) for name in names if _has_memory(buffers[name])
        }

    def write_back(self, found: Found) -> None:
        for name, buffer in unsynced_buffers(found):
            if name in self._copies and _has_memory(buffer):
                with torch.inference_mode():
                    buffer.copy_(self._copies[name])


def _has_memory(buffer: torch.Tensor) -> bool:
    dense = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return not buffer.is_meta and not (dense and buffer.untyped_storage().nbytes() == 0)
