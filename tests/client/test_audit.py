"""The checker's policy: audits inside update, and what may be committed."""

import contextlib
import json
import math
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import weightsync
from checked import Derived, bytes_of
from harness import (
    background,
    cluster,
    eventually,
    held,
    metric,
    nudge,
    part,
    same,
    size,
    snapshot,
    together,
    weights,
)
from weightsync import CheckError, Publisher, Shard, Subscriber, cli
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
STARTUP = {"audit": "Startup", "skip": ["table"]}
ALWAYS = {"audit": "Periodic", "auditEvery": 1, "skip": ["table"]}


def fused(trainer, rank, order):
    """One of two tensor-parallel ranks after its own load, and its shards under `order`'s names."""
    rows = slice(4 * rank, 4 * rank + 4)
    tensor = torch.cat([trainer["gate"][rows], trainer["up"][rows]])
    shards = [
        Shard(name, half, (4 * rank, 0), (8, 6)) for name, half in zip(order, tensor.chunk(2), strict=True)
    ]
    return tensor, shards


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_startup_audit_sends_everything_once_and_gives_its_memory_back(nodes, mode):
    trainer, engine = weights(1), weights(1)
    calls = []
    hooks = {"before_update": lambda: calls.append("before"), "after_update": lambda: calls.append("after")}
    with cluster(nodes, transfer={"mode": mode}, checker=STARTUP) as c:
        agent = c.agents[-1]
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=agent.socket, **hooks)
        publisher.publish(step=0)
        report = subscriber.update()
        assert (report.audit.result, report.audit.bytes, report.verified) == (
            "passed",
            size(engine),
            "memory",
        )
        assert report.wire_bytes >= size(engine)
        assert "own copy" not in report.reason
        assert calls == ["before", "after"]
        assert held(agent, "checker") == 0
        nudge(trainer, 1)
        publisher.publish(step=1)
        assert subscriber.update().audit is None
        assert same(engine, trainer)
        assert metric(agent, "checks_total", kind="audit", result="passed") == 1
        assert metric(agent, "checks_total", kind="verify", result="passed") == 2
        assert metric(agent, "fallbacks_total") == 0


@pytest.mark.parametrize("step", [0, 7, None])
def test_gate_and_up_the_wrong_way_round_fail_the_startup_audit_as_swapped(step, tmp_path):
    trainer = {"gate": torch.randn(8, 6), "up": torch.randn(8, 6)}
    tensors, shards = zip(*(fused(trainer, rank, ("up", "gate")) for rank in range(2)), strict=True)
    loaded = snapshot(tensors)
    with cluster(2, checker=STARTUP) as c, Publisher(trainer) as publisher:
        ranks = [
            Subscriber(shards[rank], replica="r", rank=rank, world_size=2, socket=c.agents[rank].socket)
            for rank in range(2)
        ]
        publisher.publish(step)
        for rank, error in enumerate(together(*(rank.update for rank in ranks))):
            assert isinstance(error, CheckError)
            assert "start-up audit of version 1 failed" in str(error)
            assert "up: swapped with gate" in str(error)
            assert "Also, in rank 1" in str(error)
            assert [(m.tensor, m.rank, m.cause, m.swapped_with) for m in error.report.mismatches] == [
                ("up", rank, "swapped", "gate"),
                ("gate", rank, "swapped", "up"),
            ]
        assert all(map(torch.equal, tensors, loaded))
        assert metric(c.agents[0], "replica_ready") == 0
        assert metric(c.agents[1], "checks_total", kind="audit", result="failed") == 1
        ranks[0].checker.save(tmp_path / "own")
        assert torch.equal(load_file(tmp_path / "own")["up[0:4, 0:6]"], trainer["gate"][:4])

        # By now the trainer's weights are no longer the engine's load, and could hide the fault.
        nudge(trainer, 1, share=1)
        publisher.publish(8)
        for error in together(*(rank.update for rank in ranks)):
            assert isinstance(error, CheckError)
            assert "swapped with" in str(error)
        assert all(map(torch.equal, tensors, loaded))


def test_the_same_engine_passes_the_right_way_round():
    trainer = {"gate": torch.randn(8, 6), "up": torch.randn(8, 6)}
    with cluster(checker=STARTUP), Publisher(trainer) as publisher:
        ranks = [
            Subscriber(fused(trainer, rank, ("gate", "up"))[1], replica="r", rank=rank, world_size=2)
            for rank in range(2)
        ]
        publisher.publish(0)
        assert [report.audit.result for report in together(*(rank.update for rank in ranks))] == [
            "passed"
        ] * 2


