"""Agents that are killed and started again, and coordinators that know nothing of the past."""

import contextlib
import os
import re
import signal
import socket
import time
from functools import partial

import pytest
import torch

import weightsync
from harness import (
    background,
    bits,
    cluster,
    eventually,
    metric,
    nudge,
    overwrite,
    part,
    same,
    together,
    weights,
)
from weightsync import Publisher, Subscriber
from weightsync._proto import window_pb2 as pb
from weightsync._rank import connection, rejoin, session
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
SYNCS = {"default": {"transfer": {"timeout": "2s"}, "rollouts": [{"minReplicas": 0}]}}


class Pair:
    """A coordinator that can be restarted with no saved state, and a second agent."""

    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        (folder / "2").mkdir()
        self.first, self.second = stack.enter_context(Agent(folder)), stack.enter_context(Agent(folder / "2"))
        configure([self.first, self.second], SYNCS)

    def restart_first(self):
        os.kill(self.first.pid, signal.SIGKILL)
        self.first.close()
        self.first = self._stack.enter_context(Agent(self._folder, listen=self.first.address))
        configure([self.first], SYNCS)

    @contextlib.contextmanager
    def second_dead(self):
        os.kill(self.second.pid, signal.SIGKILL)
        self.second.close()
        yield
        self.second = self._stack.enter_context(Agent(self._folder / "2", listen=self.second.address))
        configure([self.first, self.second], SYNCS)

    @contextlib.contextmanager
    def second_frozen(self):
        os.kill(self.second.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.second.pid, signal.SIGCONT)


