"""`weightsync status`, the metrics that tell the same, and the agent's log."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

import weightsync
from harness import MIB, background, bits, cluster, eventually, metric, nudge, part, size, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized


@pytest.fixture
def look(command):
    def look(*arguments):
        code, found, _ = command("status", "--json", *arguments)
        assert code == (0 if found["healthy"] else 1)
        return found["syncs"][0]

    return look


def states(sync):
    return {replica["name"]: replica["state"] for replica in sync["replicas"]}


def everywhere(c):
    return "--agents", ",".join(agent.address for agent in c.agents)


def test_it_says_which_replica_is_behind_why_and_what_holds_the_memory(command, look):
    trained = weights(1)
    with cluster(nodes=2) as c:
        trainer, there = Publisher(trained), {"socket": c.agents[1].socket}
        engines = {name: Subscriber(weights(0), replica=name, **there) for name in ("good", "idle", "asleep")}
        trainer.publish(7)
        for engine in engines.values():
            engine.update()
        engines["asleep"].offload()
        half = Subscriber(part(weights(0), 0, 2), replica="half", rank=0, world_size=2, **there)
        for step in 8, 9:
            nudge(trained, step)
            report = trainer.publish(step)
        engines["good"].update()

        for way in (), ("--socket", c.agents[1].socket), everywhere(c):
            expected = {"good": "current", "idle": "idle", "asleep": "offloaded", "half": "incomplete"}
            eventually(lambda way=way, expected=expected: states(look(*way)) == expected)
            sync = look(*way)
            assert (sync["version"], sync["coordinator"], sync["problems"]) == (3, c.agents[0].address, [])
            assert (sync["last_update"]["step"], sync["last_update"]["wire_bytes"]) == (9, report.wire_bytes)
            idle = next(replica for replica in sync["replicas"] if replica["name"] == "idle")
            assert (idle["version"], idle["lag_versions"], idle["nodes"]) == (1, 2, [c.agents[1].address])
            assert 0 < idle["lag_seconds"] < 60
            nodes = {node["address"]: node for node in sync["nodes"]}
            for agent, owner in zip(c.agents, ["the trainer's snapshot", "the engines' base"], strict=True):
                node = nodes[agent.address]
                assert size(trained) <= node["tags"]["store"] < size(trained) + MIB
                assert node["bytes"] == sum(node["tags"].values()) <= node["peak_bytes"]
                assert owner in [holder["owner"] for holder in node["holders"]]

        lines = [line.split() for line in command("status")[1].splitlines()]
        names = [words[0] for words in lines if words and words[0].startswith("default/")]
        assert names == ["default/half", "default/idle", "default/asleep", "default/good"]
        assert "it is not calling update" in command("status")[1]

        coordinator = c.agents[0]
        lags = [metric(coordinator, "replica_lag_versions", replica=name) for name in engines]
        assert lags == [0, 2, 0]
        assert metric(coordinator, "replica_state", replica="idle", state="idle") == 1
        assert metric(coordinator, "replica_lag_seconds", replica="idle") > 0
        assert metric(coordinator, "replica_lag_seconds", replica="good") == 0
        half.close()


def test_a_publish_that_waits_says_for_whom(look):
    state = weights(1, rows=4)
    with cluster() as c:
        ranks = [Publisher(part(state, rank, 2), rank=rank, world_size=2) for rank in range(2)]
        first = background(ranks[0].publish)
        eventually(lambda: "rank 1" in look()["trainer"]["detail"])
        second = background(ranks[1].publish)
        eventually(lambda: "minReplicas" in look()["trainer"]["detail"])
        assert (
            metric(c.agents[0], "publish_pending_seconds") >= look()["trainer"]["publishing_seconds"] / 2 > 0
        )
        with Subscriber(weights(0, rows=4)):
            assert first.result().version == second.result().version == 1
        assert metric(c.agents[0], "publish_pending_seconds") == 0
        assert look()["trainer"] == {
            "ranks": 2,
            "world_size": 2,
            "nodes": [c.agents[0].address],
            "node_names": [c.agents[0].address],
            "pods": [],
            "publishing_seconds": None,
            "detail": "",
        }


def test_each_state_of_a_replica(look):
    trained, served, entered, leave = weights(1), weights(0), threading.Event(), threading.Event()

    def hold():
        entered.set()
        leave.wait(20)

    with cluster(checker={"onFailure": "Halt"}, transfer={"mode": "Full"}) as c:
        trainer, engine = Publisher(trained), Subscriber(served, replica="a", before_update=hold)
        update = background(engine.update, 1)
        eventually(lambda: states(look()) == {"a": "waiting"})
        publish = background(trainer.publish)
        assert entered.wait(20)
        assert states(look()) == {"a": "updating"}
        assert "streams version 1" in look()["trainer"]["detail"]
        leave.set()
        assert update.result().version == publish.result().version

        with (
            Subscriber(weights(0), replica="late") as late,
            Subscriber({"x": bits(served["small"])}, replica="odd"),
        ):
            update = background(late.update)
            eventually(lambda: states(look()) == {"a": "current", "late": "starved", "odd": "refused"})
            assert ["no node holds" in each for each in look()["problems"]] == [True, False]
            trainer.wait(1)
            update.result()

        bits(served["big"])[3, 3] += 1
        with pytest.raises(weightsync.CheckError):
            engine.update()
        sync = look()
        assert (states(sync), sync["last_check"]["result"]) == ({"a": "failed"}, "failed")
        assert "big" in sync["problems"][0]
        assert metric(c.agents[0], "replica_check_failed") == 1


def test_replicas_that_have_gone_are_not_forgotten(look, command):
    def hang():
        time.sleep(2.5)

    with cluster(nodes=2, timeout="1s", rollouts=[{"minReplicas": 2}]) as c, Publisher(weights(1)) as trainer:
        far, patient = (
            Subscriber(weights(0), replica="far", socket=c.agents[1].socket),
            Subscriber(weights(0), replica="patient"),
        )
        trainer.publish()
        assert far.update().version == patient.update().version
        with pytest.raises(weightsync.Timeout):
            patient.update(2)
        trainer.publish()
        assert (states(look())["patient"], look()["problems"]) == ("idle", [])

        os.kill(c.agents[1].pid, signal.SIGKILL)
        eventually(lambda: look()["gone"])
        lost, few = look()["problems"]
        assert re.fullmatch(
            rf"replica default/far was lost .* with the agent at {c.agents[1].address}\.", lost
        )
        assert few == "group default has 1 of its minReplicas, 2."
        assert metric(c.agents[0], "replica_state", replica="far", state="lost") == 1
        assert (metric(c.agents[0], "replicas"), metric(c.agents[0], "min_replicas")) == (1, 2)

        with Subscriber(weights(0), replica="hung", before_update=hang) as hung:
            assert look()["problems"] == [], "it has taken the lost one's place"
            with pytest.raises(weightsync.Error):
                hung.update()
        patient.close()
        eventually(
            lambda: (
                [(each["name"], each["lost"]) for each in look()["gone"]]
                == [("hung", True), ("patient", False)]
            )
        )
        assert "before_update" in look()["problems"][0]
        assert "default/patient" in command("status")[1]


def test_a_refusal_of_memory_is_a_problem(look):
    with cluster(hostMemory={"limit": "8Mi"}) as c, Subscriber(weights(0, rows=4096)) as engine:
        assert metric(c.agents[0], "host_memory_pressure") == 0
        with pytest.raises(weightsync.BudgetError):
            engine.checker.snapshot()
        assert "spec.hostMemory.limit" in look()["problems"][0]
        assert metric(c.agents[0], "host_memory_pressure") == 1


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_agent_is_named_and_the_rest_is_shown(frozen, command):
    with cluster(nodes=2) as c:
        other = c.agents[1 - frozen]
        eventually(lambda: len(command("status", "--json")[1]["syncs"][0]["nodes"]) == 2)
        os.kill(c.agents[frozen].pid, signal.SIGSTOP)
        try:
            for way in ("--socket", other.socket), everywhere(c):
                code, found, _ = command("status", "--json", *way)
                assert code == 1
                assert c.agents[frozen].address in found["problems"][0]
                assert [node["address"] for node in found["syncs"][0]["nodes"]] == [other.address]
                assert found["syncs"][0]["version"] == (0 if frozen else None)
        finally:
            os.kill(c.agents[frozen].pid, signal.SIGCONT)


def test_a_node_says_when_it_has_lost_the_coordinator():
    with cluster(nodes=2) as c:
        assert metric(c.agents[1], "coordinator_connected") == 1
        c.agents[0].close()
        eventually(lambda: metric(c.agents[1], "coordinator_connected") == 0)


def test_a_node_shows_one_sync_and_agents_show_all(command):
    with cluster() as c:
        c.configure({"a": {}, "b": {}})
        for arguments, names in (("--sync", "b"), ["b"]), (everywhere(c), ["a", "b"]):
            assert [sync["name"] for sync in command("status", "--json", *arguments)[1]["syncs"]] == names
        for way in (), everywhere(c):
            code, _, errors = command("status", "--sync", "c", *way)
            assert (code, "has no sync" in errors or "no agent has a sync" in errors) == (2, True)
    assert command("status", "--socket", "/nowhere")[0] == 1


def test_a_large_fleet_fits_a_screen_and_names_stay_text(command):
    with cluster():
        engines = [Subscriber(weights(0, rows=1), replica=f"\x1b[2J\n{number}") for number in range(30)]
        short, whole = command("status")[1], command("status", "--all")[1]
        assert len(short.splitlines()) <= 24
        assert "and 18 more replicas" in short
        assert whole.count("\\x1b[2J\\n") == len(engines)
        assert "\x1b" not in whole


def test_watch_follows_without_torch_and_outlasts_the_agent():
    program = "import sys; sys.modules['torch'] = None; from weightsync.cli import main; sys.exit(main())"
    watch = [sys.executable, "-c", program, "status", "--watch", "--json", "--interval", "0.1"]
    with cluster() as c, subprocess.Popen(watch, stdout=subprocess.PIPE) as process:
        lines = map(json.loads, process.stdout)
        assert next(lines)["syncs"][0]["version"] == 0
        with Subscriber(weights(0, rows=1)):
            Publisher(weights(1, rows=1)).publish()
        assert any(found["syncs"][0]["version"] == 1 for found in lines)
        c.agents[0].close()
        assert any("no agent answers" in str(found["problems"]) for found in lines)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM


def test_stall_pause_bytes_and_share_changed_are_those_of_the_reports():
    trained = weights(1)
    with cluster() as c:
        (agent,) = c.agents
        trainer = Publisher(trained)
        engine = Subscriber(weights(0), after_update=lambda: threading.Event().wait(0.3))
        first = trainer.publish()
        engine.update()
        nudge(trained, 2)
        second = trainer.publish()
        updated = engine.update()
        engine.update()
        assert (
            metric(agent, "trainer_stall_seconds_count") == metric(agent, "engine_pause_seconds_count") == 2
        )
        assert (
            0 < metric(agent, "trainer_stall_seconds_sum") < first.seconds["total"] + second.seconds["total"]
        )
        assert metric(agent, "engine_pause_seconds_bucket", le="0.25") == 0
        assert metric(agent, "engine_pause_seconds_bucket", le="+Inf") == 2
        assert metric(agent, "changed_elements_total") == second.changed > 0
        assert metric(agent, "compared_elements_total") == second.elements
        assert metric(agent, "wire_bytes_total", call="publish", mode="full") == first.wire_bytes
        assert metric(agent, "wire_bytes_total", call="update", mode="delta") == updated.wire_bytes
        assert metric(agent, "build_info", version=weightsync.__version__) == 1


def test_the_log_is_json_and_quiet_until_something_is_wrong(capfd):
    def log():
        return [json.loads(line) for line in capfd.readouterr().err.splitlines()]

    trained, served, name = weights(1), weights(0), 'a"\n%v{}'
    with Agent(flags=["--log-level", "info"]) as agent:
        configure([agent], {"default": {}})
        assert [line["message"] for line in log()] == ["serving", "configured"]
        trainer, engine = (
            Publisher(trained, socket=agent.socket),
            Subscriber(served, replica=name, socket=agent.socket),
        )
        for step in range(3):
            nudge(trained, step)
            trainer.publish()
            engine.update()
        assert log() == []

        for _ in range(2):
            bits(served["big"])[3, 3] += 1
            assert engine.update().repaired == 1
        (line,) = log()
        assert line.keys() == {"time", "level", "program", "message", "sync", "rank", "call", "cause"}
        assert (line["level"], line["message"], line["call"]) == ("warning", "repaired an engine", "update")
        assert "big" in line["cause"]
        assert "%v{}" in line["rank"]
