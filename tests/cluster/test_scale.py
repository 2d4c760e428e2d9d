"""Two hundred resources and two thousand pods."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jobs import GATE, condition, leader, resource, series, settled_writes, writes

from testbed.cluster import Cluster, rank_pod
from testbed.waiting import until

RESOURCES, PODS_EACH, NODES = 200, 10, 10


def peak_mib(pod):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pod.pid}/status").read_text())[1]) / 1024


def manifest(number):
    """About the size of a training pod, most of which the operator must not keep."""
    job, place = divmod(number, PODS_EACH)
    role, node = ("trainer", job) if place < 2 else ("rollout", job + 1 + place % 2)
    labels = {
        "job": f"job-{job}",
        "role": role,
        **{f"example.com/label-{n}": f"value-{number}" for n in range(8)},
    }
    env = {f"SETTING_{n}": "x" * 60 for n in range(40)}
    pod = rank_pod(f"pod-{number}", f"node-{node % NODES}", labels, env=env, gate=role == "rollout")
    pod["metadata"]["annotations"] = {"example.com/configuration": "y" * 3000}
    return pod


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_operator_converges_stays_small_and_then_writes_nothing(record_property):
    with Cluster(nodes=NODES, audit=True) as cluster:
        cluster.install()
        first = leader(cluster)
        # The agents and operators run on. Nothing else is started, so that only the operator writes to pods.
        cluster.kubelet.ignore("default")
        start = time.monotonic()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(cluster.api.create, (resource(f"job-{job}") for job in range(RESOURCES))))
            list(pool.map(cluster.api.create, map(manifest, range(RESOURCES * PODS_EACH))))
        created = time.monotonic()

        def converged():
            time.sleep(0.5)
            return series(first, "operator_queue_depth") == [0, 0] and all(
                condition(body, "Ready").get("reason") == "WaitingForTrainer"
                and (body["status"]["trainer"]["pods"], body["status"]["rollouts"][0]["pods"]) == (2, 8)
                for body in cluster.api.find("WeightSync")
            )

        until(converged, "every status", timeout=300)
        record_property("seconds to create", round(created - start, 1))
        record_property("seconds more to converge", round(time.monotonic() - created, 1))
        gates = [condition(pod, GATE).get("reason") for pod in cluster.api.find("Pod", labels="role=rollout")]
        assert gates == ["NotJoined"] * (RESOURCES * 8)
        assert [len(series(agent, "version")) for agent in cluster.agents()] == [
            3 * RESOURCES // NODES
        ] * NODES

        written = settled_writes(cluster)
        time.sleep(5)
        peaks = [peak_mib(first)]

        # The next leader meets it all at once, as lists.
        first.signal(signal.SIGTERM)
        until(lambda: first.restarts, "the leader to stop")
        second = leader(cluster)
        until(
            lambda: series(second, "operator_reconciles_total", result="unchanged") >= [RESOURCES], "a pass"
        )
        until(lambda: series(second, "operator_agents", state="answering") == [NODES], "the agents")
        time.sleep(5)
        peaks.append(peak_mib(second))
        record_property("writes", written)
        record_property("peak MiB", [round(peak, 1) for peak in peaks])
        assert writes(cluster)[written:] == []
        assert max(peaks) < 100
