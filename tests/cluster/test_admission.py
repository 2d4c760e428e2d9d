"""Who may join a sync, and who may talk to an agent."""

import base64
import os
import subprocess
from concurrent.futures import wait

import pytest
from jobs import Job, as_pod, leader, series

import weightsync
from harness import background, weights
from testbed.certificates import Authority
from testbed.release import NAMESPACE
from testbed.waiting import until
from weightsync.cluster import agent_binary

pytestmark = pytest.mark.sanitized


@pytest.fixture(scope="module")
def running(cluster):
    with Job(cluster) as job:
        yield job.start(groups=[{}, {"name": "judges", "minReplicas": 0}])
        job.step()


def refusal(join):
    with pytest.raises(weightsync.SpecError) as raised:
        join()
    return str(raised.value)


def test_a_pod_of_another_namespace_is_refused(running):
    stranger = running.pod("rollout", "node-1", namespace="other")
    with as_pod(stranger):
        message = refusal(lambda: weightsync.Subscriber(weights(0), running.sync))
    assert f"pod other/{stranger.name} may not join" in message
    assert "admits only pods of its own namespace" in message
    message = refusal(lambda: running.subscriber(stranger))
    assert f'"other/{running.name}": its namespace has no such WeightSync' in message
    assert running.sync not in message


def test_a_pod_takes_only_the_roles_that_the_selectors_give_it(cluster, running):
    unselected, judge = running.pod("bystander", "node-1"), running.pod("judges", "node-1")
    before = sum(series(cluster.agent("node-1"), "refused_ranks_total", reason="role"))
    attempts = []
    for pod, join, cause in [
        (unselected, weightsync.Subscriber, "no selector of it matches the pod"),
        (judge, weightsync.Publisher, 'as the trainer: the selectors match it only for group "judges"'),
        (judge, lambda *given: weightsync.Subscriber(*given, group="default"), 'as group "default"'),
        (
            running.trainer_pod,
            weightsync.Subscriber,
            "as a replica: the selectors match it only for the trainer",
        ),
        (judge, lambda state, _: weightsync.Subscriber(state), f'It may join "{running.sync}"'),
    ]:
        # Each refusal waits a moment for the operator, so they are made side by side.
        with as_pod(pod):
            attempts.append(
                (background(refusal, lambda join=join: join(weights(0, rows=1), running.name)), cause)
            )
            wait([attempts[-1][0]], timeout=0.5)
    for attempt, cause in attempts:
        assert cause in attempt.result()
    assert sum(series(cluster.agent("node-1"), "refused_ranks_total", reason="role")) == before + 4
    with running.subscriber(judge, weights(0)) as admitted:
        assert admitted.group == "judges"


def test_a_bad_token_is_refused(cluster, running, tmp_path):
    pod = running.engine_pod
    stored = cluster.api.get("Pod", pod.name)
    good = cluster.api.token(stored)
    gone = cluster.api.create(running.manifest("rollout", "node-1"))
    orphan = cluster.api.token(gone)
    running.delete("Pod", gone["metadata"]["name"])
    header, claims, signature = good.split(".")
    for token, cause in [
        (b"", "the client sent no token"),
        (b"\xff\x00 nonsense", "token is not valid"),
        (f"{header}.{claims}.{signature[::-1]}".encode(), "token is not valid"),
        (cluster.api.token(stored, audience=None).encode(), "audiences"),
        (cluster.api.token(stored, audience="vault").encode(), "audiences"),
        (orphan.encode(), "token is not valid"),
        (
            cluster.kubectl("create", "token", "default", "--audience=weightsync").encode(),
            "not bound to a pod",
        ),
        (
            cluster.api.token(cluster.api.get("Pod", running.trainer_pod.name)).encode(),
            "names node node-0, and this is the agent of node node-1",
        ),
        (b"x" * 100_000, "is not a token"),
    ]:
        (tmp_path / "token").write_bytes(token)
        with as_pod(pod, tmp_path / "token"):
            assert cause in refusal(lambda: weightsync.Subscriber(weights(0, rows=1), running.name))
    with as_pod(pod, tmp_path / "absent"):
        assert "cannot read the pod's token" in refusal(
            lambda: weightsync.Subscriber(weights(0), running.name)
        )
    (tmp_path / "token").write_text(good + "\n")
    with as_pod(pod, tmp_path / "token"), weightsync.Subscriber(weights(0), running.name) as admitted:
        assert admitted.update().version >= 1


def test_any_user_can_open_the_socket(running):
    assert os.stat(running.engine_pod.env["WEIGHTSYNC_SOCKET"]).st_mode & 0o777 == 0o666


def test_a_pod_that_loses_its_label_loses_its_role(cluster, job):
    job.start()
    waiting = background(job.engine.update, min_version=9)
    cluster.kubectl("label", "pod", job.engine_pod.name, "role-")
    assert "no selector of it matches" in str(waiting.exception(timeout=15))
    job.expect_gate(job.engine_pod, "False", "NotSelected")
    job.expect("Ready", "False", "NoRolloutPods")
    cluster.kubectl("label", "pod", job.engine_pod.name, "role=rollout")
    assert job.engine.update().version == 1


def configure(agent, *flags):
    command = [agent_binary(), "configure", "--agents", f"{agent.ip}:7410", *flags]
    result = subprocess.run(command, input="{}", capture_output=True, text=True, check=False)
    assert result.returncode == 1
    return result.stderr


def test_a_peer_without_the_charts_certificate_is_refused(cluster, running, tmp_path):
    agent = cluster.agent("node-0")
    assert "--tls-dir" in configure(agent)
    foreign = Authority(tmp_path / "ca").issue(tmp_path / "tls", "DNS:weightsync-operator")
    with (foreign / "ca.crt").open("a") as trusted:
        trusted.write(agent.path("/etc/weightsync/tls/ca.crt").read_text())
    assert "authority" in configure(agent, "--tls-dir", foreign)
    until(lambda: "certificate verify failed" in agent.logs(), "the agent to log the reason")


def test_certificates_are_rotated_without_a_restart(cluster, running, tmp_path):
    pods = [*cluster.agents(), *cluster.operators()]
    pids = [pod.pid for pod in pods]
    old = cluster.agent("node-0").path("/etc/weightsync/tls/ca.crt").read_bytes()
    expiries = [series(pod, "certificate_expiry_timestamp_seconds") for pod in pods]
    authority = Authority(tmp_path / "ca")
    for part in ("agent", "operator"):
        folder = authority.issue(tmp_path / part, f"DNS:weightsync-{part}")
        data = {path.name: base64.b64encode(path.read_bytes()).decode() for path in folder.iterdir()}
        cluster.api.patch("Secret", f"weightsync-{part}-generated", {"data": data}, NAMESPACE)
    for pod, before in zip(pods, expiries, strict=True):
        pod.refresh_volumes()
        assert pod.path("/etc/weightsync/tls/ca.crt").read_bytes() != old
        assert series(pod, "certificate_expiry_timestamp_seconds") < before
    running.step()
    assert [pod.pid for pod in pods] == pids

    # This agent now knows only the new authority, so the others reach it only if they have reloaded too.
    agent = cluster.agent("node-2")
    starts = agent.logs().count('"message":"serving"')
    agent.restart()
    until(lambda: agent.logs().count('"message":"serving"') > starts, "the agent")
    with Job(cluster) as job:
        until(lambda: series(leader(cluster), "operator_agents", state="answering") == [3], "the agents")
        cluster.wait_for_release()
        job.start(trainer="node-2", rollout="node-0")
