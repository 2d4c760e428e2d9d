"""Host memory is granted before it is touched, and returns when its owner ends."""

import gc
import re
import time
import weakref
from pathlib import Path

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
    same,
    size,
    status,
    together,
    weights,
    write_cgroup_fixture,
)
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure


def test_the_ledger_matches_resident_memory_and_all_of_it_returns():
    trainer, engine = weights(1, rows=32768), weights(0, rows=32768)
    with cluster(timeout="3s") as c:
        agent = c.agents[0]
        idle = status(agent, "VmRSS") * 1024
        with Publisher(trainer) as publisher, Subscriber(engine) as subscriber:
            publisher.publish()
            subscriber.update()
            assert held(agent, "store") == pytest.approx(size(trainer), abs=MIB)
            assert 9 * MIB <= held(agent, "window") <= 18 * MIB
            assert status(agent, "VmRSS") * 1024 - idle == pytest.approx(held(agent), abs=24 * MIB)
        eventually(lambda: held(agent, "window") == 0)
        assert held(agent, "store") > 0  # It outlives the ranks by one timeout.
        eventually(lambda: held(agent) == 0)
        eventually(lambda: status(agent, "VmRSS") * 1024 - idle < 12 * MIB)


def test_the_heap_that_frames_passed_through_returns():
    trainer, engine = weights(1, rows=16384), weights(0, rows=16384)
    with cluster(nodes=2, transfer={"mode": "Full"}) as c:
        idle = {agent: status(agent, "RssAnon") for agent in c.agents}
        with Publisher(trainer) as publisher, Subscriber(engine, socket=c.agents[1].socket) as subscriber:
            for version in 1, 2, 3:
                nudge(trainer, version)
                publishing = background(publisher.publish)
                subscriber.update(version)
                publishing.result()
        eventually(lambda: all(status(agent, "RssAnon") - idle[agent] < 3 * 1024 for agent in c.agents))


