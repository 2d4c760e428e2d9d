"""Keeps draft models, which no sync carries, while an engine's weights are discarded."""

from collections.abc import Iterable

import torch
from torch import nn


class SavedDrafts:
    def __init__(self, drafts: Iterable[nn.Module], target: nn.Module) -> None:
        own = _storages(drafts)
        shared = _storages([target]) if own else {}
        self._copies = [(data, data.to("cpu", copy=True)) for key, data in own.items() if key not in shared]

    def write_back(self) -> None:
        while self._copies:
            data, copy = self._copies.pop()
            data.copy_(copy)


def _storages(models: Iterable[nn.Module]) -> dict[int, torch.Tensor]:
    """As bytes, by address. Engines keep some derived weights in plain attributes."""
    found = {}
    for module in (module for model in models for module in model.modules()):
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and name != "kv_cache":
                storage = value.untyped_storage()
                with torch.inference_mode(False):
                    data = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
                found[storage.data_ptr()] = data
    return found
