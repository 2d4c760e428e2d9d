"""Ranks that fail, come late, restart or disagree."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

import weightsync
from harness import (
    background,
    cluster,
    eventually,
    metric,
    nudge,
    overwrite,
    part,
    same,
    snapshot,
    together,
    weights,
)
from weightsync import Publisher, Subscriber

pytestmark = pytest.mark.sanitized
both = pytest.mark.parametrize("nodes", [1, 2])


def publishers(state, world_size, **keywords):
    return [
        Publisher(part(state, r, world_size), rank=r, world_size=world_size, **keywords)
        for r in range(world_size)
    ]


def publish(ranks, step=None):
    return together(*(partial(rank.publish, step) for rank in ranks))


def fail_after(monkeypatch, copies, error):
    """For ranks with the portable executor, which can be stopped between any two pieces."""
    real, left = torch.Tensor.copy_, [copies]

    def failing(self, other):
        left[0] -= 1
        if left[0] < 0:
            raise error
        return real(self, other)

    monkeypatch.setattr(torch.Tensor, "copy_", failing)


@both
@pytest.mark.parametrize("error", [RuntimeError("device lost"), KeyboardInterrupt()], ids=repr)
def test_an_engine_that_raises_half_way_is_unready_until_repaired(nodes, error, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch")
    trainer, engine = weights(1), weights(0)
    with cluster(nodes) as c:
        publisher, subscriber = (
            Publisher(trainer),
            Subscriber(engine, replica="r", socket=c.agents[-1].socket),
        )
        publisher.publish()
        subscriber.update()
        assert [metric(agent, "replica_ready", replica="r") for agent in c.agents] == [1] * nodes
        overwrite(trainer, weights(2))
        publisher.publish()
        with monkeypatch.context() as patch:
            fail_after(patch, 2, error)
            with pytest.raises(type(error)) as raised:
                subscriber.update()
        assert raised.value is error
        assert not same(engine, weights(1))
        assert not same(engine, weights(2))
        if isinstance(error, Exception):  # An interrupted rank leaves until its next call.
            for agent in c.agents:
                assert metric(agent, "replica_ready") == metric(agent, "replica_version") == 0

        assert subscriber.update().verified == "memory"
        assert same(engine, weights(2))
        for agent in c.agents:
            assert (metric(agent, "replica_ready"), metric(agent, "replica_version")) == (1, 2)


@pytest.mark.parametrize("hook", ["before_update", "after_update"])
def test_a_hook_that_raises_on_one_rank_fails_the_update_on_all(hook):
    trainer, engines, broken = weights(1), [weights(0), weights(0)], [True]

    def fragile():
        if broken:
            raise ValueError("no room for the cache")

    with cluster(2) as c:
        subscribers = [
            Subscriber(
                part(engines[r], r, 2),
                replica="tp",
                rank=r,
                world_size=2,
                socket=c.agents[r].socket,
                **{hook: fragile if r else None},
            )
            for r in range(2)
        ]
        Publisher(trainer).publish()
        healthy, failed = together(*(subscriber.update for subscriber in subscribers))
        assert isinstance(failed, ValueError)
        assert isinstance(healthy, weightsync.Unavailable)
        assert f'{hook} of rank 1 of replica "default/tp" raised ValueError: no room' in str(healthy)
        assert metric(c.agents[0], "replica_ready") == 0
        broken.clear()
        assert [
            report.version for report in together(*(subscriber.update for subscriber in subscribers))
        ] == [1, 1]
    assert torch.equal(torch.cat([engines[0]["big"][:300], engines[1]["big"][300:]]), trainer["big"])


@both
@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_resumed_trainer_reaches_the_engines_before_its_first_step(nodes, mode):
    model, engine = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    with cluster(nodes, transfer={"mode": mode}) as c:
        publisher = Publisher(model, optimizer=optimizer)
        published = background(lambda: publisher.wait(publisher.publish(step=7).version))
        report = Subscriber(engine, socket=c.agents[-1].socket).update(min_version=1)
        published.result()
    assert (report.version, report.step) == (1, 7)
    assert not optimizer.state
    assert same(engine.state_dict(), model.state_dict())


# Its 32 MiB take two batches, and it dies at the second.
CRASHING_TRAINER = """
import os, signal, time, torch, weightsync
state = {"w": torch.full((8192, 1024), 1.0)}
publisher = weightsync.Publisher(state, "a")
publisher.publish()
state["w"][:, 0] = 2.0
real, left = weightsync._rank.window.Window.run, [2]
def run(window, batch):
    left[0] -= 1
    if not left[0]:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    return real(window, batch)
