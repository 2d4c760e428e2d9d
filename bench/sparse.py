"""The Sparse baseline: diff a snapshot, `nonzero`, send int32 positions and bf16 values, `index_copy_`.

Each change goes straight to the engine rank that holds it, so it crosses the link once. A bucket is sent
while the next is compared. Both sides must start from the same weights, and nothing is verified.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from bench.method import ENGINES, TRAINERS, End, EngineSide, TrainerSide
from bench.pieces import Piece, between
from bench.workload import RANKS, Model

_BUCKET_ELEMENTS = 4 * 2**20


class _Bucket:
    """Pieces that travel together. Buffers fit the worst case, but unused pages cost nothing."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.counts = torch.zeros(len(pieces), dtype=torch.int32)
        self._positions = torch.empty(sum(piece.elements for piece in pieces), dtype=torch.int32)
        self._values = torch.empty(len(self._positions), dtype=torch.bfloat16)

    def changes(self, start: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._positions[start : start + count], self._values[start : start + count]


def _buckets(model: Model, trainer: int, engine: int) -> list[_Bucket]:
    runs: list[list[Piece]] = []
    for piece in between(model, trainer, engine):
        if not runs or sum(each.elements for each in runs[-1]) >= _BUCKET_ELEMENTS:
            runs.append([])
        runs[-1].append(piece)
    return [_Bucket(run) for run in runs]


class Sender(End):
    def __init__(self, side: TrainerSide) -> None:
        self._buckets = [bucket for e in range(RANKS) for bucket in _buckets(side.model, side.rank, e)]
        self._sources = {piece: piece.source(side) for bucket in self._buckets for piece in bucket.pieces}
        self._snapshots = {piece: source.bfloat16().flatten() for piece, source in self._sources.items()}
        largest = max(piece.elements for piece in self._sources)
        self._cast = torch.empty(largest, dtype=torch.bfloat16)
        self._mask = torch.empty(largest, dtype=torch.int16)

    def sync(self) -> None:
        sends = []
        for bucket in self._buckets:
            total = 0
            for index, piece in enumerate(bucket.pieces):
                bucket.counts[index] = count = self._compare(piece, bucket, total)
                total += count
            for message in (bucket.counts, *(bucket.changes(0, total) if total else ())):
                sends.append(dist.isend(message, ENGINES[bucket.pieces[0].engine]))
        for send in sends:
            assert send is not None
            send.wait()

    def _compare(self, piece: Piece, bucket: _Bucket, start: int) -> int:
        source, snapshot = self._sources[piece], self._snapshots[piece]
        cast, mask = self._cast[: len(snapshot)], self._mask[: len(snapshot)]
        cast.view(source.shape).copy_(source)
        # Several times faster than `ne`, whose result torch does not vectorise.
        torch.bitwise_xor(cast.view(torch.int16), snapshot.view(torch.int16), out=mask)
        found = mask.nonzero().view(-1)
        positions, values = bucket.changes(start, len(found))
        positions.copy_(found)
        torch.index_select(cast, 0, found, out=values)
        snapshot.index_copy_(0, found, values)
        return len(found)


class Receiver(End):
    def __init__(self, side: EngineSide) -> None:
        self._buckets = [_buckets(side.model, trainer, side.rank) for trainer in range(RANKS)]
        self._targets = {p: p.target(side) for buckets in self._buckets for b in buckets for p in b.pieces}
        # A thread for each trainer rank, so that neither waits for the other's turn.
        self._threads = ThreadPoolExecutor(RANKS)

    def sync(self) -> None:
        list(self._threads.map(self._receive, TRAINERS, self._buckets))

    def close(self) -> None:
        self._threads.shutdown()

    def _receive(self, trainer: int, buckets: list[_Bucket]) -> None:
        for bucket in buckets:
            dist.recv(bucket.counts, trainer)
            counts = bucket.counts.tolist()
            if not any(counts):
                continue
            positions, values = bucket.changes(0, sum(counts))
            for receipt in [dist.irecv(positions, trainer), dist.irecv(values, trainer)]:
                assert receipt is not None
                receipt.wait()
            for piece, at, new in zip(
                bucket.pieces, positions.split(counts), values.split(counts), strict=True
            ):
                self._targets[piece].index_copy_(0, at.long(), new)
