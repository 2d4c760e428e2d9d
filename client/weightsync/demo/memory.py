"""Giving memory up as a colocated framework does, and what the agent holds meanwhile."""

import re
import urllib.request
from collections import Counter
from collections.abc import Iterable

import torch

_POISON = 0xFF  # a NaN in every floating dtype


class Released:
    """Frees the tensors' memory. With `keep`, their values wait on the host."""

    def __init__(self, tensors: Iterable[torch.Tensor], *, keep: bool) -> None:
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
        storages = {id(storage): storage for storage in map(torch.Tensor.untyped_storage, local)}.values()
        self._released: list[tuple[torch.UntypedStorage, int, torch.UntypedStorage | None]] = []
        self.bytes = sum(storage.nbytes() for storage in storages)
        for storage in storages:
            size = storage.nbytes()
            self._released.append(
                (storage, size, torch.UntypedStorage(size).copy_(storage) if keep else None)
            )
            if storage.resizable():
                storage.resize_(0)
            else:  # It maps a checkpoint's file.
                _poison(storage)

    def reallocate(self) -> None:
        """What was not kept is poisoned, since the allocator may hand the old bytes back."""
        for storage, size, values in self._released:
            if storage.resizable():
                storage.resize_(size)
            if values is None:
                _poison(storage)
            else:
                storage.copy_(values)


def _poison(storage: torch.UntypedStorage) -> None:
    torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(_POISON)


def held(metrics_url: str) -> Counter[str]:
    """An agent's host memory in bytes, by tag."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        metrics_url, timeout=30
    ) as response:
        text = response.read().decode()
    sizes: Counter[str] = Counter()
    for tag, size in re.findall(
        r'^weightsync_host_memory_bytes\{.*tag="(\w+)".*\} (\S+)$', text, re.MULTILINE
    ):
        sizes[tag] += int(float(size))
    return sizes
