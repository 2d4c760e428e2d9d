"""The copy that a node keeps for its engines: when it has one, and how that follows versions."""

import contextlib
import os
import signal

import pytest
import torch

import weightsync
from harness import (
    MIB,
    bits,
    cluster,
    eventually,
    held,
    metric,
    nudge,
    part,
    poison,
    same,
    size,
    together,
    weights,
)
from offloading import MODES, NODES, received, synced, weights_held
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized


@MODES
@NODES
@pytest.mark.parametrize("full_every", [0, 1, 3])
def test_versions_advance_the_host_copy_and_nothing_is_copied_out_twice(nodes, mode, full_every):
    with synced(nodes, mode, transfer={"fullEvery": full_every}) as (
        c,
        trainer,
        engine,
        publisher,
        subscriber,
    ):
        agent = c.agents[-1]
        for turn in range(4):
            report = subscriber.offload()
            assert turn == 0 or (report.mode, report.tags) == ("none", {"weights": 0})
            poison(engine)
            for step in range(turn):
                nudge(trainer, 10 * turn + step)
                publisher.wait(publisher.publish().version)
            assert subscriber.update().verified == "memory"
            assert same(engine, trainer)
            eventually(lambda: weights_held(agent) <= 1.1 * size(engine))
        if (nodes, mode, full_every) == (2, "Delta", 0):
            assert received(agent) < 1.5 * size(engine)


@contextlib.contextmanager
def under_adamw(nodes, full_every=0, **spec):
    """Gives the cluster, both sides' weights, a function that trains and publishes, and the subscriber."""
    trainer = {"w": torch.nn.Parameter(torch.randn(2048, 2048))}
    engine = {"w": torch.zeros(2048, 2048, dtype=torch.bfloat16)}
    optimizer = torch.optim.AdamW(trainer.values(), lr=1e-5, fused=True)
    trainer["w"].grad = torch.randn(2048, 2048)
    transfer = {"detector": "AdamW", "fullEvery": full_every}
    with cluster(nodes, "5s", transfer, **spec) as c, Publisher(trainer, optimizer=optimizer) as publisher:
        subscriber = Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        yield c, trainer, engine, lambda: optimizer.step() or publisher.publish(), subscriber


@pytest.mark.parametrize("full_every", [0, 2])
@pytest.mark.parametrize("offloads", ["never", "first", "last"])
def test_under_adamw_a_slow_node_loses_no_version(offloads, full_every):
    with under_adamw(2, full_every) as (c, trainer, engine, step, subscriber):
        if offloads == "first":
            subscriber.offload()
        os.kill(c.agents[1].pid, signal.SIGSTOP)
        try:
            for _ in range(4):
                step()
        finally:
            os.kill(c.agents[1].pid, signal.SIGCONT)
        if offloads != "never":
            subscriber.offload()
            poison(engine)
            # Once the base has the version, the trainer's node need not.
            eventually(lambda: weights_held(c.agents[0]) < 0.1 * size(engine))
        subscriber.update()
        assert same(engine, trainer)


def test_a_host_copy_that_the_spec_no_longer_wants_still_serves_the_wake():
    with under_adamw(2) as (c, trainer, engine, step, subscriber):
        subscriber.offload()
        poison(engine)
        c.configure({"default": {"transfer": {"detector": "AdamW"}, "rollouts": [{"keepBase": "Never"}]}})
        step()
        subscriber.update()
        assert same(engine, trainer)


def test_a_refused_offload_does_not_hold_up_later_versions():
    with under_adamw(1) as (c, trainer, engine, step, subscriber):
        eventually(lambda: weights_held(c.agents[0]) == 0)
        limit = {"limit": int(held(c.agents[0])) + 4 * MIB}
        c.configure({"default": {"transfer": {"detector": "AdamW", "timeout": "2s"}, "hostMemory": limit}})
        with pytest.raises(weightsync.BudgetError):
            subscriber.offload()
        assert step().mode == subscriber.update().mode == "delta"
        assert same(engine, trainer)


