"""Engines that give their memory up between versions."""

import os
import signal

import pytest
import torch

import weightsync
from checked import Derived, bytes_of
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
    poison,
    same,
    size,
    snapshot,
    together,
    weights,
)
from offloading import MODES, NODES, received, synced, weights_held
from weightsync import Publisher, Shard, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized


@MODES
@NODES
def test_an_engine_wakes_to_what_it_was_synced_to_and_not_to_its_checkpoint(nodes, mode):
    with synced(nodes, mode) as (c, trainer, engine, publisher, subscriber):
        nudge(trainer, 2)
        publisher.publish()
        subscriber.update()
        second = snapshot(trainer)
        publisher.close()
        poison(trainer)
        before = received(c.agents[-1])
        report = subscriber.offload()
        assert (report.version, report.wire_bytes) == (
            2,
            0 if (nodes, mode) == (1, "Delta") else size(engine),
        )
        assert metric(c.agents[-1], "replica_ready") == 0
        poison(engine)
        report = subscriber.update()
        assert (report.version, report.verified, report.mode) == (2, "memory", "full")
        assert same(engine, second)
        assert received(c.agents[-1]) == before
        assert metric(c.agents[-1], "fallbacks_total") == 0


@NODES
def test_a_delta_is_never_applied_to_discarded_memory(nodes):
    with synced(nodes, checker={"verifyEvery": 0}) as (_, trainer, engine, publisher, subscriber):
        subscriber.offload()
        poison(engine)
        nudge(trainer, 1)
        assert publisher.publish().mode == "delta"
        report = subscriber.update()
        assert (report.verified, report.repaired) == ("memory", 0)
        assert same(engine, trainer)


def test_memory_discarded_without_an_offload_is_not_reported_as_right():
    with synced() as (_, trainer, engine, publisher, subscriber):
        poison(engine)
        nudge(trainer, 1)
        publisher.publish()
        assert subscriber.update().repaired > 0
        assert same(engine, trainer)


@NODES
def test_releasing_only_the_cache_costs_nothing_and_keeps_deltas(nodes):
    with synced(nodes) as (c, trainer, engine, publisher, subscriber):
        before = held(c.agents[-1])
        report = subscriber.offload(tags=["kv_cache", "cuda_graph"])
        assert (report.version, report.mode, report.tags) == (1, "none", {"kv_cache": 0, "cuda_graph": 0})
        assert (held(c.agents[-1]), metric(c.agents[-1], "replica_ready")) == (before, 1)
        nudge(trainer, 1)
        publisher.publish()
        assert subscriber.update().mode == "delta"
        copied = size(engine) if nodes == 2 else 0
        assert subscriber.offload(("kv_cache", "weights")).tags == {"kv_cache": 0, "weights": copied}
        for tags, says in [
            ("weight", "Did you mean 'weights'"),
            (["WEIGHTS"], "Did you"),
            ("kv_cache,weights", "Did you"),
            ("all", "Did you"),
            (3, "a list"),
            ([""], "text"),
        ]:
            with pytest.raises(weightsync.SpecError, match=says):
                subscriber.offload(tags)


@NODES
def test_an_engine_that_restores_its_own_backup_is_not_restored_twice(nodes):
    with synced(nodes) as (_, trainer, engine, publisher, subscriber):
        for mode in "none", "delta":
            backup = snapshot(engine)
            subscriber.offload()
            poison(engine)
            if mode == "delta":
                nudge(trainer, 1)
                publisher.publish()
            overwrite(engine, backup)
            report = subscriber.update()
            assert (report.mode, report.verified) == (mode, "memory")
            assert report.wire_bytes < size(engine) / 10
            assert same(engine, trainer)


def test_offload_is_idempotent_and_the_checker_waits_for_the_wake():
    with synced(mode="Full") as (_, trainer, engine, _, subscriber):
        subscriber.offload()
        poison(engine)
        assert subscriber.offload().wire_bytes == 0
        with pytest.raises(weightsync.SpecError, match="is offloaded"):
            subscriber.checker.snapshot()
        subscriber.update()
        assert same(engine, trainer)