def test_a_transposed_registration_fails_the_startup_audit():
    trainer = {"w": torch.randn(16, 16)}
    with cluster(checker=STARTUP), Publisher(trainer) as publisher:
        subscriber = Subscriber({"w": trainer["w"].clone().T})
        publisher.publish(5)
        with pytest.raises(CheckError, match="w: transposed"):
            subscriber.update()


@pytest.mark.parametrize("on_failure", ["Repair", "Halt"])
@pytest.mark.parametrize("step", [0, 7, None])
def test_another_load_fails_at_step_0_and_is_unproven_on_a_resumed_run(step, on_failure):
    trainer, engine = Derived(1), Derived(2)
    with cluster(checker={**STARTUP, "onFailure": on_failure}) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh)
        publisher.publish(step)
        if step == 0:
            with pytest.raises(CheckError, match="differ from the engine's own load"):
                subscriber.update()
            return
        report = subscriber.update()
        assert (report.audit.result, report.verified) == ("unproven", "memory")
        assert "layout is unproven" in report.reason
        assert {mismatch.tensor for mismatch in report.audit.mismatches} == {"weight", "bias", "norms"}
        assert bytes_of(engine) == bytes_of(trainer)
        assert held(c.agents[0], "checker") == 0


def test_a_counter_that_has_moved_on_by_one_is_not_taken_for_the_scramble():
    with cluster(checker=STARTUP), Publisher({"steps": torch.tensor(1)}) as publisher:
        subscriber = Subscriber({"steps": torch.tensor(0)})
        publisher.publish(1)
        assert subscriber.update().audit.result == "unproven"


def test_periodic_audits_count_versions_and_not_calls():
    trainer, engine = Derived(1), Derived(0)
    with cluster(checker={**ALWAYS, "auditEvery": 3, "verifyEvery": 0}), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh)
        audited = []
        for _ in range(7):
            trainer.step()
            publisher.publish()
            reports = subscriber.update(), subscriber.update()
            audited += [(r.version, r.audit.result, r.verified) for r in reports if r.audit]
            assert bytes_of(engine) == bytes_of(trainer)
    assert audited == [(3, "passed", "memory"), (6, "passed", "memory")]


@pytest.mark.parametrize("audit", ["Startup", "Periodic"])
def test_a_buffer_that_is_never_refreshed_fails_until_the_spec_skips_it(audit):
    trainer, engine = Derived(1), Derived(1)
    spec = {"checker": {"audit": audit, "auditEvery": 1}}
    with weightsync.local(spec) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh)
        publisher.publish(0)
        for _ in range(2):
            with pytest.raises(CheckError, match=r"1 tensor differs .*\n  table: still scrambled"):
                subscriber.update()
            assert bytes_of(engine) == bytes_of(trainer)
        spec["checker"]["skip"] = ["table"]
        c.configure({"default": spec})
        assert subscriber.update().audit.skipped == ("rotary_inv_freq", "table")
        assert held(c.agents[0], "checker") == 0


