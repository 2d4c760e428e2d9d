"""One job, whose `restricted` pods have the label alone, through what befalls a cluster."""

import json
import re

import pytest
from workloads import SLOWLY, Agent, Workload, example, restarts, with_the_label_alone

from testbed.guest import roce
from testbed.waiting import until


@pytest.fixture(scope="module")
def job(cluster):
    cluster.install()
    with Workload(cluster, with_the_label_alone(example("disaggregated"))) as job:
        job.trains_on()
        yield job


def test_deltas_cross_the_pod_network(cluster, job):
    assert job.node("trainer") is not job.node("rollout")
    receiver = Agent(cluster, job.node("rollout"))
    assert receiver.metric("transfer_bytes_total", direction="received", mode="delta", transport="host") > 0
    job.expect("Verified", "True")


def test_status_names_nodes_and_pods(cluster, job):
    shown = job.run("rollout", "weightsync", "status")
    for pod in job.pods():
        assert re.search(rf"{pod['metadata']['name']}.* {pod['spec']['nodeName']}\b", shown), shown
    assert not re.search(r"\d+\.\d+\.\d+\.\d+", shown), shown


def test_the_agent_is_the_last_to_be_killed_and_has_room_for_nccl(cluster, job):
    agent = Agent(cluster, cluster.nodes[0])
    assert agent.proc("oom_score_adj") == "-997"
    size = cluster.nodes[0].guest.run(
        ["stat", "--file-system", "--format=%b %S", f"/proc/{agent.pid}/root/dev/shm"]
    )
    blocks, block_bytes = map(int, size.split())
    assert blocks * block_bytes > 1 << 30


def test_the_image_loads_libfabric_and_nccl(cluster, job):
    agent = Agent(cluster, cluster.nodes[0])
    assert re.search(r"libfabric +1\.\d+", agent.run("weightsync-agent", "doctor"))
    # Without a GPU the agent does not look for NCCL, so the loader is asked.
    listed = agent.run("/lib64/ld-linux-x86-64.so.2", "--list", "/usr/lib/x86_64-linux-gnu/libnccl.so.2")
    assert "libstdc++" in listed
    assert "not found" not in listed


def test_it_trains_on_through_an_upgrade_that_gives_gpu_nodes_a_runtime(cluster, job):
    pods, (gpu_node, cpu_node) = job.restarts(), cluster.nodes
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.kubectl("apply", "-f", "-", input=json.dumps({**runtime, "metadata": {"name": "nvidia"}}))
    cluster.kubectl("label", "node", gpu_node.name, "nvidia.com/gpu.present=true", "--overwrite")
    before = {Agent(cluster, node).name for node in cluster.nodes}
    pool = {"nodeLabel": "nvidia.com/gpu.present", "runtimeClassName": "nvidia"}
    cluster.install({"agent": {"pools": {"gpu": pool}}})
    job.trains_on()
    on_gpu, on_cpu = Agent(cluster, gpu_node), Agent(cluster, cpu_node)
    assert before.isdisjoint({on_gpu.name, on_cpu.name})
    assert [agent.pod["spec"].get("runtimeClassName") for agent in (on_gpu, on_cpu)] == ["nvidia", None]
    assert job.restarts() == pods


@pytest.mark.parametrize("role", ["rollout", "trainer"])
def test_it_trains_on_through_a_killed_agent(cluster, job, role):
    pods, node = job.restarts(), job.node(role)
    killed = Agent(cluster, node)
    node.guest.run(["busybox", "kill", "-KILL", killed.pid])
    name, namespace = killed.name, killed.pod["metadata"]["namespace"]
    until(
        lambda: restarts(cluster.api.get("Pod", name, namespace)) > restarts(killed.pod),
        "a restart",
        **SLOWLY,
    )
    job.trains_on()
    assert job.restarts() == pods
    assert "local()" not in job.logs()


@pytest.mark.parametrize(("role", "other"), [("rollout", "trainer"), ("trainer", "rollout")])
def test_it_trains_on_through_a_reboot(cluster, job, role, other):
    spared = [restarts(pod) for pod in job.pods(other)]
    cluster.reboot(job.node(role))
    job.trains_on()
    assert [restarts(pod) for pod in job.pods(other)] == spared
    cluster.wait_for_release()


def test_it_syncs_over_soft_roce_from_inside_the_agents_pods(cluster, job):
    """Soft-RoCE serves only the node's own network, and there is no device plug-in to pass the device in."""
    for node in cluster.nodes:
        roce.enable(node.guest)
    cluster.install({"agent": {"hostNetwork": True, "privileged": True, "trustedFabric": True}})
    job.trains_on()
    node = job.node("rollout")
    receiver = Agent(cluster, node)

    def received():
        by = {
            way: receiver.metric("transfer_bytes_total", direction="received", transport=way)
            for way in ("rdma", "host")
        }
        return by | {"packets": roce.received_packets(node.guest)}

    before = received()
    job.trains_on()
    after = received()
    assert after["rdma"] > before["rdma"]
    assert after["packets"] > before["packets"]
    assert after["host"] == before["host"]
