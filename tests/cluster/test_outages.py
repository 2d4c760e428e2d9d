"""Updates go on while parts of the control plane are down, and it catches up afterwards."""

import json
import signal
import time

import pytest
from jobs import Job, fetch, leader, series, settled_writes, writes

import weightsync
from harness import part, same, together, weights
from testbed.release import NAMESPACE
from testbed.waiting import until


def state_folder(agent):
    return agent.path("/var/lib/weightsync")


def lease(cluster):
    return cluster.api.get("Lease", "weightsync-operator", NAMESPACE)["spec"]


@pytest.mark.sanitized
def test_a_standby_takes_over_from_a_killed_leader_and_writes_nothing(cluster, job):
    job.start()
    job.expect_version(1)
    job.expect_event("Ready")
    written = settled_writes(cluster)
    first, before, status = leader(cluster), lease(cluster), job.status
    first.kill(hold=True)
    try:
        second = leader(cluster, but=first)
        after = lease(cluster)
        assert (after["holderIdentity"], after["leaseTransitions"]) == (
            second.name,
            before["leaseTransitions"] + 1,
        )
        until(lambda: series(second, "operator_agents", state="answering") == [3], "the agents")
        time.sleep(1.5)
        assert (job.status, writes(cluster)[written:]) == (status, [])
        job.expect_version(job.step().version)
    finally:
        first.release()
    cluster.wait_for_release()


def test_a_leader_that_is_asked_to_stop_hands_over_at_once(cluster):
    first, before = leader(cluster), lease(cluster)

    def released():
        # Restarted, it may win the Lease back between two looks. That is a transition only after a release.
        now = lease(cluster)
        return now["holderIdentity"] != first.name or now["leaseTransitions"] > before["leaseTransitions"]

    first.signal(signal.SIGTERM)
    until(released, "the Lease to be released", timeout=2)
    cluster.wait_for_release()


@pytest.mark.sanitized
def test_a_frozen_leader_is_outranked_and_steps_down_when_it_wakes(cluster, job):
    def generation():
        return json.loads((state_folder(cluster.agent("node-0")) / "state.json").read_text())["generation"]

    first, before = leader(cluster), generation()
    first.signal(signal.SIGSTOP)
    try:
        until(lambda: lease(cluster)["holderIdentity"] != first.name, "a takeover")
        job.start()
        assert generation() > before + 500_000  # Far more than the old leader could count up to.
    finally:
        first.signal(signal.SIGCONT)
    until(lambda: series(first, "operator_leader") == [0], "the old leader to step down")
    assert job.step().mode == "delta"
    cluster.wait_for_release()


def test_updates_go_on_without_an_operator(cluster, job):
    job.start()
    operators, agent = cluster.operators(), cluster.agent("node-1")
    with Job(cluster) as doomed:
        doomed.start()
        for operator in operators:
            operator.kill(hold=True)
    try:
        assert job.step().mode == "delta"
        restarts = agent.restarts
        agent.kill()
        until(lambda: agent.restarts > restarts and series(agent, "version", sync=job.sync), "the agent")
        assert job.engine.update().version == 2  # It has joined again, by the saved roles.
        version = job.step().version
        assert job.status["version"] == 1
    finally:
        for operator in operators:
            operator.release()
    job.expect_version(version)
    until(lambda: doomed.sync not in fetch(agent), "what was deleted meanwhile to be freed")
    cluster.wait_for_release()


@pytest.mark.sanitized
def test_updates_go_on_without_the_api_server(cluster, job):
    job.start()
    reviewed = time.monotonic()
    unseen = job.pod("rollout", "node-1")
    operators = cluster.operators()
    pids = [operator.pid for operator in operators]
    cluster.stop_api_server()
    try:
        until(lambda: [series(each, "operator_leader") for each in operators] == [[0], [0]], "no leader")
        for _ in range(3):
            version = job.step().version
        with pytest.raises(
            weightsync.Unavailable, match=r"token reviewed: the API server .* cannot be reached"
        ):
            job.subscriber(unseen, weights(0))
        time.sleep(max(0, reviewed + 10.5 - time.monotonic()))  # The agent asks again after ten seconds.
        with job.subscriber(job.engine_pod, late := weights(0)) as known:
            assert (known.update().version, same(late, job.trained)) == (version, True)
    finally:
        cluster.start_api_server()
    job.expect_version(version)
    assert [operator.pid for operator in operators] == pids
    cluster.wait_for_release()