@pytest.mark.parametrize("on_failure", ["Repair", "Halt"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_difference_with_no_known_cause_is_tried_again_under_repair(on_failure, lasting):
    trainer, engine = Derived(1), Derived(1)
    refreshes = []

    def refresh():
        engine.refresh()
        refreshes.append(True)
        engine.norms += len(refreshes) if lasting else len(refreshes) == 1

    with cluster(checker={**ALWAYS, "onFailure": on_failure}), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=refresh)
        publisher.publish()
        if on_failure == "Repair" and not lasting:
            assert subscriber.update().audit.result == "repaired"
            assert bytes_of(engine) == bytes_of(trainer)
        else:
            with pytest.raises(CheckError, match="norms: 32 of 32 elements"):
                subscriber.update()
    assert len(refreshes) == (3 if on_failure == "Repair" else 2)


@pytest.mark.parametrize("audit", ["Startup", "Periodic"])
def test_an_audit_with_no_room_stops_a_start_and_not_a_running_job(audit):
    trainer, engine = weights(1, rows=4096), weights(1, rows=4096)
    with (
        cluster(
            checker={**ALWAYS, "audit": audit}, hostMemory={"limit": "16Mi" if audit == "Startup" else "32Mi"}
        ),
        Publisher(trainer) as publisher,
    ):
        subscriber = Subscriber(engine)
        publisher.publish(0, will_serve=True)
        if audit == "Startup":
            with pytest.raises(weightsync.BudgetError, match=r"needs 16.0 MiB of host memory \(checker\)"):
                subscriber.update()
        else:
            report = subscriber.update()
            assert (report.audit.result, report.verified) == ("skipped", "memory")
            assert "needs 16.0 MiB of host memory (checker)" in report.reason
        assert same(engine, trainer)


def test_an_audit_that_another_rank_cuts_short_leaves_nothing_scrambled():
    trainer, engines = Derived(1), [Derived(1), Derived(1)]
    broken = [True]

    def flaky():
        if broken and broken.pop():
            raise RuntimeError("out of memory")
        engines[1].refresh()

    with cluster(checker=STARTUP) as c, Publisher(trainer) as publisher:
        ranks = [
            Subscriber(engines[rank], replica="r", rank=rank, world_size=2, after_update=hook)
            for rank, hook in enumerate([engines[0].refresh, flaky])
        ]
        publisher.publish(0)
        errors = together(*(rank.update for rank in ranks))
        assert [type(error) for error in errors] == [weightsync.Unavailable, RuntimeError]
        assert bytes_of(engines[0]) == bytes_of(trainer)
        assert [report.audit.result for report in together(*(rank.update for rank in ranks))] == [
            "passed"
        ] * 2
        assert bytes_of(engines[1]) == bytes_of(trainer)
        assert held(c.agents[0], "checker") == 0


def test_an_engine_whose_snapshot_died_with_its_agent_is_mended_and_unproven(tmp_path):
    trainer, engine = Derived(1), Derived(1)
    with contextlib.ExitStack() as stack:
        agents = []

        def start(skip):
            agents.append(stack.enter_context(Agent(tmp_path)))
            configure(agents[-1:], {"default": {"checker": {"audit": "Startup", "skip": skip}}})

        def refresh():
            engine.refresh()
            if len(agents) == 1:
                os.kill(agents[0].pid, signal.SIGKILL)

        start(skip=[])
        publisher = Publisher(trainer, socket=agents[0].socket)
        subscriber = Subscriber(engine, socket=agents[0].socket, after_update=refresh)
        publisher.publish(0)
        with pytest.raises(weightsync.Unavailable):
            subscriber.update()
        assert bytes_of(engine)["table"] != bytes_of(trainer)["table"]
        agents[0].close()
        start(skip=["table"])
        publisher.publish(0)
        with pytest.raises(CheckError, match="had lost its own load"):
            subscriber.update()
        publisher.publish(1)
        report = subscriber.update()
        assert (report.audit.result, "had lost its own load" in report.reason) == ("unproven", True)
        assert bytes_of(engine) == bytes_of(trainer)


def test_a_second_try_at_an_unproven_start_does_not_pass():
    trainer, engine = Derived(1), Derived(2)
    calls = []

    def refresh():
        engine.refresh()
        calls.append(True)
        assert len(calls) != 2

    with cluster(checker=STARTUP), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=refresh)
        publisher.publish(5)
        with pytest.raises(AssertionError):
            subscriber.update()
        assert subscriber.update().audit.result == "unproven"


def test_an_adapter_audit_does_not_overwrite_a_swapped_frozen_base_and_pass():
    trainer = {"gate": torch.randn(8, 6), "up": torch.randn(8, 6), "x.lora_A.weight": torch.randn(2, 6)}
    engine = snapshot(trainer)
    swapped = {**engine, "gate": engine["up"], "up": engine["gate"]}
    with cluster(checker=STARTUP, lora={"mode": "Adapter"}), Publisher(trainer) as publisher:
        subscriber = Subscriber(swapped)
        publisher.publish(3)
        with pytest.raises(CheckError, match="gate: swapped with up"):
            subscriber.update()
    assert same(engine, trainer)


def test_an_audit_stays_on_its_version_while_the_trainer_moves_on():
    trainer, engine = weights(1), weights(0)
    first = snapshot(trainer)
    with cluster(2, checker=ALWAYS) as c, Publisher(trainer) as publisher:

        def publish_another():
            nudge(trainer, 1, share=1)
            publisher.publish()

        subscriber = Subscriber(engine, socket=c.agents[1].socket, before_update=publish_another)
        publisher.publish()
        report = subscriber.update()
        assert (report.version, report.audit.result) == (1, "passed")
        assert same(engine, first)


def check(capsys, *arguments):
    """The command's exit code and what it printed. It sets signal handlers, so it needs the main thread."""
    code = cli.main(["check", *arguments])
    return code, *capsys.readouterr()


@contextlib.contextmanager
def updating(subscribers):
    """Engines that poll, as live ones do. Gives the errors that they met."""
    errors, running = [], [True]

    def loop():
        while running:
            for subscriber in subscribers:
                try:
                    subscriber.update()
                except CheckError as error:
                    errors.append(error)

    looping = background(loop)
    try:
        yield errors
    finally:
        running.clear()
        looping.result()


