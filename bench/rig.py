"""A trainer and its engines on their hosts, and the timing of one update between them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from bench.checkout import Checkout, imported_client
from bench.errors import BenchError
from bench.method import End
from bench.network import Host, Link
from bench.ranks import Call, EngineRank, Rank, TrainerRank
from bench.workload import RANKS, Model, State
from weightsync.demo.cleanup import scratch_folder
from weightsync.demo.workers import Worker, Workers

TIMEOUT_SECONDS = 600
NOTICE_SECONDS = 0.1
"""A side's ranks are given one start time, this far ahead, so that they enter together."""


@dataclass(frozen=True)
class Update:
    trainers: list[Call]
    engines: list[Call]
    link_bytes: int
    rail_bytes: Sequence[int] = ()
    """The part of `link_bytes` that each rail carried, if the hosts have rails."""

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

    @property
    def cpu_seconds(self) -> dict[str, float]:
        """What each watched group of processes used, between the two moments that bound `seconds`."""
        before = min(self.trainers, key=lambda call: call.entered).cpu_before
        after = max(self.engines, key=lambda call: call.returned).cpu_after
        return {name: after[name] - before[name] for name in before}


@dataclass(frozen=True)
class Rig:
    hosts: list[Host]
    """The trainer's, and then one for each engine."""
    model: Model
    recording: torch.Tensor
    workers: Workers
    trainers: list[Worker]
    engines: list[Worker]
    """All the ranks of the first engine, then those of the second, and so on."""
    checkout: Checkout | None = None
    """Whose client and agent run, if not this checkout's."""

    def widened(self, hosts: Sequence[Host]) -> "Rig":
        """With one more engine on each of `hosts`. Only the product can serve those."""
        more = []
        for number, host in enumerate(hosts, len(self.hosts)):
            for rank, worker in enumerate(start_ranks(self.workers, f"engine{number}", host, self.checkout)):
                worker.post(EngineRank, rank, None, self.model, self.recording)
                more.append(worker)
        self.workers.collect(more)
        return replace(self, hosts=[*self.hosts, *hosts], engines=self.engines + more)

    @contextmanager
    def replaying(self, recording: torch.Tensor) -> Iterator["Rig"]:
        self.workers.call(self.trainers + self.engines, Rank.replay, recording)
        yield replace(self, recording=recording)
        self.workers.call(self.trainers + self.engines, Rank.replay, self.recording)

    def watch(self, agents: Sequence[int]) -> None:
        """Has updates count the CPU time of the ranks and of these processes, until `using` ends."""
        groups = {
            "agents": agents,
            "trainer_ranks": self.workers.call(self.trainers, Rank.pid),
            "engine_ranks": self.workers.call(self.engines, Rank.pid),
        }
        self.workers.call(self.trainers + self.engines, Rank.watch, groups)

    def load(self, trainer: State, engine: State | None) -> None:
        self.workers.call(self.trainers, TrainerRank.load, trainer)
        self.workers.call(self.engines, EngineRank.load, engine)

    @contextmanager
    def using(self, sender: Callable[..., End], *receivers: Callable[..., End]) -> Iterator[None]:
        """There is one receiver for each engine."""
        for trainer in self.trainers:
            trainer.post(Rank.open, sender)
        for index, engine in enumerate(self.engines):
            engine.post(Rank.open, receivers[index // RANKS])
        self.workers.collect(self.trainers + self.engines)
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
        before = self._bytes_sent()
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
        sent = [total - earlier for total, earlier in zip(self._bytes_sent(), before, strict=True)]
        update = Update(calls[:RANKS], calls[RANKS:], sum(sent), sent[1:])
        check_bits(self.workers, self.engines, EngineRank.wrong, state)
        return update

    def _bytes_sent(self) -> list[int]:
        """On the trainer's own interface, and then on each of its rails."""
        interfaces = [host.interface for host in (self.hosts[0], *self.hosts[0].rails)]
        return self.workers.call(self.trainers[:1], TrainerRank.bytes_sent, interfaces)[0]


def threads_per_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // (2 * RANKS))


def rank_environment(host: Host) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(threads_per_rank()),
        "GLOO_SOCKET_IFNAME": host.interface,
        "CUDA_VISIBLE_DEVICES": "",
    }


def start_ranks(workers: Workers, role: str, host: Host, checkout: Checkout | None = None) -> list[Worker]:
    launcher = host.launcher + (checkout.launcher if checkout else ())
    return [workers.start(f"{role}-{rank}", rank_environment(host), launcher) for rank in range(RANKS)]


def check_bits(
    workers: Workers, engines: list[Worker], wrong: Callable[..., list[str]], state: State
) -> None:
    for engine, tensors in zip(engines, workers.call(engines, wrong, state), strict=True):
        if tensors:
            raise BenchError(
                f"{engine.name} holds the wrong bits in {len(tensors)} tensors, first {tensors[0]}."
            )


@contextmanager
def start(
    link: Link,
    model: Model,
    recording: torch.Tensor,
    checkout: Checkout | None = None,
    engine: type[EngineRank] = EngineRank,
) -> Iterator[Rig]:
    with scratch_folder() as scratch, Workers(TIMEOUT_SECONDS) as workers:
        trainers = start_ranks(workers, "trainer", link.trainer, checkout)
        engines = start_ranks(workers, "engine", link.engine, checkout)
        for kind, ranks in ((TrainerRank, trainers), (engine, engines)):
            for rank, worker in enumerate(ranks):
                worker.post(kind, rank, scratch / "rendezvous", model, recording)
        workers.collect(trainers + engines)
        if checkout:
            for client in workers.call(trainers + engines, imported_client):
                checkout.require_client(client)
        yield Rig([link.trainer, link.engine], model, recording, workers, trainers, engines, checkout)
