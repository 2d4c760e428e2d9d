"""Row S11: the product on loopback, at a base size and with ten times the bytes, tensors or replicas."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from bench import product, recording, rig, scenarios
from bench.network import LOOPBACK
from bench.residence import Residence
from bench.rig import Update
from bench.scaling_ranks import Engines, Trainer, pid
from bench.workload import RANKS, Matrices, State
from weightsync.cluster import Agent
from weightsync.demo.workers import Workers

_FACTORS = (1, 10)


@dataclass(frozen=True)
class Case:
    model: Matrices
    replicas: int = 1
    """Each has an agent of its own."""


# Each base is an eighth of `mib`.
def more_bytes(mib: int) -> list[Case]:
    """At 512 MiB even the base's shards are whole blocks, so pieces are as large at both sizes."""
    return [Case(Matrices(16, 4 * mib * factor, 1024)) for factor in _FACTORS]


def more_tensors(mib: int) -> list[Case]:
    """They keep their size of 32 KiB, so the bytes grow with them."""
    return [Case(Matrices(4 * mib * factor, 128, 128)) for factor in _FACTORS]


def more_replicas(mib: int) -> list[Case]:
    """From two, so that the base has a relay too."""
    return [Case(more_bytes(mib)[0].model, replicas=2 * factor) for factor in _FACTORS]


@dataclass(frozen=True)
class Peak:
    """Resident bytes during one update, above those before any rank joined."""

    agents: int
    ranks: int


@dataclass(frozen=True)
class Sample:
    case: Case
    join_seconds: float
    """For every rank to construct its `Publisher` or `Subscriber`."""
    series: scenarios.Series
    cold_peak: Peak
    """Joining included."""
    warm_peaks: list[Peak]


@dataclass(frozen=True)
class Growth:
    base: Sample
    large: Sample


class _Rig:
    """One case's trainer and replicas, which have joined `agents` once it is constructed."""

    def __init__(self, case: Case, states: torch.Tensor, workers: Workers, agents: Sequence[Agent]) -> None:
        self._case, self._states, self._workers = case, states, workers
        self._updates: list[Update] = []
        self._peaks: list[Peak] = []
        self._trainers = rig.start_ranks(workers, "trainer", LOOPBACK.trainer)
        self._engines = rig.start_ranks(workers, "engines", LOOPBACK.engine)
        for rank in range(RANKS):
            self._trainers[rank].post(Trainer, rank, case.model, states)
            self._engines[rank].post(Engines, rank, case.model, states, case.replicas)
        workers.collect(self._trainers + self._engines)

        self._agents_memory = Residence([agent.pid for agent in agents])
        self._ranks_memory = Residence(workers.call(self._trainers + self._engines, pid))
        start = time.monotonic()
        workers.call(self._trainers, Trainer.join, agents[0].socket)
        workers.call(self._engines, Engines.join, [agent.socket for agent in agents[1:]])
        self._join_seconds = time.monotonic() - start

    def update(self, step: int) -> None:
        """Both sides enter at once, so that the engines' look at their tensors is timed at every size."""
        self._workers.call(self._trainers, Trainer.load, State(step))
        if self._updates:
            self._agents_memory.reset()
            self._ranks_memory.reset()
        start = time.monotonic() + rig.NOTICE_SECONDS
        for trainer, engines in zip(self._trainers, self._engines, strict=True):
            trainer.post(Trainer.sync, start)
            engines.post(Engines.sync, start)
        calls = self._workers.collect(self._trainers + self._engines)
        self._peaks.append(Peak(self._agents_memory.peak_bytes(), self._ranks_memory.peak_bytes()))
        update = Update(calls[:RANKS], [call for rank in calls[RANKS:] for call in rank], link_bytes=0)

        rig.check_bits(self._workers, self._engines, Engines.wrong, State(step))
        if self._updates:
            scenarios.require_delta(update, recording.changed(self._states, step, self._case.model.elements))
        else:
            scenarios.require(update, "full")
        self._updates.append(update)

    def sample(self) -> Sample:
        series = scenarios.Series(self._updates[0], self._updates[1:])
        return Sample(self._case, self._join_seconds, series, self._peaks[0], self._peaks[1:])


@contextmanager
def _start(case: Case, states: torch.Tensor) -> Iterator[_Rig]:
    """Every process is new, so that none has memory left over from another case."""
    hosts = [LOOPBACK.trainer] + [LOOPBACK.engine] * case.replicas
    with (
        product.fleet(hosts, product.SNAPSHOT, case.replicas) as agents,
        Workers(rig.TIMEOUT_SECONDS) as workers,
    ):
        yield _Rig(case, states, workers, agents)


def compare(cases: Sequence[Case], states: torch.Tensor) -> Growth:
    """The sizes take turns, so that they meet the same load on the machine, and neither stays in cache."""
    with ExitStack() as stack:
        rigs = [stack.enter_context(_start(case, states)) for case in cases]
        for step in range(1, len(states)):
            for each in rigs:
                each.update(step)
        return Growth(*(each.sample() for each in rigs))
