"""A rank's side of the exchange in which trainer ranks agree on what their parts share."""

from collections.abc import Iterable, Sequence

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.names.merging import number_of
from weightsync._rank.quantized.parts import Run


class Exchange:
    """The numbers of one float32 tensor that other ranks have a say in.

    Sizes order as their bits do. A float that one rank has is the largest, if the others give zeros.
    """

    def __init__(self, numbers: torch.Tensor, runs: Iterable[tuple[str, Iterable[Run]]]) -> None:
        """Runs of equal text, line and position stand for the same number on every rank."""
        self._bits = numbers.view(torch.int32)
        self._runs = pb.Maxima()
        places = []
        for text, some in runs:
            key = 0
            for run in some:
                key = key or number_of(text)
                self._runs.keys.append((key + run.line) % 2**64)
                self._runs.starts.append(run.start)
                self._runs.counts.append(run.length)
                places.append((run.place, run.stride, run.length))
        table = torch.tensor(places, dtype=torch.int64, device="cpu").view(-1, 3)
        table[:, 0] -= (table[:, 2].cumsum(0) - table[:, 2]) * table[:, 1]
        first, stride, _ = table.repeat_interleave(table[:, 2], dim=0).unbind(1)
        self._index = (first + stride * torch.arange(len(first), device="cpu")).to(numbers.device)

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * len(self._index)

    def offer(self, out: pb.Maxima) -> bytearray:
        """Adds its runs to `out`, and returns their values."""
        out.MergeFrom(self._runs)
        if values := bytearray(self.size):
            torch.frombuffer(values, dtype=torch.int32).copy_(self._bits[self._index])
        return values

    def accept(self, values: bytes) -> None:
        if values:
            agreed = torch.frombuffer(bytearray(values), dtype=torch.int32)
            self._bits[self._index] = agreed.to(self._bits.device)


def split(values: bytes, sizes: Sequence[int]) -> list[bytes]:
    if len(values) != sum(sizes):
        raise errors.Unavailable("the agent answered the exchange of scales with other numbers than it got.")
    pieces, at = [], 0
    for size in sizes:
        pieces.append(values[at : (at := at + size)])
    return pieces