@NODES
@pytest.mark.parametrize("audit", ["Never", "Startup"])
def test_offload_works_before_the_first_version(nodes, audit):
    trainer, engines = weights(1), [weights(1) for _ in range(3)]
    with cluster(nodes, checker={"audit": audit}) as c, Publisher(trainer) as publisher:
        agent = c.agents[-1]
        subscribers = [Subscriber(engine, socket=agent.socket) for engine in engines]
        for engine, subscriber in zip(engines, subscribers, strict=True):
            subscriber.offload()
            poison(engine)
        assert size(trainer) <= weights_held(agent) < 1.01 * size(trainer)
        assert subscribers[0].update().version == 0
        assert same(engines[0], trainer)

        publisher.publish(0)
        eventually(lambda: (held(agent, "offload") == 0) == (audit == "Never"))
        for engine, subscriber in zip(engines, subscribers, strict=True):
            report = subscriber.update()
            assert same(engine, trainer)
            assert audit == "Never" or report.audit.result == "passed"
        assert held(agent, "offload") == 0
        assert subscribers[1].offload().wire_bytes == 0


def test_an_engine_with_nothing_to_wake_to_waits():
    with cluster(timeout="300ms", rollouts=[{"keepBase": "Never"}]), Subscriber(weights(1)) as subscriber:
        subscriber.offload()
        with pytest.raises(weightsync.Timeout, match="for version 1"):
            subscriber.update()


def test_what_no_sync_carries_comes_back():
    trainer, engine = Derived(1), Derived(0)
    for model in trainer, engine:
        model.draft = torch.nn.Linear(512, 512)
    engine.register_buffer("expanded", torch.arange(3.0)[:, None].expand(3, 5), persistent=False)
    with cluster(transfer={"exclude": ["draft.*"]}) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh)
        publisher.publish()
        subscriber.update()
        before = bytes_of(engine)
        assert subscriber.offload().tags["weights"] > MIB
        assert held(c.agents[0], "offload") > MIB
        poison(engine)
        subscriber.update()
        assert bytes_of(engine) == before
        assert held(c.agents[0], "offload") == 0


@pytest.mark.parametrize(
    ("calls", "error"),
    [
        ("exclude publish update include offload", None),
        ("exclude publish update offload include", None),
        ("exclude publish update offload include publish", None),
        ("exclude offload", None),
        ("offload exclude", None),
        ("offload exclude publish", "no source for small"),
        ("offload exclude publish include", "no source for small"),
        ("offload hang_up exclude publish", "no source for small"),
    ],
)
def test_a_change_of_the_exclusions_never_leaves_garbage(calls, error):
    with synced() as (c, trainer, engine, publisher, subscriber):
        actions = {
            "exclude": lambda: c.configure({"default": {"transfer": {"exclude": ["small"]}}}),
            "include": lambda: c.configure({"default": {}}),
            "publish": publisher.publish,
            "update": subscriber.update,
            "offload": lambda: (subscriber.offload(), poison(engine)),
            "hang_up": subscriber._session.hang_up,
        }
        for call in calls.split():
            actions[call]()
        if error:
            with pytest.raises(weightsync.CheckError, match=error):
                subscriber.update()
            actions["include"]()
            publisher.publish()
        subscriber.update()
        assert same(engine, trainer)


@pytest.mark.parametrize("change", ["freed", "cast"])
def test_a_saved_buffer_that_has_no_place_at_the_wake_is_an_error(change):
    trainer, engine = Derived(1), Derived(1)
    with cluster(), Publisher(trainer) as publisher, Subscriber(engine) as subscriber:
        publisher.publish()
        subscriber.offload()
        table = engine.table
        table.untyped_storage().resize_(0)
        engine.table = table if change == "freed" else torch.zeros(10, dtype=torch.int32)
        with pytest.raises(weightsync.LayoutError, match="table, which the offload saved"):
            subscriber.update()
        engine.table = torch.zeros(10, dtype=torch.int64)
        subscriber.update()
        assert bytes_of(engine) == bytes_of(trainer)


