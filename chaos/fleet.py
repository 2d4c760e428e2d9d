"""The trainer and the replicas, driven as a job's controller would. A group's ranks call together."""

import contextlib
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from bench.network import inside
from chaos.judge import Judge
from chaos.nodes import Node
from chaos.processes import RankProcess
from chaos.ranks import Order, Outcome, Placement
from chaos.weights import Layout, Model

_STEP_SECONDS = 0.25
_RETRY_SECONDS = 0.2
_REPUBLISH_SECONDS = 10
# A call that has not returned is timed from outside, which also counts the rank's start and its comparison.
_OUTSIDE_SECONDS = 2


@dataclass(eq=False)
class RankGroup:
    replica: str | None
    layout: Layout
    nodes: Sequence[Node]
    """One for each rank."""
    ranks: list[RankProcess] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    version: int = 0
    """The last that all its ranks reported."""
    ready: bool = False
    """Whether its last publish or update reported that."""
    next_at: float = 0.0
    next_order: Order | None = None
    """Its next call, in place of the usual one."""
    paused: bool = False
    """Whether it makes no call but its `next_order`."""
    superseded_at: float | None = None
    """For a trainer with a successor, when that one's first publish returned."""

    @property
    def idle(self) -> bool:
        return all(rank.order is None for rank in self.ranks)


