"""Rollout nodes that pass pieces on to one another, and what happens when one of them fails."""

import contextlib
import os
import signal
import time

import pytest
import torch

import weightsync
from harness import (
    MIB,
    background,
    cluster,
    eventually,
    held,
    metric,
    nudge,
    overwrite,
    part,
    same,
    size,
    together,
    weights,
)
from tampering import Tamperer
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
MODES = pytest.mark.parametrize("mode", ["Delta", "Full"])


def sent(agent):
    return metric(agent, "transfer_bytes_total", direction="sent")


def received(agent):
    return metric(agent, "transfer_bytes_total", direction="received")


def fallbacks(agent, reason):
    return metric(agent, "fallbacks_total", reason=reason)


class Fleet:
    """A trainer on the first node, and a replica of one rank on each of `nodes`."""

    def __init__(self, agents, nodes, rows=600):
        self.origin, self.trainer = agents[0], weights(1, rows=rows)
        self.engines = [weights(0, rows=rows) for _ in nodes]
        self.subscribers = [
            Subscriber(engine, replica=f"r{number}", socket=agents[node].socket)
            for number, (engine, node) in enumerate(zip(self.engines, nodes, strict=True))
        ]
        self.publisher = Publisher(self.trainer, socket=self.origin.socket)

    def step(self, seed):
        nudge(self.trainer, seed)
        return self.publisher.publish()

    def update_in_turn(self):
        reports = [subscriber.update() for subscriber in self.subscribers]
        assert all(same(engine, self.trainer) for engine in self.engines)
        return reports


@contextlib.contextmanager
def struck(agent, blow):
    os.kill(agent.pid, blow)
    try:
        yield
    finally:
        os.kill(agent.pid, signal.SIGCONT)


@MODES
@pytest.mark.parametrize("waiting", [True, False], ids=["inside update", "generating"])
def test_the_trainers_node_sends_one_copy_and_each_node_takes_and_passes_on_one(mode, waiting):
    with cluster(nodes=5, transfer={"mode": mode}) as c:
        fleet = Fleet(c.agents, [1, 2, 2, 3, 4])
        for version in (1, 2, 3):
            before = [(sent(agent), received(agent)) for agent in c.agents]
            if waiting:
                updates = [background(subscriber.update, version) for subscriber in fleet.subscribers]
                time.sleep(0.1)
                fleet.step(version)
                reports = [update.result() for update in updates]
                assert all(same(engine, fleet.trainer) for engine in fleet.engines)
            else:
                fleet.step(version)
                reports = fleet.update_in_turn()
            copy = reports[0].wire_bytes
            assert copy > 0
            assert (copy < size(fleet.trainer) / 10) == (mode == "Delta" and version > 1)
            assert sent(fleet.origin) - before[0][0] == copy
            for agent, (gave, took) in list(zip(c.agents, before, strict=True))[1:]:
                assert received(agent) - took == copy
                assert sent(agent) - gave <= copy
        assert [fallbacks(agent, "relay") for agent in c.agents] == [0] * 5
        eventually(lambda: sum(held(agent, "staging") for agent in c.agents) == 0)


def test_a_version_streams_through_a_chain_with_no_copy_on_the_trainers_node():
    with cluster(nodes=4, transfer={"mode": "Full"}) as c:
        fleet, staged = Fleet(c.agents, [1, 2, 3]), []
        watcher = Subscriber(
            weights(0), replica="here", after_update=lambda: staged.append(held(fleet.origin, "staging"))
        )
        for version in (1, 2):
            updates = [background(subscriber.update, version) for subscriber in [*fleet.subscribers, watcher]]
            time.sleep(0.3)
            overwrite(fleet.trainer, weights(version + 1))
            fleet.publisher.publish()
            assert [update.result().version for update in updates] == [version] * 4
            assert all(same(engine, fleet.trainer) for engine in fleet.engines)
        assert staged == [0, 0]
        assert sent(fleet.origin) == pytest.approx(2 * size(fleet.trainer), rel=0.01)


def test_each_layout_costs_the_trainers_one_copy_of_one_publish():
    trainer = weights(1)
    groups = [{"name": "rows"}, {"name": "columns"}]
    with cluster(nodes=5, rollouts=groups) as c:
        engines, subscribers = [], []
        for axis, group in enumerate(["rows", "columns"]):
            for replica, nodes in enumerate([(1, 2), (3, 4)]):
                engines.append(weights(0))
                subscribers += [
                    Subscriber(
                        part(engines[-1], rank, 2, axis),
                        group=group,
                        replica=str(replica),
                        rank=rank,
                        world_size=2,
                        socket=c.agents[node].socket,
                    )
                    for rank, node in enumerate(nodes)
                ]
        publisher = Publisher(trainer)
        for version, share in ((1, 1), (2, 0.05)):
            before = sent(c.agents[0])
            nudge(trainer, version)
            publisher.publish()
            assert [report.version for report in together(*[s.update for s in subscribers])] == [version] * 8
            assert all(same(engine, trainer) for engine in engines)
            assert sent(c.agents[0]) - before < 2.01 * share * size(trainer)


