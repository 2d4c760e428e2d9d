"""A sound fleet in lockstep, with replicas that come and go. Every call of a rank that lives must succeed."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence

from chaos.judge import Judge, Violation
from chaos.processes import RankProcess
from chaos.ranks import Order, Placement
from chaos.weights import Layout, Model
from weightsync.cluster import Cluster

NODES = 4
PERIOD = 100
"""In versions. At the end of each, the fleet is the same again, so that its usage can be compared."""

_TIMEOUT_SECONDS = 20
_VISIT = 10  # versions between two comings or goings
_MODES = {0: "Delta", 40: "Full", 60: "Delta"}
_MOST_GUESTS = 2
_RESIDENTS = [(Layout(), [1]), (Layout(), [2]), (Layout(), [3]), (Layout(2, axis=1), [0, 3])]

RankGroup = list[RankProcess]


class Churn:
    """Residents stay. A guest is a new process with a new name and layout, and the visitor is one process
    that joins and closes again and again."""

    def __init__(self, cluster: Cluster, seed: int, log: Callable[[str], None]) -> None:
        self.judge = Judge(_TIMEOUT_SECONDS)
        self.events: Counter[str] = Counter()
        self._cluster, self._log = cluster, log
        self._model, self._chance = Model(shrink=8), random.Random(seed)
        self._numbers = itertools.count()
        self._step = 0
        self._configure(_MODES[0])
        self._trainer = self._start(None, Layout(2), [0, 1])
        self._residents = [self._start("resident", layout, homes) for layout, homes in _RESIDENTS]
        self._visitor = self._start("visitor", Layout(), [2])
        self._guests: list[RankGroup] = []

    def lasting(self) -> dict[str, int]:
        """The processes that last the whole run, by name."""
        agents = {f"agent {number}": agent.pid for number, agent in enumerate(self._cluster.agents)}
        ranks = itertools.chain(self._trainer, *self._residents, self._visitor)
        return agents | {rank.name: rank.pid for rank in ranks}

    def run_period(self) -> None:
        for moment in range(0, PERIOD, _VISIT):
            if moment in _MODES:
                self._configure(_MODES[moment])
            last = moment + _VISIT == PERIOD
            while len(self._guests) >= (1 if last else _MOST_GUESTS):
                self._dismiss(self._guests.pop(self._chance.randrange(len(self._guests))))
            if not last:
                self._welcome()
            self._call([self._visitor], Order("close"))
            self._call([self._visitor], Order("join"))
            self.events["closed and joined again"] += 1
            self._call([self._residents[0]], Order("offload"))
            self.events["offloaded"] += 1
            for _ in range(_VISIT):
                version = self._publish()
                self._call([*self._residents, self._visitor, *self._guests], Order("update", version))

    def close(self) -> None:
        for rank in itertools.chain(self._trainer, *self._residents, self._visitor, *self._guests):
            rank.kill()

    def _configure(self, mode: str) -> None:
        self._cluster.configure({"default": {"transfer": {"mode": mode, "timeout": f"{_TIMEOUT_SECONDS}s"}}})

    def _start(self, kind: str | None, layout: Layout, homes: Sequence[int]) -> RankGroup:
        name = kind and f"{kind}-{next(self._numbers)}"
        sockets = [self._cluster.agents[home].socket for home in homes]
        group = [
            RankProcess(self._model, Placement(name, socket, rank, len(homes), layout))
            for rank, socket in enumerate(sockets)
        ]
        self._call([group], Order("join"))
        return group

    def _welcome(self) -> None:
        chance = self._chance
        # Hundreds of them, so that what is kept for each layout does not stop growing early.
        layout = chance.choice(
            [Layout(), Layout(2, 0, chance.randrange(20)), Layout(2, 1, chance.randrange(250))]
        )
        self._guests.append(self._start("guest", layout, chance.choices(range(NODES), k=layout.parts)))
        self.events["joined"] += 1

    def _dismiss(self, group: RankGroup) -> None:
        how = self._chance.choice(["closed", "killed", "killed mid-update"])
        if how == "closed":
            self._call([group], Order("close"))
        elif how == "killed mid-update":
            version = self._publish()
            for rank in group:
                rank.post(Order("update", version, halt_at=2))
            for rank in group:
                self._await(rank)
                if outcome := rank.receive():
                    raise Violation(f"{rank.name} did not begin to write: {outcome}")
        for rank in group:
            rank.kill()
            self.judge.forget(rank)
        self.events[how] += 1

    def _publish(self) -> int:
        self._step += 1
        self.judge.offer(self._step)
        return self._call([self._trainer], Order("publish", self._step))

    def _call(self, groups: Sequence[RankGroup], order: Order) -> int:
        """Returns the version that all report, or 0."""
        ranks, outcomes = list(itertools.chain(*groups)), []
        for rank in ranks:
            rank.post(order)
        for rank in ranks:
            self._await(rank)
            outcome = rank.receive()
            assert outcome is not None
            self._log(f"{rank.name} {outcome}")
            self.judge.check(rank, rank.name, outcome, outcome.ended - outcome.began)
            if outcome.error:
                raise Violation(f"{order.call} of {rank.name} raised {outcome.error}")
            outcomes.append(outcome)
        return self.judge.check_round("the fleet", outcomes)

    def _await(self, rank: RankProcess) -> None:
        assert rank.order is not None
        while not rank.pipe.poll(1):
            self.judge.check_wait(rank.name, rank.order.call, time.monotonic() - rank.ordered_at)