@pytest.mark.sanitized
@pytest.mark.parametrize("mode", ["Delta", "Full"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_model_larger_than_the_limit_streams_and_says_why(mode, nodes):
    trainer, engine = weights(1, rows=8192), weights(0, rows=8192)
    with cluster(nodes, transfer={"mode": mode}, hostMemory={"limit": "16Mi"}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        for version in 1, 2:
            nudge(trainer, version)
            publishing = background(publisher.publish)
            time.sleep(0.3)
            assert not publishing.done()
            assert held(c.agents[0]) <= 16 * MIB
            updated, published = subscriber.update(min_version=version), publishing.result()
            assert same(engine, trainer)
            assert published.mode == updated.mode == "full"
            assert re.search(
                r"needs 32.0 MiB .*hostMemory.limit, 16.0 MiB.*trainer rank 0 \(window", published.reason
            )
            assert metric(c.agents[0], "fallbacks_total", reason="budget") == version


@pytest.mark.sanitized
def test_a_version_that_no_node_can_keep_and_no_replica_takes_is_a_timeout():
    with cluster(timeout="1s", hostMemory={"limit": "8Mi"}):
        with Subscriber(weights(0, rows=4096), replica="idle"), pytest.raises(weightsync.Timeout) as raised:
            Publisher(weights(1, rows=4096)).publish()
        assert 'replica "default/idle" did not take version 1' in str(raised.value)


@pytest.mark.sanitized
def test_a_window_that_does_not_fit_is_a_budget_error_that_lists_the_holders():
    with (
        cluster(hostMemory={"limit": "3Mi"}),
        Publisher(weights(1)),
        pytest.raises(
            weightsync.BudgetError, match=r"needs 2.2 MiB .* Holders: trainer rank 0 \(window, 2.2 MiB\)"
        ),
    ):
        Subscriber(weights(0))


@pytest.mark.sanitized
def test_deltas_that_do_not_fit_go_whole_from_the_store():
    trainer, engine = weights(1, rows=1024), weights(1, rows=1024)
    with cluster(hostMemory={"limit": int(8.5 * MIB) + 16384}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 0, share=0.1)
        assert "Some pieces go whole" in publisher.publish().reason
        assert metric(c.agents[0], "fallbacks_total", reason="budget") == 1
        subscriber.update()
        assert same(engine, trainer)


@pytest.mark.sanitized
@pytest.mark.parametrize("nodes", [1, 2])
def test_full_mode_buffers_for_a_busy_replica_and_streams_to_a_waiting_one(nodes):
    trainer, engine = weights(1), weights(0)
    with cluster(nodes, transfer={"mode": "Full"}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        assert "deliver" not in publisher.publish().seconds
        assert held(c.agents[0], "staging") >= size(trainer)
        subscriber.update()
        eventually(lambda: held(c.agents[0], "staging") == 0)

        nudge(trainer, 0)
        waiting = background(subscriber.update, min_version=2)
        time.sleep(0.5)
        assert "deliver" in publisher.publish().seconds
        assert same(engine, trainer)
        assert waiting.result().version == 2
        assert held(c.agents[0], "store") == 0


@pytest.mark.sanitized
def test_deleting_a_sync_frees_it_on_every_node_and_ends_its_calls(monkeypatch):
    # The ranks live on, and would take new windows as soon as the sync is back.
    monkeypatch.setattr("weightsync._rank.rejoin.keep_trying", lambda attempt: None)
    with cluster(2) as c:
        publisher, subscriber = Publisher(weights(1)), Subscriber(weights(0), socket=c.agents[1].socket)
        publisher.publish()
        waiting = background(subscriber.update, min_version=5)
        time.sleep(0.3)
        c.configure({})
        assert isinstance(waiting.exception(timeout=10), weightsync.Unavailable)
        with pytest.raises(weightsync.SpecError, match='no sync "default"; it has none'):
            publisher.publish()
        c.configure({"default": {}})
        eventually(lambda: [held(agent) for agent in c.agents] == [0, 0])


def test_the_client_keeps_no_tensor_alive_between_calls():
    trainer, engine = weights(1), weights(0)
    with cluster():
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        storages = [weakref.ref(state["big"].untyped_storage()) for state in (trainer, engine)]
        trainer.clear()
        engine.clear()
        gc.collect()
        assert [storage() for storage in storages] == [None, None]


def test_nothing_grows_as_versions_pass_and_replicas_come_and_go():
    trainer, engine = weights(1, rows=64), weights(0, rows=64)
    with cluster(2) as c:
        publisher = Publisher(trainer)

        def run(replicas):
            for step in range(replicas):
                with Subscriber(engine, socket=c.agents[1].socket) as subscriber:
                    for _ in range(3):
                        nudge(trainer, step)
                        publisher.publish()
                        subscriber.update()
            time.sleep(0.6)
            return [
                (held(a), len(list(Path(f"/proc/{a.pid}/fd").iterdir())), status(a, "Threads"))
                for a in c.agents
            ]

        for before, after in zip(run(5), run(60), strict=True):
            assert after[0] == before[0]
            assert after[1] <= before[1] + 6
            assert after[2] <= before[2] + 6
        assert same(engine, trainer)


def resident(agent):
    return status(agent, "VmRSS") * 1024


@pytest.mark.parametrize("mebibytes", [64, pytest.param(1024, marks=pytest.mark.long)])
def test_the_ledger_follows_resident_memory_through_an_audit(mebibytes, record_property):
    model = mebibytes * MIB
    trainer = {f"layer.{i}": torch.randn(model // 64 // 4096, 2048, dtype=torch.bfloat16) for i in range(64)}
    engine = {name: tensor.clone() for name, tensor in trainer.items()}
    scratch = 16 * MIB  # What frames in flight take, whatever the model's size.
    with cluster(timeout="60s", checker={"audit": "Startup"}) as c:
        agent = c.agents[0]
        idle = resident(agent)
        stages = {}

        def note(stage):
            stages[stage] = held(agent) - held(agent, "plan"), resident(agent) - idle

        subscriber = Subscriber(engine, after_update=lambda: note("restored"))
        with Publisher(trainer) as publisher:
            publisher.publish(0)
            note("published")
            assert subscriber.update().audit.result == "passed"
            note("audited")
            subscriber.checker.snapshot()
            note("snapshot")
            subscriber.checker.reset()
            note("reset")
            subscriber.update()
            subscriber.checker.compare()
            note("compared")
            nudge(trainer, 1)
            publisher.publish(1)
            note("delta")
    record_property("stages", stages)
    for stage, (ledger, growth) in stages.items():
        assert ledger == pytest.approx(growth, rel=0.05, abs=scratch), stage
    assert stages["restored"][0] - stages["published"][0] == model
    for stage in "audited", "compared":
        assert stages[stage][0] == stages["published"][0]
        assert stages[stage][1] == pytest.approx(stages["published"][1], abs=max(0.02 * model, scratch)), (
            stage
        )


@pytest.mark.sanitized
def test_deltas_are_evicted_before_a_snapshot_is_refused():
    trainer, engine, lagging = (weights(1, rows=4096) for _ in range(3))
    with cluster(hostMemory={"limit": "43Mi"}) as c, Publisher(trainer) as publisher:
        subscriber, other = Subscriber(engine), Subscriber(lagging)
        publisher.publish()
        other.update()
        for seed in range(4):
            nudge(trainer, seed, share=0.1)
            publisher.publish()
        subscriber.update()
        staged = held(c.agents[0], "staging")
        c.configure(
            {"default": {"hostMemory": {"limit": int(held(c.agents[0]) + size(engine) - staged // 4)}}}
        )
        subscriber.checker.snapshot()
        assert 0 < held(c.agents[0], "staging") < staged
        assert other.update().mode == "full"
        assert same(lagging, trainer)


@pytest.mark.sanitized
def test_one_sync_cannot_starve_another_of_its_windows():
    with Agent(flags=["--memory-limit", "96Mi"]) as agent:
        configure([agent], {"greedy": {}})
        ranks = []
        with pytest.raises(weightsync.BudgetError, match="set aside for windows"):  # noqa: PT012
            for _ in range(100):
                ranks.append(Subscriber(weights(0, rows=64), "greedy", socket=agent.socket))
                ranks[-1].checker.snapshot()
        configure([agent], {"greedy": {}, "late": {}})
        trainer, engine = weights(1, rows=8), weights(0, rows=8)
        publisher, subscriber = (
            Publisher(trainer, "late", socket=agent.socket),
            Subscriber(engine, "late", socket=agent.socket),
        )
        publishing = background(publisher.publish)
        subscriber.update(min_version=1)
        publishing.result()
        assert same(engine, trainer)
        assert held(agent) <= 96 * MIB


@pytest.mark.sanitized
def test_the_agent_takes_only_what_the_node_has_and_gives_a_copy_back(tmp_path):
    def leave(mib):
        """A double of /proc/meminfo. Of its 8 GiB, 1 is huge pages and 1 is not allocatable."""
        text = f"MemTotal: {8 << 20} kB\nMemAvailable: {(1024 + mib) << 10} kB\nHugetlb: {1 << 20} kB\n"
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(tmp_path / "meminfo")

    leave(2048)
    with Agent(flags=["--meminfo", str(tmp_path / "meminfo"), "--node-allocatable", "6Gi"]) as agent:
        configure([agent], {"default": {}})
        trained, served = weights(1, rows=16384), weights(0, rows=16384)
        publisher, subscriber = (
            Publisher(trained, socket=agent.socket),
            Subscriber(served, socket=agent.socket),
        )

        def step(number):
            nudge(trained, number)
            _, report = together(publisher.publish, lambda: subscriber.update(min_version=number))
            assert same(served, trained)
            return report

        step(1)
        assert step(2).mode == "delta"
        leave(200)
        eventually(lambda: metric(agent, "host_memory_headroom_bytes") < 64 * MIB)
        with pytest.raises(
            weightsync.BudgetError,
            match=r"which has 1.2 GiB of 7.0 GiB available, with 1.2 GiB to be kept free",
        ):
            subscriber.checker.snapshot()
        assert metric(agent, "host_memory_bytes", tag="store") > 64 * MIB

        leave(100)
        eventually(lambda: metric(agent, "host_memory_bytes", tag="store") == 0)
        assert metric(agent, "host_memory_pressure") == 1
        leave(-512)
        eventually(lambda: metric(agent, "host_memory_headroom_bytes") == 0)
        subscriber.close()
        subscriber = Subscriber(served, socket=agent.socket)
        assert step(3).mode == "full"
        leave(2048)
        eventually(lambda: metric(agent, "host_memory_headroom_bytes") > 512 * MIB)
        step(4)
        assert step(5).mode == "delta"


@pytest.mark.sanitized
@pytest.mark.parametrize("version", [1, 2])
def test_the_headroom_in_the_cgroup_is_a_limit_too(version, tmp_path):
    write_cgroup_fixture(tmp_path, version, limit=1024 * MIB, used=960 * MIB, cache=50 * MIB)
    with Agent(flags=["--cgroup-dir", str(tmp_path)]) as agent:
        configure([agent], {"default": {}})
        assert (
            metric(agent, "cgroup_memory_limit_bytes")
            == metric(agent, "host_memory_limit_bytes")
            == 1024 * MIB
        )
        assert metric(agent, "cgroup_memory_used_bytes") == 960 * MIB
        assert metric(agent, "cgroup_oom_kills_total") == 3
        subscriber = Subscriber(weights(0, rows=16384), socket=agent.socket)
        with pytest.raises(weightsync.BudgetError, match=r"cgroup, which uses 960.0 MiB of 1.0 GiB"):
            subscriber.checker.snapshot()
        write_cgroup_fixture(tmp_path, version, limit=1024 * MIB, used=100 * MIB, cache=900 * MIB)
        eventually(lambda: metric(agent, "host_memory_headroom_bytes") > 512 * MIB)
        assert subscriber.checker.snapshot().bytes > 64 * MIB
