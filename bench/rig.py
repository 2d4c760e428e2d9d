"""A trainer and an engine on a link, and the timing of one update between them."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bench.errors import BenchError
from bench.method import End
from bench.network import Host, Link
from bench.ranks import Call, EngineRank, Rank, TrainerRank
from bench.workload import RANKS, Llama, State
from weightsync.demo.cleanup import scratch_folder
from weightsync.demo.workers import Worker, Workers

_TIMEOUT_SECONDS = 600
NOTICE_SECONDS = 0.1
"""A side's ranks are given one start time, this far ahead, so that they enter together."""


@dataclass(frozen=True)
class Update:
    trainers: list[Call]
    engines: list[Call]
    link_bytes: int

    @property
    def seconds(self) -> float:
        """From the first trainer rank entering its call to the last engine rank returning from its own."""
        return max(call.returned for call in self.engines) - min(call.entered for call in self.trainers)

    @property
    def stall(self) -> float:
        """The slowest trainer rank's call."""
        return max(call.seconds for call in self.trainers)

    @property
    def pause(self) -> float:
        """The slowest engine rank's call. It is a pause only if the data was already on the node."""
        return max(call.seconds for call in self.engines)


@dataclass(frozen=True)
class Rig:
    link: Link
    model: Llama
    recording: torch.Tensor
    workers: Workers
    trainers: list[Worker]
    engines: list[Worker]

    def load(self, trainer: State, engine: State | None) -> None:
        self.workers.call(self.trainers, TrainerRank.load, trainer)
        self.workers.call(self.engines, EngineRank.load, engine)

    @contextmanager
    def using(self, sender: Callable[..., End], receiver: Callable[..., End]) -> Iterator[None]:
        self.workers.call(self.trainers, Rank.open, sender)
        self.workers.call(self.engines, Rank.open, receiver)
        yield
        # Not after an error, which may leave calls in progress, and which ends the workers anyway.
        self.workers.call(self.engines + self.trainers, Rank.close)

    def update(
        self, state: State, delay: Callable[[list[Call]], float] | None = None, *, stepped: bool = False
    ) -> Update:
        """Moves `state` from the trainer to the engine, and then checks every bit of it, untimed.

        The engine's ranks are already waiting when the trainer's enter. With `delay`, they enter only that
        many seconds after the trainer's have returned. If `stepped`, the trainer's optimizer reaches `state`.
        """
        self.workers.call(self.trainers, TrainerRank.step if stepped else TrainerRank.load, state)
        sent = self._bytes_sent()
        if delay is None:
            for engine in self.engines:
                engine.post(Rank.sync, time.monotonic())
            start = time.monotonic() + NOTICE_SECONDS
            for trainer in self.trainers:
                trainer.post(Rank.sync, start)
            calls = self.workers.collect(self.trainers + self.engines)
        else:
            calls = self.workers.call(self.trainers, Rank.sync, time.monotonic() + NOTICE_SECONDS)
            calls += self.workers.call(
                self.engines, Rank.sync, time.monotonic() + NOTICE_SECONDS + delay(calls)
            )
        update = Update(calls[:RANKS], calls[RANKS:], self._bytes_sent() - sent)

        for rank, wrong in enumerate(self.workers.call(self.engines, EngineRank.wrong, state)):
            if wrong:
                raise BenchError(
                    f"engine-{rank} holds the wrong bits in {len(wrong)} tensors, first {wrong[0]}."
                )
        return update

    def _bytes_sent(self) -> int:
        return self.workers.call(self.trainers[:1], TrainerRank.bytes_sent, self.link.trainer.interface)[0]


def threads_per_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // (2 * RANKS))


@contextmanager
def start(link: Link, model: Llama, recording: torch.Tensor) -> Iterator[Rig]:
    with scratch_folder() as scratch, Workers(_TIMEOUT_SECONDS) as workers:

        def side(role: str, host: Host) -> list[Worker]:
            environment = {
                "OMP_NUM_THREADS": str(threads_per_rank()),
                "GLOO_SOCKET_IFNAME": host.interface,
                "CUDA_VISIBLE_DEVICES": "",
            }
            return [workers.start(f"{role}-{rank}", environment, host.launcher) for rank in range(RANKS)]

        trainers, engines = side("trainer", link.trainer), side("engine", link.engine)
        for kind, ranks in ((TrainerRank, trainers), (EngineRank, engines)):
            for rank, worker in enumerate(ranks):
                worker.post(kind, rank, scratch / "rendezvous", model, recording)
        workers.collect(trainers + engines)
        yield Rig(link, model, recording, workers, trainers, engines)
