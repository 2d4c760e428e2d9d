"""Keeps what no wake restores in the rank's own host memory, while an engine's weights are discarded."""

from collections.abc import Container, Iterable

import torch
from torch import nn

from weightsync.layouts.attributes import held_in


class HostCopies:
    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(self, drafts: Iterable[nn.Module], others: Iterable[torch.Tensor], *, but: nn.Module) -> None:
        """All of the drafts, and `others`, apart from what they share with another model."""
        if own := _storages(drafts) | dict(map(_storage, others)):
            self._save(own, _storages([but]))

    def save_derived(self, model: nn.Module) -> None:
        """All that is not a parameter."""
        self._save(_storages([model]), {each.untyped_storage().data_ptr() for each in model.parameters()})

    def write_back(self) -> None:
        while self._copies:
            data, copy = self._copies.pop()
            data.copy_(copy)

    def _save(self, storages: dict[int, torch.Tensor], skipped: Container[int]) -> None:
        self._copies += [
            (data, data.to("cpu", copy=True)) for at, data in storages.items() if at not in skipped
        ]


def _storages(models: Iterable[nn.Module]) -> dict[int, torch.Tensor]:
    """As bytes, by address. Engines keep some derived weights in plain attributes."""
    found: dict[int, torch.Tensor] = {}
    for module in (module for model in models for module in model.modules()):
        attention = vars(module).get("impl")  # vLLM's kernels keep their copies of sinks there.
        tables = vars(module), module._parameters, module._buffers, getattr(attention, "__dict__", {})
        for name, value in (item for table in tables for item in held_in(table).items()):
            if name != "kv_cache":  # It wakes later than the weights.
                found.update([_storage(value)])
    return found


def _storage(tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
    storage = tensor.untyped_storage()
    with torch.inference_mode(False):
        return storage.data_ptr(), torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
