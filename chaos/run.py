"""One run: phases of faults under different specs, after each of which the fleet must come together."""

import dataclasses
import functools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from chaos import faults
from chaos.faults import Course, Fault, Scene
from chaos.fleet import Fleet, RankGroup
from chaos.judge import Judge, Violation
from chaos.nodes import Network
from chaos.processes import RankProcess
from chaos.weights import Layout

NODES = 6
TAPPED = (2, 3, 5)
"""The nodes whose frames can be damaged. The others' connections have no proxy to change how they fail."""
# gRPC may take 40 s to give up a connection from before the healing.
SETTLE_SECONDS = 60
_TICK_SECONDS = 0.02
_AMBUSH_SECONDS = 2

# Each node has one of these at most, so a version can stream. The first three make a chain of relays.
_RESIDENTS = [(Layout(), [3]), (Layout(), [4]), (Layout(), [5]), (Layout(2, axis=1), [0, 2])]
_CROWD = [(Layout(2), [5, 5]), (Layout(3, skew=7, transposed=True), [1, 3, 4])]


@dataclass(frozen=True)
class Phase:
    mode: str
    keep_base: str = "Auto"
    verify_every: int = 1
    """With 0, no read-back repairs a wrong byte before the judge sees it."""
    lockstep: bool = False
    """No crowd, and the engines wait inside `update`."""
    outages: tuple[Fault, ...] = ()
    """These strike first, and last until connections have been given up. The other faults go on meanwhile."""

    def __str__(self) -> str:
        text = f"{self.mode}, keepBase {self.keep_base}, verifyEvery {self.verify_every}"
        return text + ", in lockstep" * self.lockstep + ", with outages" * bool(self.outages)


PHASES = [
    Phase("Delta"),
    Phase("Full"),
    Phase("Delta", "Always", verify_every=0),
    Phase("Full", "Never", lockstep=True),
    Phase("Delta", "Always"),
    Phase("Full", "Always", verify_every=0),
    Phase("Delta", "Never", verify_every=0, lockstep=True),
    Phase("Delta", outages=(faults.isolate_agent, faults.freeze_engine)),
    Phase("Delta", outages=(faults.isolate_coordinator, faults.freeze_agent)),
    Phase("Delta", "Never"),
]