@pytest.fixture
def pair(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Pair(stack, tmp_path_factory.mktemp("p"))


def once_reconnected(subscriber):
    reports = []

    def attempt():
        with contextlib.suppress(weightsync.Unavailable):
            reports.append(subscriber.update())
        return reports

    eventually(attempt)
    return reports[0]


def test_a_torn_engine_is_never_told_that_there_is_nothing_to_do(pair):
    trainer, engine, failures = weights(1), weights(0), [ZeroDivisionError()]

    def fragile():
        if failures:
            raise failures.pop()

    subscriber = Subscriber(engine, socket=pair.first.socket, after_update=fragile)
    publisher = Publisher(trainer, socket=pair.first.socket)
    publisher.publish()
    with pytest.raises(ZeroDivisionError):
        subscriber.update()
    pair.restart_first()
    with pytest.raises(weightsync.Timeout, match="for version 1, and the newest is 0"):
        subscriber.update()
    assert publisher.publish().version == subscriber.update().version == 2


def test_a_version_number_that_is_used_again_is_not_taken_for_the_old_weights(pair):
    trainer, engine = weights(1), weights(0)
    subscriber = Subscriber(engine, socket=pair.second.socket)
    Publisher(trainer, socket=pair.first.socket).publish()
    subscriber.update()
    with pair.second_frozen():
        configure([pair.first], {})
        configure([pair.first], SYNCS)
        overwrite(trainer, weights(2))
        assert Publisher(trainer, socket=pair.first.socket).publish().version == 1
    assert once_reconnected(subscriber).verified == "memory"
    assert same(engine, weights(2))


def test_an_engine_is_never_taken_back_to_a_lower_version(pair):
    trainer, engine = weights(1), weights(0)
    subscriber = Subscriber(engine, socket=pair.second.socket)
    with Publisher(trainer, socket=pair.first.socket) as publisher:
        for _ in range(3):
            publisher.publish()
    assert subscriber.update().version == 3
    with pair.second_frozen():
        pair.restart_first()
        publisher = Publisher(weights(2), socket=pair.first.socket)
        assert publisher.publish().version == 1
    assert once_reconnected(subscriber).version == 3
    assert same(engine, weights(1))
    assert publisher.publish().version == subscriber.update().version == 4
    assert same(engine, weights(2))


@pytest.mark.parametrize("node", ["first", "second"])
def test_a_replica_proves_and_keeps_its_version_when_the_trainers_node_has_lost_it(pair, node):
    trainer, engine = weights(1), weights(0)
    trainer["head"], engine["head"] = trainer["big"], engine["big"].clone()
    engine["alias"] = engine["small"]
    trainer["alias"] = trainer["small"]
    socket = getattr(pair, node).socket
    ranks = [
        Subscriber(part(engine, rank, 2, axis=1), replica="r", rank=rank, world_size=2, socket=socket)
        for rank in range(2)
    ]
    publisher = Publisher(trainer, socket=pair.first.socket)
    publisher.publish(step=7)
    together(*[rank.update for rank in ranks])
    pair.restart_first()
    for _ in range(2):
        for report in together(*[partial(once_reconnected, rank) for rank in ranks]):
            assert (report.version, report.step, report.verified, report.mode) == (1, 7, "memory", "none")
    assert metric(getattr(pair, node), "replica_ready") == 1
    with pytest.raises(weightsync.Unavailable, match="version 1, which was lost"):
        publisher.wait(1)

    bits(engine["head"])[5, 2000] ^= 1
    updates = [background(rank.update) for rank in ranks]
    eventually(lambda: metric(getattr(pair, node), "replica_ready") == 0)
    assert not any(update.done() for update in updates)
    version = publisher.publish().version
    reports = [update.result() for update in updates]
    assert [report.version for report in reports] == [version] * 2
    assert reports[0].wire_bytes == 0 < reports[1].wire_bytes
    assert same(engine, trainer)


def test_a_replica_with_one_new_rank_is_not_reported_as_holding_any_version(pair):
    engine = weights(0)

    def join(rank):
        return Subscriber(
            part(engine, rank, 2), replica="r", rank=rank, world_size=2, socket=pair.first.socket
        )

    ranks = [join(0), join(1)]
    Publisher(weights(1), socket=pair.first.socket).publish()
    together(*[rank.update for rank in ranks])
    pair.restart_first()
    assert [type(error) for error in together(ranks[0].update, join(1).update)] == [weightsync.Timeout] * 2


def test_a_superseded_trainer_stays_superseded_across_a_restart(pair):
    old = Publisher(weights(1), socket=pair.first.socket)
    new = Publisher(weights(2), socket=pair.first.socket)
    new.publish()
    pair.restart_first()
    with pytest.raises(weightsync.Unavailable, match="superseded"):
        old.publish()
    assert new.publish().version == 2


@pytest.mark.parametrize("published", [True, False])
def test_a_trainer_that_was_replaced_while_away_cannot_take_a_vacant_rank(pair, published):
    engine = weights(0)
    subscriber = Subscriber(engine, socket=pair.first.socket)
    old = Publisher(weights(1), socket=pair.second.socket)
    old.publish()
    with pair.second_dead(), Publisher(weights(2), socket=pair.first.socket) as new:
        if published:
            new.publish()
            subscriber.update()
    with pytest.raises(weightsync.Unavailable, match="superseded"):
        old.publish()
    assert same(engine, weights(2 * published))


@pytest.mark.parametrize("role", [pb.Join.TRAINER, pb.Join.ENGINE])
def test_the_join_of_a_process_that_has_died_since_supersedes_nobody(pair, role):
    trainer, engine = weights(1), weights(0)
    join = pb.Join(sync="default", role=role, world_size=1, replica="r", token=1)
    with pair.second_frozen():
        dead = connection.Connection(pair.second.socket)
        dead.send(pb.ToAgent(hello=pb.Hello(protocol=connection.PROTOCOL)))
        dead.send(pb.ToAgent(join=join))
        dead._socket.shutdown(socket.SHUT_WR)  # To the agent this is its death, and yet we hear the answer.
        publisher = Publisher(trainer, socket=pair.first.socket)
        subscriber = Subscriber(engine, replica="r", socket=pair.first.socket)
    dead.expect("welcome")
    with pytest.raises(weightsync.Unavailable, match="left as it joined"):
        dead.expect("joined")
    dead.close()
    assert publisher.publish().version == subscriber.update().version == 1
    assert same(engine, trainer)


def test_a_store_is_freed_although_the_coordinator_that_saw_its_ranks_leave_is_gone(pair):
    with Publisher(weights(1), socket=pair.second.socket) as publisher:
        publisher.publish()
    assert metric(pair.second, "host_memory_bytes", tag="store") > 0
    pair.restart_first()
    eventually(lambda: metric(pair.second, "host_memory_bytes") == 0)


def test_a_group_in_its_own_dtype_that_restarts_across_a_publish_needs_no_other():
    trainer, engine = weights(1, dtype=torch.float32), weights(0, dtype=torch.float16)
    with cluster(rollouts=[{"name": "a"}, {"name": "b"}]), Subscriber(weights(0), group="a"):
        publisher = Publisher(trainer)
        with Subscriber(engine, group="b"):
            publisher.publish()
        nudge(trainer, 0)
        publisher.publish()
        assert background(Subscriber(engine, group="b").update).result(timeout=10).version == 2
        assert same(engine, trainer)


def test_an_idle_engine_joins_again_also_after_a_refusal():
    trainer, engine = weights(1), weights(0)
    with weightsync.local() as c:
        subscriber = Subscriber(engine)
        c.configure({})
        time.sleep(2 * rejoin.SECONDS)
        c.configure({"default": {"transfer": {"timeout": "20s"}}})
        Publisher(trainer).publish()  # It waits for the engine, which makes no call.
        assert subscriber.update().version == 1
        assert same(engine, trainer)


def test_a_slow_plan_holds_up_no_other_sync():
    globs = ["*" + "a" * 500 + f"{number}" for number in range(40)]
    slow = {"a" * 1000 + f"-{number}": torch.zeros(1) for number in range(80)}
    syncs = {"slow": {"transfer": {"exclude": globs}}, "default": {}}
    with weightsync.local() as c:
        c.configure(syncs)
        publisher, subscriber = Publisher(weights(1, rows=1)), Subscriber(weights(0, rows=1))
        # A join is answered before it is planned for, so the next one shows when planning has ended.
        planning = background(lambda: (Publisher(slow, "slow"), Subscriber(slow, "slow")))
        time.sleep(0.1)
        c.configure(syncs)
        publisher.publish()
        assert subscriber.update().version == 1
        assert not planning.done()
        planning.exception()


@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_new_coordinator_completes_the_last_commit_and_a_current_engine_receives_nothing(mode):
    syncs = {"default": {"transfer": {"timeout": "20s", "mode": mode}}}
    trainer, current, behind = weights(1), weights(0), weights(0)
    with Agent() as coordinator, Agent() as source, Agent() as sink:
        configure([coordinator, source, sink], syncs)
        subscribers = [Subscriber(engine, socket=sink.socket) for engine in (current, behind)]
        publisher = Publisher(trainer, socket=source.socket)
        publisher.publish(step=1)
        subscribers[1].update()
        nudge(trainer, 0)
        publisher.publish(step=2)
        subscribers[0].update()
        os.kill(coordinator.pid, signal.SIGKILL)
        coordinator.close()
        with Agent(listen=coordinator.address) as successor:
            configure([successor], syncs)
            first, second = map(once_reconnected, subscribers)
            assert (first.version, first.step, first.verified, first.wire_bytes) == (2, 2, "memory", 0)
            assert (second.version, second.mode) == (2, mode.lower())
            assert same(current, trainer)
            assert same(behind, trainer)
            nudge(trainer, 1)
            assert publisher.publish(step=3).mode == subscribers[0].update().mode == mode.lower()


def test_an_engine_whose_agent_was_killed_receives_nothing_that_it_holds(tmp_path_factory):
    trainer, engine, folder = weights(1), weights(0), tmp_path_factory.mktemp("k")
    with Agent() as source, Agent(folder) as sink:
        configure([source, sink], SYNCS)
        subscriber, publisher = (
            Subscriber(engine, socket=sink.socket),
            Publisher(trainer, socket=source.socket),
        )
        publisher.publish()
        subscriber.update()
        os.kill(sink.pid, signal.SIGKILL)
        sink.close()
        with Agent(folder, listen=sink.address) as successor:
            configure([source, successor], SYNCS)
            report = once_reconnected(subscriber)
            assert (report.version, report.verified, report.wire_bytes) == (1, "memory", 0)
            assert metric(successor, "transfer_bytes_total", direction="received") == 0
            nudge(trainer, 0)
            publisher.publish()
            assert subscriber.update().mode == "delta"
            assert same(engine, trainer)


@pytest.mark.parametrize("rejoining", [False, True], ids=["in the call", "behind an idle rejoin"])
def test_joining_a_frozen_agent_again_ends_with_the_timeout(rejoining, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(session, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 200)
    attempts = []
    monkeypatch.setattr(rejoin, "keep_trying", attempts.append)
    folder = tmp_path_factory.mktemp("f")
    with Agent(folder) as agent:
        configure([agent], {"default": {"transfer": {"timeout": "1s"}}})
        subscriber = Subscriber(weights(0), socket=agent.socket)
    with Agent(folder) as successor:
        os.kill(successor.pid, signal.SIGSTOP)
        try:
            if rejoining:
                attempt = background(attempts[0])
                time.sleep(0.3)
            error = background(subscriber.update).exception(timeout=20)
        finally:
            os.kill(successor.pid, signal.SIGCONT)
    assert isinstance(error, weightsync.Timeout)
    waited = float(re.search(r"said nothing for (\S+) s", str(error))[1])
    assert waited <= (1 if rejoining else 1.5)
    assert not rejoining or isinstance(attempt.exception(), weightsync.Timeout)