@MODES
def test_replicas_that_straddle_nodes_cost_the_trainers_one_copy(mode):
    trainer, placement = weights(1), [(1, 1, 1, 2), (2, 2, 3, 3), (3, 4, 4, 4), (5, 5, 5, 5)]
    engines = [weights(0) for _ in placement]
    with cluster(nodes=6, transfer={"mode": mode}) as c:
        subscribers = [
            Subscriber(
                part(engine, rank, 4),
                replica=str(nodes),
                rank=rank,
                world_size=4,
                socket=c.agents[node].socket,
            )
            for engine, nodes in zip(engines, placement, strict=True)
            for rank, node in enumerate(nodes)
        ]
        publisher = Publisher(trainer)
        for version in (1, 2, 3):
            before = sent(c.agents[0])
            nudge(trainer, version)
            copy = publisher.publish().wire_bytes
            assert [report.version for report in together(*[s.update for s in subscribers])] == [version] * 16
            assert all(same(engine, trainer) for engine in engines)
            passed_over = [fallbacks(agent, "relay") for agent in c.agents]
            assert sent(c.agents[0]) - before == pytest.approx(copy, rel=0.02), (version, passed_over)
            if version == 1:
                time.sleep(1)  # The nodes' streams move to their relays, and no state tells when they have.


def test_a_relay_that_fell_silent_is_named_in_the_next_report_only():
    with cluster(nodes=3, timeout="8s") as c:
        fleet = Fleet(c.agents, [1, 2])
        for version in (1, 2):
            fleet.step(version)
            fleet.update_in_turn()
        with struck(c.agents[1], signal.SIGSTOP):
            reasons = []
            for version in (3, 4):
                fleet.step(version)
                reasons.append(fleet.subscribers[1].update().reason)
        assert reasons == [f"The relay at {c.agents[1].address} fell silent, and was passed over.", ""]
        assert same(fleet.engines[1], fleet.trainer)


@MODES
def test_trainer_ranks_with_the_same_weights_share_the_sending(mode):
    trainer, engine = weights(1, rows=6000), weights(0, rows=6000)
    with cluster(nodes=4, transfer={"mode": mode}) as c:
        subscriber = Subscriber(engine, socket=c.agents[3].socket)
        ranks = [
            Publisher(trainer, rank=rank, world_size=3, socket=c.agents[rank].socket) for rank in range(3)
        ]
        together(*[rank.publish for rank in ranks])
        assert subscriber.update().version == 1
        assert same(engine, trainer)
        assert [sent(agent) for agent in c.agents[:3]] == pytest.approx(
            [size(trainer) / 3] * 3, abs=1.1 * MIB
        )


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_round_passes_over_a_relay_that_has_failed(blow):
    with cluster(nodes=3, timeout="8s") as c:
        fleet = Fleet(c.agents, [1, 2])
        fleet.publisher.publish()
        blows = []
        last = Subscriber(
            fleet.engines[1],
            replica="r1",
            socket=c.agents[2].socket,
            before_update=lambda: blows and os.kill(c.agents[1].pid, blows.pop()),
        )
        # A first update is given its relays only after its hook, and a later one before it.
        for subscriber in fleet.subscribers[0], last:
            subscriber.update(), subscriber.checker.reset()
        fleet.step(2)
        fleet.subscribers[0].update()
        blows.append(blow)
        start = time.monotonic()
        report = last.update()
        os.kill(c.agents[1].pid, signal.SIGCONT)
        assert time.monotonic() - start < 4
        assert same(fleet.engines[1], fleet.trainer)
        # The coordinator takes a dead node out of the chain, and may do so before the round has asked it.
        if blow == signal.SIGSTOP:
            assert f"The relay at {c.agents[1].address} was passed over" in report.reason
            assert fallbacks(c.agents[2], "relay") in (1, 2)  # Its subscription may have passed it over too.


