"""Series of updates on a rig: a cold one, and then a warm one for each recorded step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import weightsync
from bench import broadcast, metrics, product, recording, sparse
from bench.errors import BenchError
from bench.network import BITS_PER_SECOND, Host
from bench.peers import writes
from bench.ranks import Call, TrainerRank
from bench.rig import Rig, Update
from bench.workload import RANKS, State
from weightsync.cluster import Agent

EXTRA_STATES = 2
"""Recorded besides one for each warm update: the one to start from, and the cold update's."""


@dataclass(frozen=True)
class Series:
    cold: Update
    warm: list[Update]


def broadcasts(rig: Rig) -> Series:
    rig.load(State(0), None)
    with rig.using(broadcast.Sender, broadcast.Receiver):
        return _series(rig)


def sparse_deltas(rig: Rig) -> Series:
    rig.load(State(0), State(0))
    with rig.using(sparse.Sender, sparse.Receiver):
        return _series(rig)


def written(rig: Rig, transfers: Callable[[Host], writes.Transfers]) -> Series:
    rig.load(State(0), None)
    sender, receiver = (
        partial(end, create=partial(transfers, host))
        for end, host in zip((writes.Sender, writes.Receiver), rig.hosts, strict=True)
    )
    with rig.using(sender, receiver):
        return _series(rig, negate=True)


class Scenario(ABC):
    """A series of WeightSync's own updates, which any build of it can run."""

    def __call__(self, rig: Rig) -> Series:
        return self.in_turns([rig])[0]

    def in_turns(self, rigs: Sequence[Rig]) -> list[Series]:
        """Each rig makes an update before any makes the next, so that all meet the same noise."""
        with ExitStack() as stack:
            for rig in rigs:
                stack.enter_context(self.joined(rig))
            turns = [[self.update(rig, step) for rig in rigs] for step in range(1, len(rigs[0].recording))]
        return [Series(cold, warm) for cold, *warm in zip(*turns, strict=True)]

    @abstractmethod
    def joined(self, rig: Rig) -> AbstractContextManager[list[Agent]]:
        """Starts the agents, and joins the ranks with an empty engine."""

    @abstractmethod
    def update(self, rig: Rig, step: int) -> Update:
        """Moves a recorded step, and checks that it went the intended way. Step 1 is the cold one."""


@dataclass(frozen=True)
class Deltas(Scenario):
    tls: bool = False
    dense: bool = False
    """Every element changes."""
    staged: bool = False
    """The engine is busy during `publish`, and calls `update` once the delta has reached its node."""

    def joined(self, rig: Rig) -> AbstractContextManager[list[Agent]]:
        return _product(rig, product.SNAPSHOT, tls=self.tls)

    def update(self, rig: Rig, step: int) -> Update:
        state = _state(step, negate=self.dense)
        if step < EXTRA_STATES:
            return rig.update(state)
        update = rig.update(state, _staging_seconds if self.staged else None)
        self.check(rig, step, update)
        return update

    def check(self, rig: Rig, step: int, update: Update) -> None:
        elements = rig.model.elements
        require_delta(update, elements if self.dense else recording.changed(rig.recording, step, elements))


def _staging_seconds(trainers: list[Call]) -> float:
    """Several times what the link needs. Were it still too short, that would count against the product."""
    return 0.2 + 4 * wire_bytes(trainers) * 8 / BITS_PER_SECOND


@dataclass(frozen=True)
class Fulls(Scenario):
    """Unchanged pieces are never sent, so every other state is negated."""

    tls: bool = False
    colocated: bool = False
    rdma: bool = False
    """By libfabric's `tcp` provider."""

    @contextmanager
    def joined(self, rig: Rig) -> Iterator[list[Agent]]:
        transport = "RDMA" if self.rdma else "Host"
        with _product(rig, product.FULL, transport, colocated=self.colocated, tls=self.tls) as agents:
            rig.watch([agent.pid for agent in agents])
            yield agents
            for agent, host in zip(agents[1:], rig.hosts[1:], strict=False):
                require_transport(metrics.scrape(agent, host), transport, rig.model.bytes)

    def update(self, rig: Rig, step: int) -> Update:
        update = rig.update(_state(step, negate=True))
        if step < EXTRA_STATES:
            return update
        require(update, "full")
        taken = [wire_bytes(update.engines[n : n + RANKS]) for n in range(0, len(update.engines), RANKS)]
        moved = min(taken if self.colocated else [*taken, update.link_bytes])
        if moved < rig.model.bytes:
            raise BenchError(f"a full update moved only {moved:,} of the model's {rig.model.bytes:,} bytes.")
        require_every_rail(update)
        return update