def test_check_audits_running_replicas_from_any_node(capfd):
    trainer, good, stale = Derived(1), Derived(1), Derived(1)
    with cluster(2, checker={"skip": ["table"]}) as c, Publisher(trainer) as publisher:
        subscribers = [
            Subscriber(good, replica="good", after_update=good.refresh),
            Subscriber(stale, replica="stale"),
        ]
        publisher.publish()
        with updating(subscribers) as errors:
            assert check(capfd, "--replica", "good") == (0, "default/good: passed at version 1\n", "")
            code, out, err = check(capfd, "--json", "--socket", c.agents[1].socket)
            eventually(lambda: errors)
        assert code == 1
        assert "weightsync: 1 of 2 replicas did not pass." in err.splitlines()  # The agent logs there too.
        results = json.loads(out)
        assert [(r["replica"], r["result"], r["version"]) for r in results] == [
            ("good", "passed", 1),
            ("stale", "failed", 1),
        ]
        assert "norms: still scrambled" in results[1]["message"]
        assert len(errors) == 1
        assert bytes_of(stale) == bytes_of(trainer)


def test_check_says_why_it_has_no_result(capfd):
    with cluster(), Publisher(weights(1)) as publisher:
        assert check(capfd) == (1, "", "weightsync: no replica has joined the sync.\n")
        subscriber = Subscriber(weights(0), replica="idle")
        for flag, says in [("--replica", 'There are "default/idle"'), ("--sync", 'has no sync "other"')]:
            code, _, err = check(capfd, flag, "other")
            assert (code, says in err) == (2, True), err
        code, out, _ = check(capfd, "--timeout", "1")
        assert (code, out.splitlines()[0]) == (1, "default/idle: pending")
        publisher.publish()
        assert subscriber.update().audit.result == "passed"
    code, _, err = check(capfd, "--socket", "/nowhere")
    assert (code, "no agent answers" in err) == (1, True)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2]
)
def test_a_version_that_is_not_finite_is_refused_on_every_rank_and_the_last_stays(value, dtype):
    trainer, engine = weights(1, dtype=dtype), weights(0, dtype=dtype)
    with cluster(checker={"rejectNonFinite": True}) as c, Subscriber(engine) as subscriber:
        ranks = [Publisher(part(trainer, rank, 2), rank=rank, world_size=2) for rank in range(2)]
        together(*(rank.publish for rank in ranks))
        good = snapshot(trainer)
        nudge({"big": trainer["big"][:10]}, 1)
        trainer["big"][599, 2046] = value
        for error in together(*(rank.publish for rank in ranks)):
            assert isinstance(error, CheckError)
            assert "trainer rank 1 holds a NaN or an infinity in big[599, 2046]" in str(error)
        assert subscriber.update().version == 1
        assert same(engine, good)
        assert metric(c.agents[0], "checks_total", kind="finite", result="failed") == 2
        trainer["big"][599, 2046] = 0
        together(*(rank.publish for rank in ranks))
        subscriber.update()
        assert same(engine, trainer)


def test_buffers_may_be_infinite_and_a_cast_may_not_make_a_parameter_so():
    trainer, engine = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4).half()
    trainer.running_mean[0] = -math.inf
    with cluster(checker={"rejectNonFinite": True}), Subscriber(engine), Publisher(trainer) as publisher:
        assert publisher.publish().version == 1
        trainer.weight.data[2] = 1e6
        with pytest.raises(CheckError, match=r"weight\[2\], as float16"):
            publisher.publish()


@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_refused_version_does_not_destroy_one_that_a_replica_has_yet_to_take(mode):
    trainer, engine = weights(1, rows=4096), weights(0, rows=4096)
    with (
        cluster(transfer={"mode": mode}, checker={"rejectNonFinite": True}) as c,
        Publisher(trainer) as publisher,
    ):
        subscriber = Subscriber(engine)
        publisher.publish()
        good = snapshot(trainer)
        nudge(trainer, 1, share=1)
        trainer["small"][-1] = math.nan
        with pytest.raises(CheckError):
            publisher.publish()
        assert subscriber.update().version == 1
        assert same(engine, good)
        eventually(lambda: held(c.agents[0], "staging") == 0)


def test_a_frozen_base_is_read_again_when_the_check_is_turned_on():
    trainer = {"w": torch.full((4, 4), math.inf), "w.lora_A.weight": torch.ones(2, 4)}
    spec = {"lora": {"mode": "Adapter"}}
    with (
        weightsync.local(spec) as c,
        Publisher(trainer) as publisher,
        Subscriber(snapshot(trainer)) as subscriber,
    ):
        publisher.publish()
        subscriber.update()
        c.configure({"default": {**spec, "checker": {"rejectNonFinite": True}}})
        with pytest.raises(CheckError, match=r"infinity in w\[0, 0\]"):
            publisher.publish()