weightsync._rank.window.Window.run = run
publisher.publish()
"""


def test_two_jobs_share_a_node_and_one_crashes_inside_publish():
    def state(value):
        return {"w": torch.full((8192, 1024), float(value))}

    engines, other = {"a": state(0), "b": state(0)}, state(50)
    with cluster() as c:
        c.configure({job: {"transfer": {"timeout": "60s"}} for job in engines})
        subscribers = {job: Subscriber(engine, job, replica="r") for job, engine in engines.items()}
        publisher = Publisher(other, "b")
        publisher.publish()
        assert (
            subprocess.run([sys.executable, "-c", CRASHING_TRAINER], check=False).returncode
            == -signal.SIGKILL
        )

        # Part of the store is of the version that never was. The engine gets the one that was committed.
        assert subscribers["a"].update().version == 1
        assert same(engines["a"], state(1))
        assert subscribers["b"].update().version == 1

        restarted = state(1)
        restarted["w"][:, 1] = 3
        assert Publisher(restarted, "a").publish().version == 3
        other["w"][0, 0] = 51
        assert publisher.publish().version == 2
        assert [subscriber.update().mode for subscriber in subscribers.values()] == ["delta", "delta"]
        assert same(engines["a"], restarted)
        assert same(engines["b"], other)


def test_a_superseded_trainer_is_refused_for_good():
    engine = weights(0)
    with cluster():
        subscriber, old = Subscriber(engine), Publisher(weights(1))
        old.publish()
        new = Publisher(weights(2))
        assert new.publish().version == 2
        new.close()
        for _ in range(2):
            with pytest.raises(weightsync.Unavailable, match="superseded"):
                old.publish()
        assert subscriber.update().version == 2
        assert same(engine, weights(2))


@both
def test_the_trainer_restarts_with_another_world_size(nodes):
    trainer, engine = weights(1), weights(0)
    with cluster(nodes) as c:
        subscriber = Subscriber(engine, socket=c.agents[-1].socket)
        for restart, world_size in enumerate([2, 3, 1]):
            ranks = publishers(trainer, world_size, socket=c.agents[restart % nodes].socket)
            for mode in "full", "delta":
                nudge(trainer, restart)
                assert {report.mode for report in publish(ranks)} == {mode}
                subscriber.update()
                assert same(engine, trainer)


@both
def test_a_joiner_with_a_new_layout_is_served_from_the_store_after_the_trainer_has_gone(nodes):
    trainer, first, late = weights(1), weights(0), weights(0)
    with cluster(nodes) as c:
        subscriber = Subscriber(first)
        with Publisher(trainer) as publisher:
            publisher.publish()
            subscriber.update()
        halves = part(late, 0, 2, axis=1)[:1] + part(late, 1, 2, axis=1)
        joiner = Subscriber(halves, socket=c.agents[-1].socket)
        assert joiner.update().version == 1
        assert same(late, trainer)

        nudge(trainer, 0)
        Publisher(trainer).publish()
        for each, engine in (subscriber, first), (joiner, late):
            report = each.update()
            assert (report.mode, report.reason) == ("delta", "")
            assert same(engine, trainer)


def test_groups_in_different_dtypes_share_one_publish():
    trainer = weights(1, dtype=torch.float32)
    engines = {"half": weights(0, dtype=torch.float16), "brain": weights(0)}
    with cluster(rollouts=[{"name": name} for name in engines]):
        subscribers = [Subscriber(engine, group=name) for name, engine in engines.items()]
        publisher = Publisher(trainer)
        for _ in range(2):
            trainer["big"] += 1e-5
            publisher.publish()
            for subscriber, engine in zip(subscribers, engines.values(), strict=True):
                subscriber.update()
                assert same(engine, trainer)


@both
@pytest.mark.parametrize("how", ["wait", "serving", "publish"])
def test_without_a_store_a_joiner_is_served_by_the_trainer(nodes, how):
    trainer, late = weights(1), weights(0)
    with cluster(nodes, transfer={"mode": "Full"}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(weights(0))
        publisher.publish()
        subscriber.update()
        eventually(lambda: metric(c.agents[0], "host_memory_bytes", tag="staging") == 0)
        joining = background(Subscriber(late, socket=c.agents[-1].socket).update)
        with pytest.raises(TimeoutError):
            joining.exception(timeout=0.3)
        if how == "wait":
            publisher.wait(1)
        elif how == "publish":
            publisher.publish()
        else:
            with publisher.serving():
                joining.result()
                publisher.wait(1)
        assert joining.result().version == (2 if how == "publish" else 1)
        assert same(late, trainer)


def test_a_trainer_whose_weights_have_moved_on_never_serves_them_as_the_old_version():
    trainer, late = weights(1), weights(0)
    with cluster(timeout="1s", transfer={"mode": "Full"}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(weights(0))
        publisher.publish()
        subscriber.update()
        eventually(lambda: metric(c.agents[0], "host_memory_bytes", tag="staging") == 0)
        overwrite(trainer, weights(2))
        with (
            publisher.serving(),
            pytest.raises(weightsync.Timeout, match="for the trainer to serve version 1"),
        ):
            Subscriber(late).update()
    assert same(late, weights(0))


def test_ranks_that_publish_different_steps_commit_nothing():
    trainer = weights(1)
    with cluster():
        subscriber, ranks = Subscriber(weights(0)), publishers(trainer, 2)
        for error in together(partial(ranks[0].publish, 4), partial(ranks[1].publish, 5)):
            assert isinstance(error, weightsync.Unavailable)
            assert "rank 0 published step 4, and rank 1 published step 5" in str(error)
        assert subscriber.update().version == 0
        assert [report.version for report in publish(ranks, 5)] == [1, 1]


def test_a_rank_that_missed_a_publish_is_not_paired_with_the_next():
    with cluster(timeout="1s"):
        subscriber, ranks = Subscriber(weights(0)), publishers(weights(1), 2)
        with pytest.raises(
            weightsync.Timeout, match=r"rank 1 \(on 127.0.0.1:\d+\) of the trainer did not call publish"
        ):
            ranks[0].publish()
        assert all(
            "has made 2 calls to publish and rank 1 has made 1" in str(error) for error in publish(ranks)
        )
        assert subscriber.update().version == 0
        assert [report.version for report in publish(ranks)] == [1, 1]


def test_a_rank_that_leaves_fails_its_peers_at_once():
    with cluster(timeout="5m"):
        subscriber, ranks = Subscriber(weights(0)), publishers(weights(1), 2)
        publish(ranks)
        waiting = background(ranks[0].publish)
        time.sleep(0.3)
        ranks[1].close()
        assert "rank 1 of the trainer left" in str(waiting.exception(timeout=20))
        assert subscriber.update().version == 1


def test_every_timeout_names_who_was_awaited():
    with cluster(timeout="1s"):
        publisher = Publisher(weights(1))
        with pytest.raises(weightsync.Timeout, match='for 1 replica of group "default", and 0 joined'):
            publisher.publish()
        half = Subscriber(weights(0), replica="pair", rank=0, world_size=2)
        with pytest.raises(weightsync.Timeout, match='rank 1 of replica "default/pair" did not join'):
            half.update()
        subscriber = Subscriber(weights(0), replica="idle")
        with pytest.raises(
            weightsync.Timeout, match=r"for version 1, .* of the trainer did not call publish"
        ):
            subscriber.update(min_version=1)
        publisher.publish()
        with pytest.raises(weightsync.Timeout, match='replica "default/idle" did not reach version 1'):
            publisher.wait(1)
        publisher.wait(1)  # It has cost its one timeout.
        with pytest.raises(weightsync.SpecError, match="version 2: the newest is 1"):
            publisher.wait(2)


def test_a_hook_that_hangs_costs_the_other_ranks_one_timeout():
    with cluster(timeout="1s"):
        delays = [0, 4]
        subscribers = [
            Subscriber(
                weights(0), replica="r", rank=r, world_size=2, before_update=lambda r=r: time.sleep(delays[r])
            )
            for r in range(2)
        ]
        Publisher(weights(1)).publish()
        stuck = background(subscribers[1].update)
        with pytest.raises(weightsync.Timeout, match=r"rank 1 .* did not return from before_update"):
            subscribers[0].update()
        assert not stuck.done()
        assert isinstance(stuck.exception(), weightsync.Timeout)
        delays[1] = 0
        assert [report.version for report in together(*(each.update for each in subscribers))] == [1, 1]


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "own agent"])
@pytest.mark.parametrize(
    ("blow", "error"), [(signal.SIGKILL, weightsync.Unavailable), (signal.SIGSTOP, weightsync.Timeout)]
)
def test_a_dead_or_frozen_agent_is_named_and_the_engine_is_intact(victim, blow, error):
    trainer, engine = weights(1), weights(0)
    with cluster(2, timeout="1s") as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        publisher.publish()
        before = snapshot(engine)
        os.kill(c.agents[victim].pid, blow)
        try:
            with pytest.raises(error, match=c.agents[1].socket if victim else c.agents[0].address):
                subscriber.update()
        finally:
            os.kill(c.agents[victim].pid, signal.SIGCONT)
        assert same(engine, before)
        if blow == signal.SIGSTOP:
            assert subscriber.update().version == 1
            assert same(engine, trainer)


def test_one_rank_of_several_may_hold_nothing():
    trainer, engine = weights(1), weights(0)
    with cluster():
        ranks = [Publisher(source, rank=r, world_size=2) for r, source in enumerate([[], trainer])]
        subscribers = [
            Subscriber(target, replica="r", rank=r, world_size=2) for r, target in enumerate([engine, {}])
        ]
        publish(ranks)
        assert [report.version for report in together(*(each.update for each in subscribers))] == [1, 1]
    assert same(engine, trainer)