def marked_deltas(rig: Rig, run: recording.Run) -> Series:
    """The AdamW detector needs an optimizer to watch, so the trainer takes the recorded steps again."""
    rig.workers.call(rig.trainers, TrainerRank.resume, run)
    with _product(rig, product.ADAMW):
        cold, *warm = (rig.update(State(step), stepped=True) for step in range(1, len(rig.recording)))
    for update in warm:
        require(update, "delta")
        if repaired := sum(report.repaired for report in reports(update.engines)):
            raise BenchError(f"the AdamW detector missed changes in {repaired} pieces.")
    return Series(cold, warm)


def reports(calls: list[Call]) -> list[weightsync.Report]:
    return [call.report for call in calls if call.report is not None]


def wire_bytes(calls: list[Call]) -> int:
    return sum(report.wire_bytes for report in reports(calls))


def changed(update: Update) -> int:
    return sum(report.changed or 0 for report in reports(update.trainers))


@contextmanager
def _product(
    rig: Rig,
    transfer: Mapping[str, str],
    transport: str = "Host",
    *,
    colocated: bool = False,
    tls: bool = False,
) -> Iterator[list[Agent]]:
    """The transport is never `Auto`, which on a machine with RDMA would go round the links under test."""
    rig.load(State(0), None)
    transfer = {**transfer, "transport": transport}
    hosts = rig.hosts[:1] if colocated else rig.hosts
    with ExitStack() as stack:
        with rig.checkout.starting_agents() if rig.checkout else nullcontext():
            agents = stack.enter_context(product.fleet(hosts, transfer, len(rig.hosts) - 1, tls=tls))
        receivers = (
            partial(product.Receiver, socket=agent.socket, replica=f"engine{number}")
            for number, agent in enumerate(agents if colocated else agents[1:], 1)
        )
        with rig.using(partial(product.Sender, socket=agents[0].socket), *receivers):
            yield agents


def _series(rig: Rig, *, negate: bool = False) -> Series:
    first, *rest = states(rig, negate=negate)
    return Series(rig.update(first), [rig.update(state) for state in rest])


def states(rig: Rig, *, negate: bool) -> list[State]:
    return [_state(step, negate=negate) for step in range(1, len(rig.recording))]


def _state(step: int, *, negate: bool) -> State:
    return State(step, negate and step % 2 == 0)


def require_delta(update: Update, changes: int) -> None:
    require(update, "delta")
    if changed(update) != changes:
        raise BenchError(f"publish reports {changed(update):,} changed elements, but {changes:,} changed.")


def require_transport(scraped: str, transport: str, least_bytes: int) -> None:
    moved = metrics.counted(scraped, "transfer_bytes_total", "transport")
    if set(moved) != {transport.lower()} or moved.total() < least_bytes:
        raise BenchError(
            f"{least_bytes:,} bytes or more should have gone by {transport} and none in any other way, "
            f"but an engine's agent counts {dict(moved)}."
        )


def require_every_rail(update: Update) -> None:
    for number, sent in enumerate(update.rail_bytes, 1):
        if 3 * sent < update.link_bytes:
            raise BenchError(
                f"link {number} carried {sent:,} of {update.link_bytes:,} bytes, which is less than a third."
            )


def require(update: Update, mode: str) -> None:
    for report in reports(update.engines):
        if (report.mode, report.verified) != (mode, "memory"):
            raise BenchError(
                f"version {report.version} should have mode {mode} and be verified in memory, but has "
                f"mode {report.mode} and verified {report.verified}. {report.reason}"
            )
