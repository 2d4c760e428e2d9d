"""Every state in which nothing progresses is explained."""

import pytest
import torch
from jobs import Job, as_pod

import weightsync
from harness import bits, part, together, weights
from testbed.waiting import until
from weightsync import cli
from weightsync._rank.window import Window

pytestmark = pytest.mark.sanitized


def test_each_step_towards_ready_says_what_is_missing(cluster, job):
    job.apply(groups=[{"name": "actors", "minReplicas": 2}])
    job.expect("Ready", "False", "NoTrainerPods", "matches spec.trainer.selector")
    job.expect("Verified", "Unknown", "NotChecked")
    trainer_pod = job.pod("trainer", "node-0")
    job.expect("Ready", "False", "NoRolloutPods", 'group "actors"')

    pending = job.manifest("actors", "")
    pending["spec"]["nodeSelector"] = {"absent": "label"}
    cluster.api.create(pending)
    job.expect("Ready", "False", "PodsNotScheduled", pending["metadata"]["name"])
    job.delete("Pod", pending["metadata"]["name"])

    bare = cluster.api.create(job.manifest("actors", "node-without-agent"))
    job.expect("Ready", "False", "NoAgent", "node-without-agent")
    job.delete("Pod", bare["metadata"]["name"])

    pod = job.pod("actors", "node-1")
    job.expect("Ready", "False", "WaitingForTrainer", "no rank of the trainer has joined")
    ranks = [job.publisher(trainer_pod, part(job.trained, 0, 2), rank=0, world_size=2)]
    job.expect("Ready", "False", "WaitingForTrainer", "rank 1 of the trainer did not join")
    ranks.append(job.publisher(trainer_pod, part(job.trained, 1, 2), rank=1, world_size=2))
    engines = [job.subscriber(pod, replica="a")]
    job.expect("Ready", "False", "WaitingForReplicas", "needs 2 replicas, and has 1")
    with pytest.raises(weightsync.SpecError):
        job.subscriber(pod, weights(0), rank=0, world_size=2)
    job.expect(
        "Ready",
        "False",
        "WaitingForReplicas",
        "on node node-1 was refused: a replica of 2 ranks needs a name",
    )

    with job.subscriber(pod, {**weights(0), "extra": weights(0)["small"]}, replica="b"):
        job.expect("Ready", "False", "LayoutRefused", "extra")
    engines.append(job.subscriber(pod, weights(0), replica="b"))
    job.expect("Ready", "False", "WaitingForPublish")
    together(lambda: ranks[0].publish(1), lambda: ranks[1].publish(2))
    job.expect("Ready", "False", "PublishFailed", "rank 0 published step 1, and rank 1 published step 2")
    together(*(rank.publish for rank in ranks))
    engines[0].update()
    job.expect("Ready", "False", "ReplicasBehind", f'taken by "actors/b" (pod {pod.name} on node-1).')
    engines[1].update()
    job.expect("Ready", "True")
    job.expect("Degraded", "False", "Healthy")
    assert job.expect_event("NoAgent")["type"] == "Warning"


def test_a_repair_and_a_failed_verification_are_reported(job):
    job.start()
    bits(job.served["small"])[7] ^= 1
    assert job.engine.update().repaired == 1
    job.expect("Verified", "True", "Repaired", "small")
    assert "default/a" in job.expect_event("Repaired")["note"]

    job.change(checker={"onFailure": "Halt"})
    bits(job.served["small"])[7] ^= 1
    with pytest.raises(weightsync.CheckError):
        job.engine.update()
    job.expect("Ready", "False", "UpdateFailed", "onFailure is Halt")
    job.expect_gate(job.engine_pod, "False", "NoVersion")
    job.engine.close()
    job.expect("Ready", "False", "WaitingForReplicas")
    job.expect("Verified", "False", "Failed", "small")
    assert job.expect_event("VerificationFailed")["type"] == "Warning"

    job.engine = job.subscriber(job.engine_pod)
    job.step()
    job.expect("Verified", "True", "Passed")


