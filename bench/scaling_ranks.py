"""Row S11's processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

import weightsync
from bench import product
from bench.ranks import Call, EngineRank, Timed
from bench.workload import RANKS, Matrices, State, tile


class Trainer(Timed):
    """Holds its rows of each tensor in fp32, as FSDP2 would."""

    def __init__(self, rank: int, model: Matrices, recording: torch.Tensor) -> None:
        self._rank, self._recording = rank, recording
        self._rows = {tensor: torch.zeros(model.rows // RANKS, model.columns) for tensor in model.tensors}

    def join(self, socket: str) -> None:
        shards = [
            weightsync.Shard(tensor.name, rows, (self._rank * len(rows), 0), tensor.shape)
            for tensor, rows in self._rows.items()
        ]
        self._end = product.Publishing(
            weightsync.Publisher(shards, rank=self._rank, world_size=RANKS, socket=socket)
        )

    def load(self, state: State) -> None:
        values = state.values(self._recording)
        for tensor, rows in self._rows.items():
            tile(values, tensor.start + self._rank * rows.numel(), rows)


class Engines:
    """The same rank of every replica, each with weights of its own, on a thread of its own."""

    def __init__(self, rank: int, model: Matrices, recording: torch.Tensor, replicas: int) -> None:
        self._ranks = [EngineRank(rank, None, model, recording) for _ in range(replicas)]
        self._threads = ThreadPoolExecutor(replicas)
        for each in self._ranks:
            each.load(State(0))  # Touches the memory that `wrong` uses, which is not the product's.
            each.load(None)

    def join(self, sockets: list[str]) -> None:
        for number, (rank, socket) in enumerate(zip(self._ranks, sockets, strict=True)):
            rank.open(product.Receiver, socket, f"engine{number}")

    def sync(self, start: float) -> list[Call]:
        return list(self._threads.map(lambda rank: rank.sync(start), self._ranks))

    def wrong(self, state: State) -> list[str]:
        return [
            f"{name} of replica {number}"
            for number, rank in enumerate(self._ranks)
            for name in rank.wrong(state)
        ]


def pid(_: Trainer | Engines) -> int:
    return os.getpid()