def test_a_wake_with_no_version_runs_every_ranks_hooks_and_can_be_tried_again():
    engines, calls = [weights(1), weights(1)], []

    def before():
        calls.append(True)
        assert len(calls) > 1

    with cluster():
        lone = Subscriber(engines[0], before_update=before)
        lone.offload()
        poison(engines[0])
        with pytest.raises(AssertionError):
            lone.update()
        assert (lone.update().version, same(*engines)) == (0, True)

        ranks = [
            Subscriber(engines[n], replica="r", rank=n, world_size=2, before_update=before) for n in range(2)
        ]
        ranks[0].offload()
        together(*(rank.update for rank in ranks))
        assert len(calls) == 4


@pytest.mark.parametrize("seed", range(8))
def test_padding_comes_back(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, columns, top, left, right = torch.randint(1, 40, (5,), generator=generator).tolist()
    trainer = {"a": torch.randn(rows, columns), "b": torch.randn(columns, rows)}
    memory = torch.randn(top + 2 * rows + seed, left + columns + right)
    views = memory[top : top + 2 * rows, left : left + columns].chunk(2)
    shards = [Shard("a", views[0], (0, 0), (rows, columns)), Shard("b", views[1].T, (0, 0), (columns, rows))]
    with cluster(), Publisher(trainer) as publisher, Subscriber(shards) as subscriber:
        publisher.publish()
        subscriber.update()
        before = memory.clone()
        assert subscriber.offload().tags["weights"] == memory.nbytes - size(trainer)
        poison({"all": memory})
        subscriber.update()
    assert torch.equal(memory, before)


@MODES
def test_ranks_that_share_a_storage_do_not_bring_back_one_anothers_old_weights(mode):
    trainer, engine = weights(1), weights(0)
    with cluster(transfer={"mode": mode}), Publisher(trainer) as publisher:
        ranks = [
            Subscriber(part(engine, rank, 2, axis=1), replica="r", rank=rank, world_size=2)
            for rank in range(2)
        ]
        for turn in range(3):
            nudge(trainer, turn)
            publisher.publish()
            assert [report.repaired for report in together(*(rank.update for rank in ranks))] == [0, 0]
            assert same(engine, trainer)
            for rank in ranks:
                rank.offload()
            poison(engine)


@pytest.mark.parametrize("wakes", ["before the call", "in before_update"])
def test_neither_side_is_resident_while_the_other_works(wakes):
    trainer, engine = weights(1), weights(0)

    def resize(state, present):
        for tensor in state.values():
            tensor.untyped_storage().resize_(tensor.nbytes if present else 0)

    hook = (lambda: resize(engine, True)) if wakes == "in before_update" else None
    with cluster(transfer={"mode": "Full"}), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, before_update=hook)
        for seed in range(3):
            subscriber.offload()
            resize(engine, False)
            resize(trainer, True)
            overwrite(trainer, weights(seed))
            version = publisher.publish().version
            resize(trainer, False)
            publisher.wait(version)
            if hook is None:
                resize(engine, True)
            subscriber.update()
            assert same(engine, weights(seed))


@pytest.mark.parametrize("draft", [64, 4200])
def test_an_agent_killed_during_an_offload_ends_in_a_full_update_or_a_clear_error(draft, tmp_path):
    trainer, engine = Derived(1), Derived(0)
    engine.register_buffer("draft", torch.randn(draft, draft), persistent=False)
    unsynced = engine.draft.clone()
    with Agent(tmp_path) as agent:
        configure([agent], {"default": {}})
        publisher = Publisher(trainer, socket=agent.socket)
        subscriber = Subscriber(engine, socket=agent.socket, after_update=engine.refresh)
        publisher.publish()
        subscriber.update()
        subscriber.offload()
        poison(engine)
        os.kill(agent.pid, signal.SIGKILL)
    with Agent(tmp_path) as agent:
        configure([agent], {"default": {}})
        waking = background(subscriber.update)
        trainer.step()
        publisher.publish()
        if draft == 64:
            assert waking.result().mode == "full"
            assert torch.equal(engine.draft, unsynced)
            del engine.draft
            assert bytes_of(engine) == bytes_of(trainer)
        else:
            for update in waking.result, subscriber.update:
                with pytest.raises(
                    weightsync.CheckError, match="copy of draft, which no sync carries, was lost"
                ):
                    update()