@pytest.mark.sanitized
def test_a_dead_coordinator_is_replaced_and_versions_still_rise(cluster, job):
    job.apply()
    first = job.pod("rollout", "node-2")
    until(lambda: job.status.get("coordinator"), "a coordinator")
    job.trainer = job.publisher(job.pod("trainer", "node-0"))
    engine_pod = job.pod("rollout", "node-1", gate=True)
    job.engine = job.subscriber(engine_pod)
    job.delete("Pod", first.name)
    job.expect_version(job.step().version)
    since = job.expect_gate(engine_pod, "True")["lastTransitionTime"]
    assert job.status["coordinator"]["node"] == "node-2"

    dead = cluster.agent("node-2")
    dead.kill(hold=True)
    try:
        job.expect("Ready", "False", "AgentUnreachable", "node-2 (the coordinator)")
        job.expect("Ready", "True")  # The trainer's node still has the version.
        assert (job.status["coordinator"]["node"], job.status["version"]) == ("node-0", 1)
        assert job.expect_event("CoordinatorMoved")["type"] == "Warning"
        assert job.step().version == 2  # Neither rank had to join again.
        job.expect("Ready", "True")
        assert job.expect_gate(engine_pod, "True")["lastTransitionTime"] == since
    finally:
        dead.release()
    until(lambda: series(leader(cluster), "operator_agents", state="silent") == [0], "the agent to return")
    until(lambda: job.sync not in fetch(dead), "the old coordinator to be told")
    assert job.status["coordinator"]["node"] == "node-0"


def test_a_run_goes_on_through_an_upgrade_that_replaces_every_pod(cluster, values, job):
    job.start()
    before = {pod.name for pod in cluster.agents() + cluster.operators()}
    rolled = {"podAnnotations": {"rolled": job.name}}
    cluster.install({**values, "agent": rolled, "operator": {**values["operator"], **rolled}})
    assert before.isdisjoint(pod.name for pod in cluster.agents())
    # The engine has made no call, and must not have been taken out of its Service.
    job.expect("Ready", "False", "WaitingForPublish")
    job.expect_gate(job.engine_pod, "True")
    report = job.step()
    assert report.version > 1
    job.expect_version(report.version)
    job.expect("Ready", "True")
    assert job.status["coordinator"] == {"node": "node-0", "address": f"{cluster.agent('node-0').ip}:7410"}
    assert job.step().mode == "delta"


def test_an_idle_replica_on_two_nodes_stays_in_service_while_one_agent_restarts(cluster, job):
    job.apply(groups=[{"staleAfter": "1s"}])
    pods = [job.pod("rollout", node, gate=True) for node in ("node-1", "node-2")]
    job.trainer = job.publisher(job.pod("trainer", "node-0"))
    ranks = [
        job.subscriber(pod, part(job.served, rank, 2), replica="tp", rank=rank, world_size=2)
        for rank, pod in enumerate(pods)
    ]
    until(lambda: job.status["trainer"].get("ranks"), "the trainer")
    job.publish()
    together(*(rank.update for rank in ranks))
    opened = [job.expect_gate(pod, "True")["lastTransitionTime"] for pod in pods]
    agent = cluster.agent("node-2" if job.status["coordinator"]["node"] != "node-2" else "node-1")
    agent.kill(hold=True)
    until(lambda: job.status.get("replicas") == "0/0", "the rank to be missed")
    agent.release()
    job.expect_version(1)
    time.sleep(2)  # Past staleAfter.
    job.expect("Degraded", "False")
    assert [job.expect_gate(pod, "True")["lastTransitionTime"] for pod in pods] == opened


def test_an_agent_that_cannot_save_its_state_still_takes_its_configuration(cluster, job):
    (blocker := state_folder(cluster.agent("node-0")) / "state.json.new").mkdir()
    try:
        job.start()
    finally:
        blocker.rmdir()
    assert "cannot write" in cluster.agent("node-0").logs()
