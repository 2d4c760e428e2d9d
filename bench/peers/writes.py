"""A full update over an engine of one-sided writes, which is all that Mooncake and NIXL give.

Each trainer rank casts into a registered ring, and writes from there straight into the engine's tensors.
Nothing is gathered, every byte crosses once, and the next bucket is cast while the last ones are in flight.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bench import pieces
from bench.method import ENGINES, TRAINERS, End, EngineSide, TrainerSide
from bench.workload import RANKS

_BUFFERS = 4


class Write(NamedTuple):
    local: int
    remote: int
    bytes: int


class Transfers(ABC):
    """One process's transfer engine. It is made with its host's address and interface."""

    bucket_elements: int
    """The best of 0.5, 1, 2, 4 and 8 Mi on loopback."""

    @abstractmethod
    def register(self, tensors: Sequence[torch.Tensor]) -> None: ...

    @abstractmethod
    def card(self) -> Any:
        """What another process needs to write here."""

    @abstractmethod
    def prepare(self, card: Any, writes: Sequence[Write]) -> Any: ...

    @abstractmethod
    def start(self, prepared: Any) -> Any: ...

    @abstractmethod
    def finish(self, started: Any) -> None: ...


@dataclass(frozen=True)
class _Bucket:
    casts: list[tuple[torch.Tensor, torch.Tensor]]
    prepared: Any


def _exchange(mine: object) -> list[Any]:
    everyones: list[Any] = [None] * (2 * RANKS)
    dist.all_gather_object(everyones, mine)
    return everyones


def _runs(
    side: TrainerSide, engine: int, targets: list[int], most: int
) -> Iterator[list[tuple[torch.Tensor, int]]]:
    """Rows of the trainer's shards that fill a bucket, each with its address in the engine."""
    run: list[tuple[torch.Tensor, int]] = []
    room = most
    for piece, address in zip(pieces.between(side.model, side.rank, engine), targets, strict=True):
        source = piece.source(side)
        for rows in source.split(max(1, most // source[0].numel())):
            if rows.numel() > room:
                yield run
                run, room = [], most
            run.append((rows, address))
            room -= rows.numel()
            address += rows.numel() * torch.bfloat16.itemsize
    yield run


class Sender(End):
    def __init__(self, side: TrainerSide, create: Callable[[], Transfers]) -> None:
        self._transfers = transfers = create()
        self._ring = torch.zeros(_BUFFERS, transfers.bucket_elements, dtype=torch.bfloat16)
        transfers.register([self._ring])
        self._buckets: list[_Bucket] = []
        engines = _exchange(None)[RANKS:]
        for turn in range(RANKS):
            engine = (side.rank + turn) % RANKS
            card, targets = engines[engine]
            for run in _runs(side, engine, targets[side.rank], transfers.bucket_elements):
                sizes = [rows.numel() for rows, _ in run]
                places = self._ring[len(self._buckets) % _BUFFERS, : sum(sizes)].split(sizes)
                both = list(zip(places, run, strict=True))
                writes = [Write(place.data_ptr(), address, place.nbytes) for place, (_, address) in both]
                casts = [(place.view(rows.shape), rows) for place, (rows, _) in both]
                self._buckets.append(_Bucket(casts, transfers.prepare(card, writes)))

    def sync(self) -> None:
        started: deque[Any] = deque()
        for bucket in self._buckets:
            if len(started) == _BUFFERS:
                self._transfers.finish(started.popleft())
            for place, rows in bucket.casts:
                place.copy_(rows)
            started.append(self._transfers.start(bucket.prepared))
        for each in started:
            self._transfers.finish(each)
        for engine in ENGINES:
            dist.send(torch.zeros(1), engine)


class Receiver(End):
    def __init__(self, side: EngineSide, create: Callable[[], Transfers]) -> None:
        self._transfers = create()
        self._transfers.register(list(side.shards.values()))
        targets = [
            [piece.target(side).data_ptr() for piece in pieces.between(side.model, trainer, side.rank)]
            for trainer in range(RANKS)
        ]
        _exchange((self._transfers.card(), targets))

    def sync(self) -> None:
        for trainer in TRAINERS:
            dist.recv(torch.zeros(1), trainer)