def test_a_relay_serves_the_next_node_while_its_own_engine_hangs():
    with cluster(nodes=3, timeout="8s") as c:
        fleet, others, hang = Fleet(c.agents, [2]), [], []
        slow = Subscriber(
            weights(0),
            socket=c.agents[1].socket,
            before_update=lambda: others.extend(other.update() for other in hang),
        )
        fleet.publisher.publish()
        # A first update is given its relays only after its hook.
        for subscriber in slow, *fleet.subscribers:
            subscriber.update(), subscriber.checker.reset()
        hang += fleet.subscribers
        before = sent(fleet.origin)
        fleet.step(2)
        assert slow.update().version == others[0].version == 2
        assert "relay" not in others[0].reason
        assert sent(fleet.origin) - before < 1.1 * size(fleet.trainer)
        assert same(fleet.engines[0], fleet.trainer)


@MODES
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_chain_closes_around_a_relay_that_has_failed(mode, blow):
    with cluster(nodes=4, timeout="8s", transfer={"mode": mode}) as c:
        fleet = Fleet(c.agents, [1, 2, 3])
        for version in (1, 2):
            fleet.step(version)
            fleet.update_in_turn()
        assert sent(c.agents[2]) > 0
        with struck(c.agents[2], blow):
            del fleet.subscribers[1], fleet.engines[1]
            for version in (3, 4, 5):
                before, start = sent(fleet.origin), time.monotonic()
                fleet.step(version)
                reports = fleet.update_in_turn()
                assert time.monotonic() - start < 4
                assert [report.mode for report in reports] == [mode.lower()] * 2
            assert sent(fleet.origin) - before == reports[0].wire_bytes


def test_a_node_with_no_room_to_relay_says_so_and_everyone_is_served():
    with contextlib.ExitStack() as stack:
        limits = ["1Gi", "12Mi", "1Gi"]
        agents = [stack.enter_context(Agent(flags=["--memory-limit", limit])) for limit in limits]
        configure(agents, {"default": {"transfer": {"timeout": "20s"}}})
        fleet = Fleet(agents, [1, 2], rows=6000)
        fleet.publisher.publish()
        first, _ = fleet.update_in_turn()
        assert "could not keep its pieces for other ranks" in first.reason
        assert fallbacks(agents[1], "budget") == 1
        assert size(fleet.trainer) < sent(fleet.origin)


@MODES
def test_a_joiner_is_served_from_another_nodes_host_copy_when_the_trainers_node_is_dead(mode):
    trainer, engine, joiner = weights(1), weights(0), weights(0)
    with cluster(nodes=4, transfer={"mode": mode}, rollouts=[{"keepBase": "Always"}]) as c:
        subscriber = Subscriber(engine, socket=c.agents[2].socket)
        publisher = Publisher(trainer, socket=c.agents[1].socket)
        for version in (1, 2, 3):
            nudge(trainer, version)
            publisher.publish()
            subscriber.update()
        os.kill(c.agents[1].pid, signal.SIGKILL)
        report = Subscriber(joiner, socket=c.agents[3].socket).update()
        assert (report.version, report.verified) == (3, "memory")
        assert same(joiner, trainer)
        assert sent(c.agents[2]) == report.wire_bytes


def test_a_replica_that_lags_applies_the_deltas_that_came_by_a_relay():
    with cluster(nodes=3) as c:
        fleet = Fleet(c.agents, [1, 2])
        fleet.step(1)
        fleet.update_in_turn()
        before, published = sent(fleet.origin), 0
        for version in range(2, 7):
            published += fleet.step(version).wire_bytes
            fleet.subscribers[0].update()
        report = fleet.subscribers[1].update()
        assert (report.version, report.mode) == (6, "delta")
        assert same(fleet.engines[1], fleet.trainer)
        assert sent(fleet.origin) - before == published


@contextlib.contextmanager
def tampered(mode):
    """Two agents. What the first sends passes through a tamperer."""
    with Agent() as first, Agent() as second, Tamperer(first.address) as tamperer:
        first.address = tamperer.address
        configure([first, second], {"default": {"transfer": {"timeout": "20s", "mode": mode}}})
        yield Fleet([first, second], [1]), tamperer, second


@MODES
def test_a_damaged_frame_is_fetched_again(mode):
    with tampered(mode) as (fleet, tamperer, receiver):
        for version in (1, 2, 3):
            tamperer.damage(1)
            fleet.step(version)
            (report,) = fleet.update_in_turn()
            assert report.repaired == 0
            assert fallbacks(receiver, "damaged_frame") == version


def test_a_link_that_damages_every_frame_is_an_error_and_no_byte_of_them_is_written():
    with tampered("Delta") as (fleet, tamperer, _):
        fleet.publisher.publish()
        tamperer.damage(10**6)
        with pytest.raises(weightsync.CheckError, match=f"from the agent at {tamperer.address}.*checksum"):
            fleet.subscribers[0].update()
        assert torch.equal(fleet.engines[0]["big"], weights(0)["big"])
        tamperer.damage(0)
        fleet.update_in_turn()
