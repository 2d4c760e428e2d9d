"""Series of updates on a rig: a cold one, and then a warm one for each recorded step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import weightsync
from bench import broadcast, product, recording, sparse
from bench.errors import BenchError
from bench.network import BITS_PER_SECOND, Host
from bench.peers import writes
from bench.ranks import Call, TrainerRank
from bench.rig import Rig, Update
from bench.workload import RANKS, State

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


def deltas(rig: Rig, *, tls: bool = False) -> Series:
    return _deltas(rig, None, tls=tls)


def dense_deltas(rig: Rig) -> Series:
    """`Delta` mode, when every element changes."""
    with _product(rig, product.SNAPSHOT):
        series = _series(rig, negate=True)
    for update in series.warm:
        require_delta(update, rig.model.elements)
    return series


def staged_deltas(rig: Rig) -> Series:
    """The engine is busy during `publish`, and calls `update` once the delta has reached its node."""
    # Several times what the link needs. Were it still too short, that would count against the product.
    return _deltas(rig, lambda trainers: 0.2 + 4 * wire_bytes(trainers) * 8 / BITS_PER_SECOND)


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


def fulls(rig: Rig, *, colocated: bool = False, tls: bool = False) -> Series:
    """Unchanged pieces are never sent, so every other state is negated."""
    with _product(rig, product.FULL, colocated=colocated, tls=tls):
        series = _series(rig, negate=True)
    for update in series.warm:
        require(update, "full")
        taken = [wire_bytes(update.engines[n : n + RANKS]) for n in range(0, len(update.engines), RANKS)]
        moved = min(taken if colocated else [*taken, update.link_bytes])
        if moved < rig.model.bytes:
            raise BenchError(f"a full update moved only {moved:,} of the model's {rig.model.bytes:,} bytes.")
    return series


def reports(calls: list[Call]) -> list[weightsync.Report]:
    return [call.report for call in calls if call.report is not None]


def wire_bytes(calls: list[Call]) -> int:
    return sum(report.wire_bytes for report in reports(calls))


def changed(update: Update) -> int:
    return sum(report.changed or 0 for report in reports(update.trainers))


def _deltas(rig: Rig, delay: Callable[[list[Call]], float] | None, *, tls: bool = False) -> Series:
    with _product(rig, product.SNAPSHOT, tls=tls):
        series = _series(rig, delay=delay)
    for step, update in enumerate(series.warm, start=EXTRA_STATES):
        require_delta(update, recording.changed(rig.recording, step, rig.model.elements))
    return series


@contextmanager
def _product(
    rig: Rig, transfer: Mapping[str, str], *, colocated: bool = False, tls: bool = False
) -> Iterator[None]:
    rig.load(State(0), None)
    hosts = rig.hosts[:1] if colocated else rig.hosts
    with product.fleet(hosts, transfer, len(rig.hosts) - 1, tls=tls) as agents:
        receivers = (
            partial(product.Receiver, socket=agent.socket, replica=f"engine{number}")
            for number, agent in enumerate(agents if colocated else agents[1:], 1)
        )
        with rig.using(partial(product.Sender, socket=agents[0].socket), *receivers):
            yield


def _series(rig: Rig, *, negate: bool = False, delay: Callable[[list[Call]], float] | None = None) -> Series:
    first, *rest = states(rig, negate=negate)
    return Series(rig.update(first), [rig.update(state, delay) for state in rest])


def states(rig: Rig, *, negate: bool) -> list[State]:
    return [State(step, negate and step % 2 == 0) for step in range(1, len(rig.recording))]


def require_delta(update: Update, changes: int) -> None:
    require(update, "delta")
    if changed(update) != changes:
        raise BenchError(f"publish reports {changed(update):,} changed elements, but {changes:,} changed.")


def require(update: Update, mode: str) -> None:
    for report in reports(update.engines):
        if (report.mode, report.verified) != (mode, "memory"):
            raise BenchError(
                f"version {report.version} should have mode {mode} and be verified in memory, but has "
                f"mode {report.mode} and verified {report.verified}. {report.reason}"
            )
