"""A resource from its creation to its deletion."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from jobs import Job, fetch, leader, series

import weightsync
from harness import MIB, background, same, size, weights
from testbed.api import ApiError
from testbed.tools import ROOT
from testbed.waiting import until


def resident(pod):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pod.pid}/status").read_text())[1]) * 1024


@pytest.mark.sanitized
def test_versions_advance_in_kubectl(cluster, job):
    job.start()
    assert "condition met" in cluster.kubectl("wait", "--for=condition=Ready", f"ws/{job.name}")
    for _ in range(3):
        report = job.step()
    job.expect_version(4)
    header, row = (line.split() for line in cluster.kubectl("get", "weightsync", job.name).splitlines())
    shown = dict(zip(header, row, strict=True))
    assert [shown[column] for column in ("READY", "VERSION", "REPLICAS")] == ["True", "4", "1/1"]

    status = job.status
    assert status["coordinator"] == {"node": "node-0", "address": f"{cluster.agent('node-0').ip}:7410"}
    assert status["trainer"] == {"pods": 1, "ranks": 1, "worldSize": 1}
    assert status["rollouts"] == [{"name": "default", "pods": 1, "joined": 1, "current": 1}]
    assert (status["lastUpdate"]["mode"], status["lastUpdate"]["wireBytes"]) == ("Delta", report.wire_bytes)
    assert (status["lastCheck"]["result"], status["lastCheck"]["replica"]) == ("Passed", "default/a")
    assert (
        job.body["metadata"]["creationTimestamp"]
        <= status["lastUpdate"]["time"]
        <= status["lastCheck"]["time"]
    )
    assert status["hostMemory"]["fullestNode"] == "node-0"
    assert size(job.trained) < status["hostMemory"]["fullestNodeBytes"] < status["hostMemory"]["bytes"]
    conditions = {each["type"]: each["status"] for each in status["conditions"]}
    assert conditions == {
        "Ready": "True",
        "Verified": "True",
        "MemoryPressure": "False",
        "GpuFallback": "False",
        "CopiesDiffer": "False",
        "DetectorFallback": "False",
        "Degraded": "False",
    }
    (owner,) = [each for each in job.body["metadata"]["managedFields"] if each.get("subresource")]
    assert (owner["manager"], owner["operation"]) == ("weightsync-operator", "Update")

    assert sum(series(cluster.agent("node-1"), "transfer_bytes_total", sync=job.sync)) > size(job.trained)
    assert series(cluster.agent("node-2"), "version", sync=job.sync) == []
    reasons = [event["reason"] for event in job.events()]
    assert (reasons.count("CoordinatorChosen"), reasons.count("Ready")) == (1, 1)
    assert [(event["reason"], event["note"]) for event in job.events() if event["type"] != "Normal"] == []


def test_a_changed_spec_takes_effect_between_versions(job):
    job.start()
    since = job.expect("Ready", "True")["lastTransitionTime"]
    modes, done = [], threading.Event()

    def train():
        while not done.wait(0.02):
            modes.append(job.step().mode)

    training = background(train)
    try:
        for mode in ("Full", "Delta"):
            job.change(transfer={"mode": mode})
            until(lambda mode=mode: training.done() or modes[-2:] == [mode.lower()] * 2, f"{mode} updates")
    finally:
        done.set()
    training.result()
    assert re.fullmatch("d*f+d+", "".join(mode[0] for mode in modes))
    assert job.expect("Ready", "True")["lastTransitionTime"] == since


@pytest.fixture
def newer_crd(cluster):
    """It allows a transport that this release does not know."""
    schema = "/properties/".join(["/spec/versions/0/schema/openAPIV3Schema", "spec", "transfer", "transport"])

    def edit(**change):
        patch = json.dumps([{"path": f"{schema}/enum/3", **change}])
        cluster.kubectl("patch", "crd", "weightsyncs.weightsync.io", "--type=json", "-p", patch)

    def takes_it():
        with contextlib.suppress(ApiError), Job(cluster).apply(transfer={"transport": "Beam"}):
            return True

    edit(op="add", value="Beam")
    until(takes_it, "the API server to use the new schema")
    yield
    edit(op="remove")


@pytest.mark.sanitized
def test_a_spec_that_cannot_be_carried_out_stops_nothing(cluster, job, newer_crd):
    job.start()
    job.change(transfer={"transport": "Beam"})
    job.expect("Ready", "False", "SpecRefused", "Beam")
    assert job.step().mode == "delta"
    with Job(cluster).apply(transfer={"transport": "Beam"}) as refused:
        with pytest.raises(weightsync.SpecError, match="Beam"):
            refused.publisher(refused.pod("trainer", "node-0"))
        with Job(cluster) as neighbour:
            neighbour.start()
    job.change(transfer={"transport": "Host"})
    job.expect("Ready", "True")


def test_deletion_frees_memory_everywhere_and_does_not_wait_for_a_dead_agent(cluster, job):
    job.trained, job.served = weights(1, rows=16384), weights(0, rows=16384)
    job.start()
    live, frozen = cluster.agent("node-0"), cluster.agent("node-1")
    before = resident(live)
    frozen.signal(signal.SIGSTOP)
    try:
        cluster.kubectl("delete", "weightsync", job.name, "--timeout=5s")
        until(lambda: not series(live, "host_memory_bytes", sync=job.sync), "the sync to end", timeout=4)
        until(lambda: resident(live) < before - size(job.trained) + 4 * MIB, "the store to be unmapped")
    finally:
        frozen.signal(signal.SIGCONT)
    until(lambda: job.sync not in fetch(frozen), "the other agent to be told")
    until(lambda: "weightsync-window" not in Path(f"/proc/{frozen.pid}/maps").read_text(), "its window to go")
    job.expect_gate(job.engine_pod, "False", "NotSelected")
    with pytest.raises(weightsync.SpecError, match="no such WeightSync"):
        job.engine.update()


def test_a_resource_made_again_under_its_name_starts_afresh(cluster, job):
    job.start()
    job.step()
    job.close()
    with Job(cluster, job.name) as again:
        assert again.start().step().version == 2


def test_an_engine_is_not_current_for_a_new_resource_by_what_it_took_from_the_old(cluster, job):
    job.start()
    job.delete("WeightSync", job.name)
    until(lambda: job.sync not in fetch(cluster.agent("node-1")), "the sync to be deleted")
    job.apply()
    job.expect_gate(job.engine_pod, "False", "NoVersion")
    job.publish()
    job.expect("Ready", "False")
    job.engine.update()
    job.expect("Ready", "True")


def test_the_last_version_outlasts_the_trainers_pod(cluster, job):
    job.apply()
    engine_pod = job.pod("rollout", "node-1")
    job.engine = job.subscriber(engine_pod)
    trainer_pod = job.pod("trainer", "node-0")
    job.trainer = job.publisher(trainer_pod)
    job.step()
    job.trainer.close()
    job.delete("Pod", trainer_pod.name)
    job.expect("Degraded", "True", "NoTrainerPods")
    assert job.status["coordinator"]["node"] == "node-1"
    late = weights(0)
    with job.subscriber(engine_pod, late) as joiner:
        assert joiner.update().version == 1
    assert same(late, job.trained)

    # Once a trainer elsewhere has taken over, the old node is let go, and the coordinator stays put.
    job.trainer = job.publisher(job.pod("trainer", "node-2"))
    job.step()
    until(lambda: job.sync not in fetch(cluster.agent("node-0")), "the old node to be let go")
    job.expect("Degraded", "False", "Healthy")
    assert job.status["coordinator"]["node"] == "node-1"


@pytest.mark.sanitized
def test_the_readiness_gate_follows_the_replica(cluster, job):
    job.apply(groups=[{"staleAfter": "2s"}])
    pod = job.pod("rollout", "node-1", gate=True)
    job.expect_gate(pod, "False", "NotJoined")
    job.engine, job.trainer = job.subscriber(pod), job.publisher(job.pod("trainer", "node-0"))
    job.expect_gate(pod, "False", "NoVersion")
    job.step()
    since = job.expect_gate(pod, "True")["lastTransitionTime"]
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{pod.name}")
    job.expect_version(job.step().version)
    assert job.expect_gate(pod, "True")["lastTransitionTime"] == since

    job.publish()
    job.expect_gate(pod, "False", "Stale")
    job.expect("Ready", "False", "ReplicasBehind")
    cluster.kubectl("wait", "--for=condition=Ready=False", f"pod/{pod.name}")
    job.engine.update()
    job.expect_gate(pod, "True")
    job.engine.close()
    job.expect_gate(pod, "False", "NotJoined")


def test_the_manual_lists_exactly_the_operators_metrics_flags_and_reasons(cluster):
    manual = (ROOT / "docs" / "operator.md").read_text()
    served = set(re.findall(r"^# TYPE (\w+)", fetch(leader(cluster)), re.MULTILINE))
    metrics = (ROOT / "docs" / "monitoring.md").read_text().split("### Of the operator")[1]
    assert served == set(re.findall(r"^\| `(weightsync_\w+)`", metrics, re.MULTILINE))
    binary = os.environ.get("WEIGHTSYNC_OPERATOR", ROOT / "build/bin/weightsync-operator")
    flags = re.findall(r"^  (--[a-z-]+) [A-Z]", subprocess.check_output([binary, "--help"], text=True), re.M)
    assert set(flags) == set(re.findall(r"^\| `(--[a-z-]+)`", manual, re.MULTILINE))
    reasons = set(re.findall(r'\{"([A-Z]\w+)",', (ROOT / "operator/reconcile/obstacles.cc").read_text()))
    assert reasons == set(
        re.findall(r"^\| `([A-Z]\w+)` \|", manual.split("### Reasons")[1].split("\n#")[0], re.M)
    )
