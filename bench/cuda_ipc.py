"""The baseline on one GPU: the trainer casts into buckets, which the engine maps with torch's CUDA IPC.

Nothing is verified. A bucket costs each side one fused copy and one wait, and only a number crosses the
socket. With more than one bucket's worth, two take turns, so that filling overlaps draining.
"""

from abc import abstractmethod
from collections.abc import Iterable
from multiprocessing.connection import Connection

import torch

from bench.method import End

BUCKET_BYTES = 512 << 20
_IN_FLIGHT = 2


class _Bucketed(End):
    """If `kept`, the buckets are shared once and stay mapped. Otherwise each update shares them anew."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], line: Connection, kept: bool, bucket_bytes: int
    ) -> None:
        self._line = line
        self._groups = _group(tensors, bucket_bytes // torch.bfloat16.itemsize)
        self._device = self._groups[0][0].device
        self._kept = self._places() if kept else None

    @abstractmethod
    def _share(self) -> list[torch.Tensor]:
        """The buckets, mapped in both processes."""

    def _places(self) -> list[list[torch.Tensor]]:
        """For each group, where its tensors lie in its bucket."""
        buckets, places = self._share(), []
        for number, group in enumerate(self._groups):
            sizes = [tensor.numel() for tensor in group]
            parts = buckets[number % _IN_FLIGHT][: sum(sizes)].split(sizes)
            places.append([part.view(tensor.shape) for part, tensor in zip(parts, group, strict=True)])
        return places

    def _copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        torch._foreach_copy_(targets, sources)
        torch.get_device_module(self._device).synchronize(self._device)


class Sender(_Bucketed):
    def _share(self) -> list[torch.Tensor]:
        elements = max(sum(tensor.numel() for tensor in group) for group in self._groups)
        buckets = [
            torch.empty(elements, dtype=torch.bfloat16, device=self._device)
            for _ in self._groups[:_IN_FLIGHT]
        ]
        self._line.send(buckets)  # torch pickles them as handles.
        return buckets

    def sync(self) -> None:
        places = self._kept or self._places()
        for number, group in enumerate(self._groups):
            if number >= _IN_FLIGHT:
                self._line.recv()
            self._copy(places[number], group)
            self._line.send(number)
        for _ in self._groups[:_IN_FLIGHT]:
            self._line.recv()

    def close(self) -> None:
        self._kept = None
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()  # Or torch's file of reference counts would outlast the process.


class Receiver(_Bucketed):
    def _share(self) -> list[torch.Tensor]:
        buckets: list[torch.Tensor] = self._line.recv()
        return buckets

    def sync(self) -> None:
        places = self._kept or self._places()
        for group in self._groups:
            number = self._line.recv()
            self._copy(group, places[number])
            if number == len(self._groups) - 1:
                places = []  # The trainer can reuse a bucket's memory only once it is unmapped here.
            self._line.send(number)


def _group(tensors: Iterable[torch.Tensor], most_elements: int) -> list[list[torch.Tensor]]:
    """In order. A tensor that is larger than a bucket has one to itself."""
    groups: list[list[torch.Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.numel() > room:
            groups.append([])
            room = most_elements
        groups[-1].append(tensor)
        room -= tensor.numel()
    return groups
