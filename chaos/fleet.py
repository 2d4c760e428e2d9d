"""The trainer and the replicas, driven as a job's controller would. A team's ranks call together."""

import contextlib
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from chaos.judge import Judge
from chaos.nodes import Node
from chaos.processes import RankProcess, inside
from chaos.ranks import Order, Outcome, Seat
from chaos.weights import Layout, Model

_STEP_SECONDS = 0.25
_RETRY_SECONDS = 0.2
_REPUBLISH_SECONDS = 10
# A call that has not returned is timed from outside, which also counts the rank's start and its comparison.
_OUTSIDE_SECONDS = 2


@dataclass(eq=False)
class Team:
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
    errand: Order | None = None
    """Its next call, in place of the usual one."""
    paused: bool = False
    """Whether it makes no call but its errand."""
    superseded_at: float | None = None
    """For a trainer with a successor, when that one's first publish returned."""

    @property
    def idle(self) -> bool:
        return all(rank.order is None for rank in self.ranks)


class Fleet:
    def __init__(self, judge: Judge, chance: random.Random, log: Callable[[str], None]) -> None:
        self.teams: list[Team] = []
        self.trainer: Team | None = None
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
    def replicas(self) -> list[Team]:
        return [team for team in self.teams if team.replica]

    def add(self, kind: str | None, layout: Layout, nodes: Sequence[Node]) -> Team:
        """Starts a replica under a fresh name or, with no `kind`, a trainer that takes over."""
        team = Team(kind and f"{kind}-{next(self._numbers)}", layout, nodes)
        self.teams.append(team)
        team.ranks = [self._start(team, rank) for rank in range(len(nodes))]
        places = ", ".join(node.name for node in nodes)
        self._log(f"{team.replica or 'a trainer'} starts as {layout} on {places}")
        if kind is None:
            if self.trainer:
                self.trainer.superseded_at = math.inf
            self.trainer = team
        return team

    def remove(self, team: Team) -> None:
        for rank in team.ranks:
            self.kill(rank)
        with contextlib.suppress(ValueError):
            self.teams.remove(team)

    def kill(self, rank: RankProcess) -> None:
        rank.kill()
        self._judge.forget(rank)

    def revive(self, team: Team) -> None:
        """Starts new processes in the places of the dead."""
        self._log(f"{team.replica} is whole again")
        team.ranks = [rank if rank.alive else self._start(team, rank.seat.rank) for rank in team.ranks]
        team.ready = False

    def close(self) -> None:
        for team in list(self.teams):
            self.remove(team)

    def laggards(self) -> list[Team]:
        """While settling, the teams that do not hold the trainer's newest version."""
        assert self.trainer is not None
        assert self.settling_since is not None
        if self.published_at < self.settling_since:
            return [self.trainer]
        return [team for team in self.teams if not team.ready or team.version != self.trainer.version]

    def advance(self, seconds: float, on_halt: Callable[[Team, RankProcess], None]) -> None:
        """Gives idle teams their next call, and judges the answers that come within `seconds`."""
        for team in list(self.teams):
            if team.idle and all(rank.alive for rank in team.ranks):
                self._drive(team)
        ranks = {rank.pipe: (team, rank) for team in self.teams for rank in team.ranks if rank.alive}
        now = time.monotonic()
        answered = wait(list(ranks), seconds)
        for pipe, (team, rank) in ranks.items():
            if rank.alive and pipe in answered:
                self._hear(team, rank, on_halt)
            elif rank.order is not None:
                waited = rank.seconds_awake(rank.ordered_at, now) - _OUTSIDE_SECONDS
                self._judge.check_wait(rank.name, rank.order.call, waited)

    def _start(self, team: Team, rank: int) -> RankProcess:
        step = self._chance.choice([0, self.step])
        node = team.nodes[rank]
        with inside(node.namespace):
            seat = Seat(team.replica, node.agent.socket, rank, len(team.nodes), team.layout, step)
            return RankProcess(self._model, seat)

    def _hear(self, team: Team, rank: RankProcess, on_halt: Callable[[Team, RankProcess], None]) -> None:
        outcome = rank.receive()
        if outcome is None:
            on_halt(team, rank)
            return rank.resume()
        self._log(f"{rank.name} {outcome}")
        self._judge.check(rank, rank.name, outcome, rank.seconds_awake(outcome.began, outcome.ended))
        self._judge.check_superseded(rank.name, outcome, team.superseded_at)
        team.outcomes.append(outcome)
        if team.idle:
            self._conclude(team)

    def _conclude(self, team: Team) -> None:
        outcomes, now = team.outcomes, time.monotonic()
        call, report = outcomes[0].order.call, outcomes[0].report
        version = self._judge.check_round(team.replica or "the trainer", outcomes)
        version *= len(outcomes) == len(team.ranks)
        if call == "close":
            return self.remove(team)
        if call in ("publish", "update", "offload"):
            team.ready = version > 0
        if call == "update" and report and version > team.version:
            self.updates[report.mode] += 1
        if call == "publish" and version and team is self.trainer:
            self.published_at = outcomes[0].began
            for other in self.teams:
                if other.superseded_at is not None:
                    other.superseded_at = min(other.superseded_at, now)
            if self._chance.random() < 0.15:
                team.errand = self._chance.choice([Order("wait", version), Order("serve")])
        team.version = version or team.version
        if any(outcome.error for outcome in outcomes) or (call == "update" and not version):
            team.next_at = now + _RETRY_SECONDS
        elif call == "publish":
            team.next_at = now + _STEP_SECONDS
        elif call == "update" and not self.lockstep:
            team.next_at = now + self._chance.uniform(0, 2 * _STEP_SECONDS)

    def _drive(self, team: Team) -> None:
        if time.monotonic() < team.next_at or (team.paused and not team.errand):
            return
        team.outcomes = []
        if outsiders := [rank for rank in team.ranks if not rank.joined]:
            for rank in outsiders:
                rank.post(Order("join"))
            return
        order = team.errand or (self._next_update(team) if team.replica else self._next_publish(team))
        team.errand = None
        halter = self._chance.choice(team.ranks) if order.call == self.halting else None
        for rank in team.ranks:
            rank.post(Order(order.call, order.number, self._chance.randint(2, 6) if rank is halter else 0))

    def _next_publish(self, team: Team) -> Order:
        settled = self.settling_since is not None and team.ready and self.published_at > self.settling_since
        if settled and time.monotonic() < self.published_at + _REPUBLISH_SECONDS:
            return Order("serve")
        self.step += 1
        self._judge.offer(self.step)
        return Order("publish", self.step)

    def _next_update(self, team: Team) -> Order:
        waits = team.ready and self.settling_since is None and (self.lockstep or self._chance.random() < 0.6)
        if self.settling_since is not None:
            team.next_at = time.monotonic() + _RETRY_SECONDS
        return Order("update", team.version + 1 if waits else 0)