def test_audits_are_reported_and_a_pod_may_ask_for_one(job, capfd):
    job.start(checker={"audit": "Startup"})
    assert "layout is unproven" in job.expect_event("AuditUnproven")["note"]
    assert job.status["lastAudit"]["result"] == "Unproven"

    with as_pod(job.pod("bystander", "node-0")):
        assert cli.main(["check", "--sync", job.name]) == 2
    assert "may not join" in capfd.readouterr().err
    with as_pod(job.trainer_pod):
        assert cli.main(["check", "--sync", job.name, "--timeout", "1"]) == 1
    assert job.engine.update().audit.result == "passed"
    assert job.expect_event("AuditPassed")["type"] == "Normal"

    square = {"w": torch.randn(8, 8)}
    job.engine.close()
    job.engine = job.subscriber(job.engine_pod, {"w": square["w"].clone().T}, replica="b")
    job.publisher(job.trainer_pod, square).publish(0)
    with pytest.raises(weightsync.CheckError):
        job.engine.update()
    assert "w: transposed" in job.expect_event("AuditFailed")["note"]
    job.expect("Verified", "False", "Failed", "transposed")
    assert job.status["lastAudit"]["replica"] == "default/b"


def test_memory_pressure_comes_and_goes(cluster):
    with Job(cluster) as job:
        job.trained, job.served = weights(1, rows=4096), weights(0, rows=4096)
        job.start()
        job.change(hostMemory={"limit": "3Mi"})
        with pytest.raises(weightsync.BudgetError):
            job.subscriber(job.engine_pod, weights(0, rows=4096))
        job.expect("MemoryPressure", "True", "GrantRefused", "on node node-1")
        assert "spec.hostMemory.limit" in job.expect_event("MemoryPressure")["note"]
        job.change(hostMemory={"limit": "1Gi"})
        job.expect("MemoryPressure", "False")
        until(lambda: job.status["hostMemory"]["limitBytes"] == 1 << 30, "the new limit")


def test_a_rank_on_a_gpu_that_it_cannot_run_kernels_on_is_named(job, monkeypatch):
    job.start()
    with monkeypatch.context() as patch:
        patch.setattr(
            Window, "announce", lambda _, table, call: setattr(call, "executor_failure", "no driver here.")
        )
        assert "no driver here." in job.step().reason
        job.expect("GpuFallback", "True", "ThroughHost", "no driver here.")
        assert "torch copies" in job.expect_event("GpuFallback")["note"]
        job.expect("Ready", "True")
    job.step()
    job.expect("GpuFallback", "False")


def test_copies_that_differ_are_a_condition_and_no_obstacle(job):
    job.apply()
    pod, copies = job.pod("trainer", "node-0"), [weights(1, rows=4), weights(1, rows=4)]
    copies[1]["small"] += 1
    ranks = [job.publisher(pod, copy, rank=rank, world_size=2) for rank, copy in enumerate(copies)]
    engine = job.subscriber(job.pod("rollout", "node-0"), weights(0, rows=4))
    together(*(rank.publish for rank in ranks))
    engine.update()
    job.expect("CopiesDiffer", "True", "LowestRankSent", "copy of small")
    job.expect("Ready", "True")
    job.expect("Degraded", "False")
    assert job.expect_event("CopiesDiffer")["type"] == "Normal"
    copies[1]["small"].copy_(copies[0]["small"])
    together(*(rank.publish for rank in ranks))
    job.expect("CopiesDiffer", "False")


def test_a_detector_that_keeps_falling_back_is_a_condition_and_no_obstacle(job):
    job.apply(transfer={"detector": "AdamW"})
    job.trainer = job.publisher(job.pod("trainer", "node-0"), optimizer=[])
    job.engine = job.subscriber(job.pod("rollout", "node-0"))
    job.step()
    job.expect("DetectorFallback", "False")
    for _ in range(3):
        job.step()
    job.expect("DetectorFallback", "True", "SentWhole", "optimizer")
    job.expect("Ready", "True")
    assert job.expect_event("DetectorFallback")["type"] == "Warning"
    job.change(transfer={"detector": "Snapshot"})
    job.step()
    job.expect("DetectorFallback", "False")


def test_names_stay_text_in_the_status(job):
    group, replica = 'a "group"\n/é', "é" * 126
    job.apply(groups=[{"name": group, "selector": {"matchLabels": {"job": job.name}}, "staleAfter": "0s"}])
    pod = job.pod("trainer", "node-2")
    job.trainer, job.engine = job.publisher(pod), job.subscriber(pod, replica=replica)
    job.step()
    job.expect("Ready", "True")
    assert job.status["rollouts"][0]["name"] == group
    assert job.status["lastCheck"]["replica"] == f"{group}/{replica}"
    job.publish()
    job.expect("Ready", "False", "ReplicasBehind", replica)