@MODES
@NODES
def test_keep_base_always_has_the_host_copy_before_any_offload(nodes, mode):
    with synced(nodes, mode, keep="Always") as (c, trainer, engine, publisher, subscriber):
        assert received(c.agents[-1]) < 1.01 * size(engine)
        assert held(c.agents[-1], "store") >= size(engine)
        nudge(trainer, 1)
        publisher.publish()
        assert subscriber.update().mode == mode.lower()
        assert subscriber.offload().wire_bytes == 0


@MODES
def test_keep_base_never_saves_only_the_remainder(mode):
    with synced(2, mode, keep="Never") as (c, trainer, engine, publisher, subscriber):
        assert subscriber.offload().wire_bytes == 0
        poison(engine)
        nudge(trainer, 1)
        publisher.publish()
        assert weights_held(c.agents[1]) == 0
        assert subscriber.update().mode == "full"
        assert same(engine, trainer)


def test_a_host_copy_is_freed_when_the_spec_no_longer_wants_it():
    with synced(2, keep="Always") as (c, _, _, _, subscriber):
        c.configure({"default": {"rollouts": [{"keepBase": "Never"}]}})
        subscriber.update()
        assert weights_held(c.agents[1]) == 0


@MODES
@pytest.mark.parametrize("keep", ["Always", "Auto"])
def test_a_restarted_engine_refills_from_its_nodes_host_copy(mode, keep):
    with synced(2, mode, keep) as (c, trainer, _, publisher, subscriber):
        agent = c.agents[1]
        if keep == "Auto":
            subscriber.offload()
        subscriber.close()
        before = received(agent)
        nudge(trainer, 1)
        publisher.publish()
        eventually(lambda: received(agent) > before)
        with Subscriber(weights(0), socket=agent.socket) as first:
            first.update()
        assert mode == "Full" or received(agent) - before < size(trainer) / 10

        before, engine = received(agent), weights(0)
        with Subscriber(engine, socket=agent.socket) as second:
            assert second.update().version == 2
        assert same(engine, trainer)
        assert received(agent) == before


@NODES
def test_a_host_copy_lasts_one_timeout_longer_than_its_engines(nodes):
    with synced(nodes, "Full", "Always", timeout="1s") as (c, _, _, publisher, subscriber):
        subscriber.close()
        assert held(c.agents[-1], "store") > 0
        eventually(lambda: publisher.publish() and held(c.agents[-1], "store") == 0)


@MODES
def test_a_host_copy_that_cannot_fit_is_an_error_unless_the_trainers_node_has_a_store(mode):
    trainer, engine = weights(1, rows=4096), weights(0, rows=4096)
    with Agent() as first, Agent(flags=["--memory-limit", "16Mi"]) as second:
        configure([first, second], {"default": {"transfer": {"mode": mode}}})
        publisher, subscriber = (
            Publisher(trainer, socket=first.socket),
            Subscriber(engine, socket=second.socket),
        )
        publisher.publish()
        subscriber.update()
        if mode == "Full":
            with pytest.raises(weightsync.BudgetError, match=r"the engines' base needs 16\.0 MiB"):
                subscriber.offload()
            assert metric(second, "replica_ready") == 1
        else:
            assert "whole from the trainer's nodes" in subscriber.offload().reason
            poison(engine)
        assert ("keeps no base" in subscriber.update().reason) == (mode == "Delta")
        assert same(engine, trainer)


def test_damaged_weights_are_not_saved_as_the_host_copy():
    with synced(2, "Full") as (_, _, engine, _, subscriber):
        bits(engine["small"])[0] ^= 1
        with pytest.raises(weightsync.CheckError, match="no longer holds version 1 in small"):
            subscriber.offload()


def test_the_trainer_may_restart_with_another_world_size_while_the_engine_sleeps():
    with synced(2) as (c, trainer, engine, publisher, subscriber):
        subscriber.offload()
        poison(engine)
        publisher.close()
        nudge(trainer, 1)
        ranks = [Publisher(part(trainer, rank, 3), rank=rank, world_size=3) for rank in range(3)]
        together(*(rank.publish for rank in ranks))
        subscriber.update()
        assert same(engine, trainer)
        assert subscriber.offload().wire_bytes == 0
        eventually(lambda: weights_held(c.agents[1]) < 1.1 * size(engine))
