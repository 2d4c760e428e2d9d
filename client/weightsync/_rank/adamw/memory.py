"""Parameters as runs of elements in memory order, and where a shard lies in one."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from weightsync._rank.sources.sharding import local_of

T = TypeVar("T")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, outside autograd."""
    with torch._C.DisableTorchFunctionSubclass():
        return local_of(tensor).detach()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, the outermost first."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def flat(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's elements in memory order. None if they have gaps, or their memory has been released."""
    part = local(tensor)
    if type(part) is not torch.Tensor or part.layout != torch.strided or part.is_meta:
        return None
    if part.untyped_storage().nbytes() < (part.storage_offset() + part.numel()) * part.itemsize:
        return None
    part = part if part.is_contiguous() else part.permute(memory_order(part))
    return part.view(-1) if part.is_contiguous() else None


def elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`tensor.flatten()[start:stop]`, which copies no more than the rows that it touches."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first = start // row
    return tensor[first : -(-stop // row)].reshape(-1)[start - first * row : stop - first * row]


def chunk_elements(device: torch.device) -> int:
    """A CPU wants its temporaries in cache, and an accelerator wants few launches."""
    return 2**18 * min(torch.get_num_threads(), 16) if device.type == "cpu" else 2**22


class Scratch:
    """Temporaries for one step. Allocating them for each chunk would fault their pages in each time."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, torch.dtype, torch.device], torch.Tensor] = {}

    def like(self, chunk: torch.Tensor, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        key = name, dtype or chunk.dtype, chunk.device
        if key not in self._tensors or len(self._tensors[key]) < chunk.numel():
            self._tensors[key] = torch.empty_like(chunk, dtype=dtype)
        return self._tensors[key][: chunk.numel()]


def span(extent: Sequence[int], strides: Sequence[int]) -> int:
    """From a box's first element to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(extent, strides, strict=True))


def to_host(scalars: Sequence[torch.Tensor]) -> list[float]:
    """The scalars' values, read with one wait on each device. Integers stay exact."""
    groups = defaultdict(list)
    for index, scalar in enumerate(scalars):
        groups[scalar.device, scalar.dtype].append(index)
    values: dict[int, float] = {}
    for indices in groups.values():
        stacked = torch.stack([scalars[index].reshape(()) for index in indices])
        values.update(zip(indices, stacked.tolist(), strict=True))
    return [values[index] for index in range(len(scalars))]


class _Run(NamedTuple):
    begin: int
    end: int
    dtype: torch.dtype
    number: int


class Directory(Generic[T]):
    """Finds the flat tensor that a view looks into. It is right only until something moves."""

    def __init__(self, entries: Iterable[tuple[torch.Tensor, T]]) -> None:
        self._values: list[T] = []
        self._runs: dict[torch.device, list[_Run]] = defaultdict(list)
        for tensor, value in entries:
            if tensor.numel():
                begin = tensor.data_ptr()
                run = _Run(begin, begin + tensor.nbytes, tensor.dtype, len(self._values))
                self._runs[tensor.device].append(run)
                self._values.append(value)
        for runs in self._runs.values():
            runs.sort(key=lambda run: run.begin)

    def find(self, view: torch.Tensor) -> tuple[T, int] | None:
        """The entry that holds all of `view`, and the position there of its first element."""
        runs, address = self._runs[view.device], view.data_ptr()
        index = bisect.bisect_right(runs, address, key=lambda run: run.begin) - 1
        if index < 0 or not view.numel():
            return None
        run = runs[index]
        start, misaligned = divmod(address - run.begin, view.itemsize)
        end = address + span(view.shape, view.stride()) * view.itemsize
        if misaligned or end > run.end or view.dtype != run.dtype:
            return None
        return self._values[run.number], start

    def overlapping(self) -> list[T]:
        """The entries that share memory with another."""
        numbers = set()
        for runs in filter(None, self._runs.values()):
            furthest = runs[0]
            for run in runs[1:]:
                if run.begin < furthest.end:
                    numbers |= {run.number, furthest.number}
                furthest = run if run.end > furthest.end else furthest
        return [self._values[number] for number in numbers]