class Run:
    def __init__(self, network: Network, seed: int, timeout: float, log: Callable[[str], None]) -> None:
        self.network = network
        self.judge = Judge(timeout)
        # The fleet draws as often as its calls happen to return, which must not move the order of the faults.
        self.fleet = Fleet(self.judge, random.Random(f"fleet {seed}"), log)
        self.faults: Counter[tuple[str, str]] = Counter()
        """By kind, and by the call between whose copies it struck, if it did."""
        self.changes: Counter[str] = Counter()
        """What a sound fleet does too, and so is not counted as a fault."""
        self._chance = random.Random(seed)
        self._timeout, self._log = timeout, log
        self._deck = self._deal()
        self._courses: dict[Course, float] = {}  # with when each goes on
        self._ambush: tuple[Fault, random.Random] | None = None
        self._outages: list[Course] = []
        self._crowd: list[RankGroup] = []

    def enter(self, phase: Phase) -> None:
        self._log(f"PHASE {phase}")
        fleet, nodes = self.fleet, self.network.nodes
        self.network.spec = {
            "transfer": {
                "mode": phase.mode,
                "transport": self.network.transport.name,
                "timeout": f"{round(self._timeout * 1000)}ms",
            },
            "rollouts": [{"name": "default", "keepBase": phase.keep_base}],
            "checker": {"verifyEvery": phase.verify_every},
        }
        self.network.reconcile()
        fleet.lockstep = phase.lockstep
        if fleet.trainer is None:
            faults.start_trainer(
                self._scene(faults.restart_trainer, random.Random(self._chance.random()), None)
            )
            for layout, homes in _RESIDENTS:
                fleet.add("resident", layout, [nodes[home] for home in homes])
        if phase.lockstep:
            for group in fleet.replicas[len(_RESIDENTS) :]:
                fleet.remove(group)
            self._crowd = []
        elif not self._crowd:
            self._crowd = [fleet.add("crowd", layout, [nodes[n] for n in homes]) for layout, homes in _CROWD]
        self.settle()
        scenes = (
            (fault, self._scene(fault, random.Random(self._chance.random()), None)) for fault in phase.outages
        )
        self._outages = [fault(dataclasses.replace(scene, outage=True)) for fault, scene in scenes]
        for course in self._outages:
            self._continue(course)

    def strike(self, mean_gap: float) -> None:
        """Waits, and starts the next fault. Earlier ones may still be going on."""
        fault, chance = next(self._deck), random.Random(self._chance.random())
        self._advance(chance.expovariate(1 / mean_gap))
        self._ambush = fault, chance
        # Half of the faults wait for a rank to be between two copies.
        self.fleet.halting = chance.choice([None, None, "publish", "update"])
        self._advance(_AMBUSH_SECONDS, lambda: self.fleet.halting is None)
        self._spring(None)

    def settle(self) -> float:
        """Heals every fault. Returns the seconds until every replica held a version published after that."""
        self._advance(math.inf, lambda: self._courses.keys().isdisjoint(self._outages))
        for course in self._courses:
            for _ in course:
                pass
        self._courses.clear()
        self.network.reconcile()
        self._log("HEALED")
        self.fleet.settling_since = start = time.monotonic()
        self._advance(SETTLE_SECONDS, lambda: not self.fleet.laggards())
        if laggards := self.fleet.laggards():
            names = ", ".join(group.replica or "the trainer" for group in laggards)
            raise Violation(f"{SETTLE_SECONDS} s after the last fault was healed, not current: {names}")
        self.fleet.settling_since, seconds = None, time.monotonic() - start
        for node in self.network.nodes:
            node.read_metrics()
        self.network.check_transport()
        return seconds

    def relayed_bytes(self) -> int:
        nodes = self.network.nodes[faults.TRAINER_NODES :]
        return sum(node.counted("transfer_bytes_total", "direction")["sent"] for node in nodes)

    def _deal(self) -> Iterator[Fault]:
        while True:
            yield from self._chance.sample(faults.DECK, len(faults.DECK))

    def _scene(
        self, fault: Fault, chance: random.Random, halted: tuple[RankGroup, RankProcess] | None
    ) -> Scene:
        moment = "" if halted is None else "update" if halted[0].replica else "publish"
        landed = functools.partial(self._count, fault, moment)
        deadline = self.judge.deadline("update")
        return Scene(self.network, self.fleet, chance, self._timeout, deadline, self._log, landed, halted)

    def _count(self, fault: Fault, moment: str, victim: str) -> None:
        kind = fault.__name__.replace("_", " ")
        if fault in faults.CHANGES:
            self.changes[kind] += 1
        else:
            self.faults[kind, moment] += 1
        self._log(f"FAULT {kind}: {victim}" + f", in the middle of {moment}" * bool(moment))

    def _spring(self, halted: tuple[RankGroup, RankProcess] | None) -> None:
        if self._ambush is not None:
            (fault, chance), self._ambush, self.fleet.halting = self._ambush, None, None
            self._continue(fault(self._scene(fault, chance, halted)))

    def _continue(self, course: Course) -> None:
        if (seconds := next(course, None)) is None:
            self._courses.pop(course, None)
        else:
            self._courses[course] = time.monotonic() + seconds

    def _advance(self, seconds: float, done: Callable[[], bool] = lambda: False) -> None:
        end = time.monotonic() + seconds
        while not done() and time.monotonic() < end:
            self.fleet.advance(_TICK_SECONDS, lambda group, rank: self._spring((group, rank)))
            for course in [course for course, due in self._courses.items() if due <= time.monotonic()]:
                self._continue(course)
            for node in self.network.nodes:
                node.check()
            self.network.reconcile()