class Fleet:
    def __init__(self, judge: Judge, chance: random.Random, log: Callable[[str], None]) -> None:
        self.groups: list[RankGroup] = []
        self.trainer: RankGroup | None = None
        self.step = 0
        self.lockstep = False
        """Whether engines always wait inside `update`, as they must for a version to stream."""
        self.settling_since: float | None = None
        """While this is set, the trainer stands still after a publish, so that all can catch up."""
        self.published_at = 0.0
        self.halting: str | None = None
        """The call in which some rank should halt."""
        self.updates: Counter[str] = Counter()
        """Of whole replicas that took a new version, by mode."""
        self._model, self._judge, self._chance, self._log = Model(), judge, chance, log
        self._numbers = itertools.count()

    @property
    def replicas(self) -> list[RankGroup]:
        return [group for group in self.groups if group.replica]

    def add(self, kind: str | None, layout: Layout, nodes: Sequence[Node]) -> RankGroup:
        """Starts a replica under a fresh name or, with no `kind`, a trainer that takes over."""
        group = RankGroup(kind and f"{kind}-{next(self._numbers)}", layout, nodes)
        self.groups.append(group)
        group.ranks = [self._start(group, rank) for rank in range(len(nodes))]
        places = ", ".join(node.name for node in nodes)
        self._log(f"{group.replica or 'a trainer'} starts as {layout} on {places}")
        if kind is None:
            if self.trainer:
                self.trainer.superseded_at = math.inf
            self.trainer = group
        return group

    def remove(self, group: RankGroup) -> None:
        for rank in group.ranks:
            self.kill(rank)
        with contextlib.suppress(ValueError):
            self.groups.remove(group)

    def kill(self, rank: RankProcess) -> None:
        rank.kill()
        self._judge.forget(rank)

    def revive(self, group: RankGroup) -> None:
        """Starts new processes in the places of the dead."""
        self._log(f"{group.replica} is whole again")
        group.ranks = [
            rank if rank.alive else self._start(group, rank.placement.rank) for rank in group.ranks
        ]
        group.ready = False

    def close(self) -> None:
        for group in list(self.groups):
            self.remove(group)

    def laggards(self) -> list[RankGroup]:
        """While settling, the groups that do not hold the trainer's newest version."""
        assert self.trainer is not None
        assert self.settling_since is not None
        if self.published_at < self.settling_since:
            return [self.trainer]
        return [group for group in self.groups if not group.ready or group.version != self.trainer.version]

    def advance(self, seconds: float, on_halt: Callable[[RankGroup, RankProcess], None]) -> None:
        """Gives idle groups their next call, and judges the answers that come within `seconds`."""
        for group in list(self.groups):
            if group.idle and all(rank.alive for rank in group.ranks):
                self._drive(group)
        ranks = {rank.pipe: (group, rank) for group in self.groups for rank in group.ranks if rank.alive}
        now = time.monotonic()
        answered = wait(list(ranks), seconds)
        for pipe, (group, rank) in ranks.items():
            if rank.alive and pipe in answered:
                self._hear(group, rank, on_halt)
            elif rank.order is not None:
                waited = rank.seconds_awake(rank.ordered_at, now) - _OUTSIDE_SECONDS
                self._judge.check_wait(rank.name, rank.order.call, waited)

    def _start(self, group: RankGroup, rank: int) -> RankProcess:
        step = self._chance.choice([0, self.step])
        node = group.nodes[rank]
        with inside(node.namespace):
            placement = Placement(
                group.replica, node.agent.socket, rank, len(group.nodes), group.layout, step
            )
            return RankProcess(self._model, placement)

    def _hear(
        self, group: RankGroup, rank: RankProcess, on_halt: Callable[[RankGroup, RankProcess], None]
    ) -> None:
        outcome = rank.receive()
        if outcome is None:
            on_halt(group, rank)
            return rank.resume()
        self._log(f"{rank.name} {outcome}")
        self._judge.check(rank, rank.name, outcome, rank.seconds_awake(outcome.began, outcome.ended))
        self._judge.check_superseded(rank.name, outcome, group.superseded_at)
        group.outcomes.append(outcome)
        if group.idle:
            self._conclude(group)

    def _conclude(self, group: RankGroup) -> None:
        outcomes, now = group.outcomes, time.monotonic()
        call, report = outcomes[0].order.call, outcomes[0].report
        version = self._judge.check_round(group.replica or "the trainer", outcomes)
        version *= len(outcomes) == len(group.ranks)
        if call == "close":
            return self.remove(group)
        if call in ("publish", "update", "offload"):
            group.ready = version > 0
        if call == "update" and report and version > group.version:
            self.updates[report.mode] += 1
        if call == "publish" and version and group is self.trainer:
            self.published_at = outcomes[0].began
            for other in self.groups:
                if other.superseded_at is not None:
                    other.superseded_at = min(other.superseded_at, now)
            if self._chance.random() < 0.15:
                group.next_order = self._chance.choice([Order("wait", version), Order("serve")])
        group.version = version or group.version
        if any(outcome.error for outcome in outcomes) or (call == "update" and not version):
            group.next_at = now + _RETRY_SECONDS
        elif call == "publish":
            group.next_at = now + _STEP_SECONDS
        elif call == "update" and not self.lockstep:
            group.next_at = now + self._chance.uniform(0, 2 * _STEP_SECONDS)

    def _drive(self, group: RankGroup) -> None:
        if time.monotonic() < group.next_at or (group.paused and not group.next_order):
            return
        group.outcomes = []
        if outsiders := [rank for rank in group.ranks if not rank.joined]:
            for rank in outsiders:
                rank.post(Order("join"))
            return
        order = group.next_order or (self._next_update(group) if group.replica else self._next_publish(group))
        group.next_order = None
        halter = self._chance.choice(group.ranks) if order.call == self.halting else None
        for rank in group.ranks:
            rank.post(Order(order.call, order.number, self._chance.randint(2, 6) if rank is halter else 0))

    def _next_publish(self, group: RankGroup) -> Order:
        settled = self.settling_since is not None and group.ready and self.published_at > self.settling_since
        if settled and time.monotonic() < self.published_at + _REPUBLISH_SECONDS:
            return Order("serve")
        self.step += 1
        self._judge.offer(self.step)
        return Order("publish", self.step)

    def _next_update(self, group: RankGroup) -> Order:
        waits = group.ready and self.settling_since is None and (self.lockstep or self._chance.random() < 0.6)
        if self.settling_since is not None:
            group.next_at = time.monotonic() + _RETRY_SECONDS
        return Order("update", group.version + 1 if waits else 0)
