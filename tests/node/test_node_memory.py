"""The agent under a real cgroup, and on a node that others fill."""

import re

import pytest
from workloads import MIB, SLOWLY, Agent, Workload, example, oom_kills, restarts, with_the_label_alone

from testbed.waiting import until

MODEL = 128 * MIB
TASK = f"""
import ctypes, zlib
import torch

weights = {{"w": torch.ones({MODEL // 2048}, 1024, dtype=torch.bfloat16)}}

def checksum():
    return zlib.crc32((ctypes.c_char * {MODEL}).from_address(weights["w"].data_ptr()))
"""
TRAINER = """
import itertools, time
import task, weightsync

with weightsync.Publisher(task.weights) as publisher:
    for step in itertools.count():
        task.weights["w"][::7, step % 1024] += 1
        try:
            version = publisher.publish(step).version
            print("published", version, task.checksum())
            publisher.wait(version)
        except (weightsync.Unavailable, weightsync.Timeout) as error:
            print(error)
        time.sleep(2)
"""
ENGINE = """
import time
import task, weightsync

version = 0
with weightsync.Subscriber(task.weights) as subscriber:
    while True:
        try:
            report = subscriber.update(min_version=version + 1)
        except (weightsync.Unavailable, weightsync.Timeout) as error:
            print(error)
            time.sleep(1)
            continue
        version = report.version
        audit = report.audit and report.audit.result
        print("updated", version, task.checksum(), report.mode, audit, report.reason)
"""


@pytest.fixture(scope="module")
def job(cluster):
    cluster.install()
    resource, programs, _, engines = bodies = with_the_label_alone(example("disaggregated"))
    programs["data"] = {"task.py": TASK, "trainer.py": TRAINER, "engine.py": ENGINE}
    engines["spec"]["replicas"] = resource["spec"]["rollouts"][0]["minReplicas"] = 1
    with Workload(cluster, bodies) as job:
        next_update(job, "delta")
        yield job


def next_update(job, mode, audit=r"\w+"):
    """The reason of an update that is yet to come, having compared its bytes with the trainer's."""
    after = job.version

    def find():
        logs = job.logs()
        published = dict(re.findall(r"^published (\d+) (\d+)$", logs, re.MULTILINE))
        updates = re.findall(rf"^updated (\d+) (\d+) {mode} {audit} (.*)$", logs, re.MULTILINE)
        assert all(published.get(version, checksum) == checksum for version, checksum, _ in updates)
        return [reason for version, _, reason in updates if int(version) > after and version in published]

    return until(find, f"a {mode} update", **SLOWLY)[0]


def audit(job, **checker):
    job.cluster.api.patch("WeightSync", job.name, {"spec": {"checker": checker}})


def limited_to(limit):
    return {
        "agent": {
            "resources": {"requests": {"memory": limit}, "limits": {"memory": limit}},
            "memoryHeadroom": 0,
        }
    }


def test_the_agent_gives_its_copy_up_when_others_fill_the_node(cluster, job):
    node, pods = job.node("trainer"), job.restarts()
    agent = Agent(cluster, node)
    assert agent.metric("host_memory_bytes", tag="store") >= MODEL
    meminfo = dict(re.findall(r"(\w+): +(\d+)", node.guest.run(["cat", "/proc/meminfo"])))
    allocatable = cluster.api.get("Node", node.name)["status"]["allocatable"]["memory"].removesuffix("Ki")
    room = (int(meminfo["MemAvailable"]) - int(meminfo["MemTotal"]) + int(allocatable)) * 1024
    node.guest.shell("mount --mkdir -t tmpfs -o size=100% hog /run/hog")
    node.guest.shell(f"busybox fallocate -l {room - 100 * MIB} /run/hog/file")
    try:
        job.expect("MemoryPressure", "True", rf"on node {node.name}, .* of .* available")
        until(
            lambda: int(agent.cgroup("memory.current")) < MODEL, "the agent's memory to come free", **SLOWLY
        )
    finally:
        node.guest.run(["umount", "/run/hog"])
    next_update(job, "delta")
    assert oom_kills(node) == 0
    assert job.restarts() == pods


def test_a_limit_too_small_for_a_snapshot_slows_the_sync_and_kills_nothing(cluster, job):
    cluster.install(limited_to(MODEL))
    agents = [Agent(cluster, node) for node in cluster.nodes]
    assert [agent.cgroup("memory.max") for agent in agents] == [str(MODEL)] * 2
    cause = r"the headroom in the agent's cgroup, which uses .* of 128\.0 MiB"
    next_update(job, "full")
    job.expect("MemoryPressure", "True", cause)
    audit(job, audit="Periodic", auditEvery=1)
    assert re.search(cause, next_update(job, "full", audit="skipped"))
    audit(job, audit="Never")
    job.expect("Ready", "True")
    for node, agent in zip(cluster.nodes, agents, strict=True):
        assert oom_kills(node) == 0
        assert restarts(Agent(cluster, node).pod) == restarts(agent.pod) == 0


def test_a_passed_audit_gives_its_memory_back_to_the_cgroup(cluster, job):
    cluster.install(limited_to(8 * MODEL))
    next_update(job, "delta")
    agent = Agent(cluster, job.node("rollout"))
    before = int(agent.cgroup("memory.current"))
    assert int(agent.cgroup("memory.peak")) < before + MODEL * 0.9

    assert "passed" in job.run("rollout", "weightsync", "check")
    assert int(agent.cgroup("memory.peak")) > before + MODEL * 0.9
    until(
        lambda: int(agent.cgroup("memory.current")) < before + MODEL / 8,
        "the snapshot's pages to go",
        pause=1,
    )
    assert agent.metric("host_memory_bytes", tag="checker") == 0
