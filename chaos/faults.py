"""The faults. Each is a generator that yields how long to wait before it goes on, and that ends healed.

One that finds no victim ends at once, and is not counted.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from chaos.fleet import Fleet, RankGroup
from chaos.nodes import Network, Node
from chaos.processes import RankProcess
from chaos.ranks import Order
from chaos.weights import Layout

T = TypeVar("T")
Course = Iterator[float]

TRAINER_NODES = 3
"""The trainer is always on two of the first so many."""
_MOST_GUESTS = 3
_LIMITS = ["32Mi", "20Mi", "12Mi", "8Mi", "5Mi", "3Mi"]
# Longer than the 40 s after which gRPC gives a silent connection up.
_OUTAGE_SECONDS = 45


@dataclass(frozen=True)
class Scene:
    network: Network
    fleet: Fleet
    chance: random.Random
    timeout: float
    deadline: float
    log: Callable[[str], None]
    landed: Callable[[str], None]
    """Counts the fault, once it has really been done."""
    halted: tuple[RankGroup, RankProcess] | None = None
    """The rank that stands in the middle of its copies, if any does."""
    outage: bool = False

    def duration(self) -> float:
        """Some outlast the deadline, as a call that waits for the healing must be seen to be late."""
        if self.outage:
            return _OUTAGE_SECONDS
        spans = [
            (0.05, self.timeout),
            (self.timeout, self.timeout + 5),
            (self.deadline + 3, self.deadline + 5),
        ]
        return self.chance.uniform(*self.chance.choices(spans, [65, 32, 3])[0])

    def victim(self, candidates: Sequence[T]) -> T | None:
        """Mostly the halted rank, its group or its node, if that is among them."""
        group, rank = self.halted or (None, None)
        near = [group, rank, group.nodes[rank.placement.rank]] if group and rank else []
        if (aimed := [each for each in candidates if each in near]) and self.chance.random() < 0.7:
            return aimed[0]
        return self.chance.choice(candidates) if candidates else None


def start_trainer(scene: Scene) -> None:
    """With another world size than the last, and now and then from an earlier checkpoint."""
    fleet, chance = scene.fleet, scene.chance
    size = chance.choice([n for n in (1, 2, 3, 4) if not fleet.trainer or n != len(fleet.trainer.ranks)])
    parts = chance.choice([size, size, *(n for n in (1, 2) if size % n == 0)])
    homes = [scene.network.nodes[number] for number in chance.sample(range(TRAINER_NODES), 2)]
    fleet.step = max(0, fleet.step - chance.choice([0, 0, 1, 3]))
    fleet.add(None, Layout(parts, chance.randrange(2)), [homes[rank % 2] for rank in range(size)])


def _whole(groups: Sequence[RankGroup | None]) -> list[RankGroup]:
    return [t for t in groups if t and all(r.alive and not r.frozen for r in t.ranks)]


def kill_engine(scene: Scene) -> Course:
    if (group := scene.victim(_whole(scene.fleet.replicas))) and (rank := scene.victim(group.ranks)):
        yield from _kill_rank(scene, group, rank)
        if scene.chance.random() < 0.5:  # Most engines start again as a whole.
            for other in group.ranks:
                scene.fleet.kill(other)
        if group in scene.fleet.groups:
            scene.fleet.revive(group)


def restart_trainer(scene: Scene) -> Course:
    """SIGKILL for one rank, later for the others, and then another world size."""
    if (group := scene.victim(_whole([scene.fleet.trainer]))) and (rank := scene.victim(group.ranks)):
        yield from _kill_rank(scene, group, rank)
        scene.fleet.remove(group)
        start_trainer(scene)


def _kill_rank(scene: Scene, group: RankGroup, rank: RankProcess) -> Course:
    scene.fleet.kill(rank)
    scene.landed(rank.name)
    yield scene.chance.uniform(0, 1.5 * scene.timeout)


def freeze_engine(scene: Scene) -> Course:
    return _freeze_rank(scene, scene.fleet.replicas)


def freeze_trainer(scene: Scene) -> Course:
    return _freeze_rank(scene, [scene.fleet.trainer])


def _freeze_rank(scene: Scene, groups: Sequence[RankGroup | None]) -> Course:
    if (group := scene.victim(_whole(groups))) and (rank := scene.victim(group.ranks)):
        rank.freeze()
        scene.landed(rank.name)
        yield scene.duration()
        rank.thaw()
        scene.log(f"{rank.name} is thawed")


def supersede_trainer(scene: Scene) -> Course:
    """A trainer that was taken for dead wakes beside its successor, and goes on publishing."""
    group = scene.victim(_whole([scene.fleet.trainer]))
    if group and all(rank.joined for rank in group.ranks):
        for rank in group.ranks:
            rank.freeze()
        start_trainer(scene)
        scene.landed("the trainer")
        yield scene.chance.uniform(0, 1.5 * scene.timeout)
        for rank in group.ranks:
            rank.thaw()
        scene.log("the old trainer is thawed")
        yield scene.timeout
        scene.fleet.remove(group)


def kill_agent(scene: Scene) -> Course:
    return _kill_node(scene, scene.network.nodes[1:])


def kill_coordinator(scene: Scene) -> Course:
    return _kill_node(scene, scene.network.nodes[:1])


def _kill_node(scene: Scene, nodes: Sequence[Node]) -> Course:
    if node := scene.victim([node for node in nodes if node.running]):
        node.kill()
        scene.landed(node.name)
        yield scene.chance.choice([0, scene.duration()])
        node.start()
        scene.log(f"{node.name} has started again")


def freeze_agent(scene: Scene) -> Course:
    return _freeze_node(scene, scene.network.nodes[1:])


def freeze_coordinator(scene: Scene) -> Course:
    return _freeze_node(scene, scene.network.nodes[:1])


def _freeze_node(scene: Scene, nodes: Sequence[Node]) -> Course:
    if node := scene.victim([node for node in nodes if node.running]):
        node.freeze()
        scene.landed(node.name)
        yield scene.duration()
        if scene.chance.random() < 0.2:  # as a liveness probe would
            node.kill()
            node.start()
            scene.log(f"{node.name} has started again")
        else:
            node.thaw()
            scene.log(f"{node.name} is thawed")


def partition(scene: Scene) -> Course:
    """Cuts one link, one node or half the fleet off, and now and then in one direction only."""
    network, chance = scene.network, scene.chance
    first = scene.victim(network.nodes)
    nodes = sorted(network.nodes, key=lambda node: (node is not first, chance.random()))
    split, end = chance.choice([(1, 2), (1, 2), (1, None), (len(nodes) // 2, None)])
    return _cut(scene, nodes[:split], nodes[split:end], chance.choice([1, 2, 2]))


def isolate_agent(scene: Scene) -> Course:
    return _isolate(scene, scene.chance.choice(scene.network.nodes[TRAINER_NODES:]))


def isolate_coordinator(scene: Scene) -> Course:
    return _isolate(scene, scene.network.nodes[0])


def _isolate(scene: Scene, node: Node) -> Course:
    return _cut(scene, [node], [other for other in scene.network.nodes if other is not node], 2)


def _cut(scene: Scene, near: Sequence[Node], far: Sequence[Node], ways: int) -> Course:
    network = scene.network
    directions = scene.chance.sample([(near, far), (far, near)], ways)
    cuts = [network.cut(*direction) for direction in directions]
    names = [[", ".join(node.name for node in side) for side in direction] for direction in directions]
    what = f"{names[0][0]} cannot hear {names[0][1]}" + ", nor be heard" * (len(names) - 1)
    scene.landed(what)
    yield scene.duration()
    for cut in cuts:
        network.mend(cut)
    scene.log(f"mended: {what}")


def corrupt_frames(scene: Scene) -> Course:
    if (node := scene.victim([node for node in scene.network.nodes if node.proxy])) and node.proxy:
        before = node.proxy.hits
        node.proxy.damage_next(scene.chance.choice([1, 1, 3, 20]))
        yield 2 * scene.timeout
        node.proxy.damage_next(0)
        if hits := node.proxy.hits - before:
            scene.landed(f"{hits} on their way to {node.name}")


def shrink_budget(scene: Scene) -> Course:
    network = scene.network
    if network.memory_limit is None:
        landed = False
        for network.memory_limit in _LIMITS[: scene.chance.randint(3, len(_LIMITS))]:
            if network.reconcile() and not landed:
                scene.landed("every node that can be reached")
                landed = True
            scene.log(f"the limit is {network.memory_limit}")
            yield scene.chance.uniform(0.3, 1.5)
        network.memory_limit = None
        scene.log("the limit is lifted")


def join(scene: Scene) -> Course:
    chance = scene.chance
    if len(_guests(scene)) < _MOST_GUESTS:
        parts = chance.randint(1, 3)
        layout = Layout(parts, chance.randrange(2), chance.choice([0, chance.randrange(100)]))
        group = scene.fleet.add("guest", layout, chance.choices(scene.network.nodes, k=parts))
        scene.landed(f"{group.replica} on {', '.join(node.name for node in group.nodes)}")
    yield 0


def leave(scene: Scene) -> Course:
    if group := scene.victim([group for group in _whole(_guests(scene)) if not group.paused]):
        group.paused, group.next_order = True, Order("close")
        scene.landed(f"{group.replica}")
    yield 0


def _guests(scene: Scene) -> list[RankGroup]:
    return [group for group in scene.fleet.replicas if f"{group.replica}".startswith("guest")]


def lag(scene: Scene) -> Course:
    return _pause(scene, _whole(scene.fleet.replicas), None)


def offload(scene: Scene) -> Course:
    """The engine then discards its memory."""
    return _pause(scene, [group for group in _whole(scene.fleet.replicas) if group.ready], Order("offload"))


def _pause(scene: Scene, groups: Sequence[RankGroup], next_order: Order | None) -> Course:
    if group := scene.victim([group for group in groups if not group.paused]):
        group.paused, group.next_order = True, next_order
        scene.landed(f"{group.replica}")
        yield scene.timeout + scene.duration()
        group.paused = False


Fault = Callable[[Scene], Course]

CHANGES: list[Fault] = [join, leave, lag, offload]
DECK: list[Fault] = [
    *[kill_engine, freeze_engine, kill_agent, freeze_agent, partition, corrupt_frames] * 2,
    *[
        restart_trainer,
        restart_trainer,
        freeze_trainer,
        supersede_trainer,
        kill_coordinator,
        freeze_coordinator,
    ],
    *[partition, shrink_budget, shrink_budget, *CHANGES],
]
"""Dealt in a seeded order and then shuffled again, so that even a short run has every kind."""
