"""What the agent does with a GPU that fails, and what it says of it. All on the test doubles."""

import json
import subprocess
import sys
import time

import pytest

import weightsync
from gpu_rigs import carried, in_step
from harness import eventually, metric, nudge, same, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary

pytestmark = pytest.mark.sanitized


def falls_back(job, cause):
    for version, mode in enumerate(["full", "delta"], 1):
        nudge(job.trainer, version)
        reports = job.publisher.publish(), job.subscriber.update()
        assert reports[1].mode == mode
        assert in_step(job)
        for report in reports:
            assert report.window == "host"
            assert "host window is used" in report.reason
            assert cause in report.reason
    assert metric(job.agents[0], "fallbacks_total", reason="host_window") == 4


@pytest.mark.parametrize("call", ["cuMemImportFromShareableHandle", "cuMemSetAccess"])
def test_a_denied_import_leaves_the_host_window_and_names_the_cause(doubles, call):
    doubles.fail("client", f"{call} fail:800")
    mapped = doubles.count("mapped_bytes")
    with doubles.job(weights(1), weights(0)) as job:
        falls_back(job, f"{call} failed with CUDA_ERROR_NOT_PERMITTED")
        assert metric(job.agents[0], "device_memory_bytes", tag="window") == 0
        assert doubles.count("mapped_bytes") <= mapped


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("kernel corrupt", "kernels check"),
        ("cuInit fail:803", "cuInit"),
        ("compute-mode exclusive\ncuDevicePrimaryCtxRetain fail:46", "compute mode"),
        ("cuMemExportToShareableHandle fail:801", "windows check"),
        ("cuLaunchKernel crash", "process died"),
    ],
)
def test_a_gpu_that_fails_its_self_test_is_left_alone(doubles, fault, cause):
    doubles.fail(0, fault)
    with doubles.job(weights(1), weights(0)) as job:
        falls_back(job, cause)


def test_a_self_test_that_hangs_holds_up_no_call_for_long_and_is_killed(doubles):
    doubles.fail(0, "cuDevicePrimaryCtxRetain hang")
    with doubles.job(weights(1), weights(0), timeout="2s", flags=["--gpu-watchdog", "3"]) as job:
        assert "has not ended yet" in job.publisher.publish().reason
        eventually(lambda: "did not end within 3s" in job.subscriber.update().reason)
        assert in_step(job)


def test_an_agent_that_is_told_to_never_loads_the_driver(doubles):
    doubles.fail(0, "cuInit crash")
    with doubles.job(weights(1), weights(0), flags=["--gpu", "off"]) as job:
        falls_back(job, "--gpu off")


def test_a_gpu_that_the_agent_does_not_see_is_named(doubles):
    with (
        doubles.cluster() as [agent],
        Subscriber(doubles.put(weights(1), 3), socket=agent.socket) as subscriber,
    ):
        assert "sees 3 GPUs, and GPU-00000000-0000-0000-0000-000000000004" in subscriber.update().reason


@pytest.mark.parametrize("where", ["client", 0])
def test_memory_that_cannot_be_pinned_still_serves(doubles, where):
    doubles.fail("client", *(["cuMemHostRegister fail:2"] if where == "client" else []))
    with doubles.job(weights(1), weights(0), nodes=2) as job:
        doubles.fail(where, "cuMemHostRegister fail:2")
        job.publisher.publish()
        assert job.subscriber.update().window == "device"
        assert in_step(job)
        assert "not pinned: cuMemHostRegister" in job.publisher.publish().reason


def test_a_ranks_gpu_that_fails_in_a_publish_commits_nothing(doubles):
    with doubles.job(weights(1), weights(0), nodes=2) as job:
        job.publisher.publish()
        nudge(job.trainer, 2)
        doubles.fail("client", "cuLaunchKernel fail:701")
        with pytest.raises(weightsync.Unavailable, match="cuLaunchKernel"):
            job.publisher.publish()
        doubles.fail("client")
        assert job.subscriber.update().version == 1
        assert same(job.engine, weights(1))
        job.publisher.publish()
        assert job.subscriber.update().verified == "memory"
        assert in_step(job)


def test_after_an_agents_gpu_has_failed_pieces_go_through_the_host(doubles):
    with doubles.job(weights(1), weights(0), transfer={"mode": "Full"}) as job:
        doubles.fail(0, "kernel fail")
        job.publisher.publish(will_serve=True)
        with job.publisher.serving():
            assert job.subscriber.update().verified == "memory"
            report = job.subscriber.update()
        assert (report.window, report.verified) == ("host", "memory")
        assert "ILLEGAL_ADDRESS" in report.reason
        assert in_step(job)


def test_the_watchdog_ends_an_agent_that_is_stuck_in_the_driver(doubles, capfd):
    with doubles.job(weights(1), weights(0), transfer={"mode": "Full"}, flags=["--gpu-watchdog", "3"]) as job:
        doubles.fail(0, "cuLaunchKernel hang")
        job.publisher.publish(will_serve=True)
        with pytest.raises(weightsync.Unavailable, match="closed the connection"), job.publisher.serving():
            job.subscriber.update()
    assert "cuLaunchKernel" in capfd.readouterr().err


def test_auto_leaves_an_nccl_that_failed_its_self_test_and_nccl_refuses_to(doubles):
    doubles.fail(1, "nccl-transfer corrupt")
    with doubles.job(weights(1), weights(0), nodes=2) as job:
        job.publisher.publish()
        report = job.subscriber.update()
        assert report.window == "device"
        assert "other bytes than were sent" in report.reason
        assert in_step(job)
        assert metric(job.agents[1], "fallbacks_total", reason="host_transport") == 1

        weightsync.cluster.configure(job.agents, {"default": {"transfer": {"transport": "NCCL"}}})
        before = carried(job.agents[1], "Host")
        late = Subscriber(doubles.put(weights(0), 1), socket=job.agents[1].socket, replica="late")
        with pytest.raises(weightsync.Unavailable, match=r"transport is NCCL.*other bytes than were sent"):
            late.update()
        assert carried(job.agents[1], "Host") == before


def test_nccl_with_no_gpu_fails_at_once():
    with weightsync.local({"transfer": {"transport": "NCCL"}}, nodes=2) as c:
        publisher, subscriber = Publisher(weights(1)), Subscriber(weights(0), socket=c.agents[1].socket)
        publisher.publish()
        start = time.monotonic()
        with pytest.raises(weightsync.Unavailable, match="no rank of this sync on this node is on a GPU"):
            subscriber.update()
        assert time.monotonic() - start < 5


def doctor(*arguments):
    return subprocess.run([agent_binary(), "doctor", *arguments], capture_output=True, text=True, check=False)


def test_doctor_says_what_auto_takes(doubles, monkeypatch):
    monkeypatch.setenv("CUDA_DOUBLE_DEVICES", "1")
    passed = doctor("--json")
    [gpu] = json.loads(passed.stdout)["gpus"]
    assert (passed.returncode, gpu["window"], gpu["transport"]) == (0, "device", "NCCL")
    assert gpu["checks"] == dict.fromkeys(["context", "kernels", "pinning", "windows", "nccl"], "ok")
    doubles.fail("client", "nccl-init fail")
    failed = doctor()
    assert failed.returncode == 1
    assert "device windows and the Host transport" in failed.stdout


@pytest.mark.parametrize(("error", "code", "verdict"), [(100, 0, "no GPU"), (803, 1, "driver does not work")])
def test_doctor_tells_a_broken_driver_from_a_lack_of_gpus(doubles, error, code, verdict):
    doubles.fail("client", f"cuInit fail:{error}")
    result = doctor()
    assert result.returncode == code
    assert verdict in result.stdout


def test_doctor_with_no_driver(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_CUDA_LIBRARY", "/no/libcuda.so")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run(
        [sys.executable, "-m", "weightsync", "doctor"], capture_output=True, text=True, check=True
    )
    assert "There is no GPU" in result.stdout
    assert "/no/libcuda.so" in result.stdout


@pytest.mark.parametrize("flags", [["--device-memory-limit", "1Mi"], ["--gpu", "on"], ["--nccl-links", "0"]])
def test_a_bad_flag_is_named(flags, capfd):
    with pytest.raises(weightsync.Unavailable, match="exit code 2"):
        Agent(flags=flags)
    assert flags[0] in capfd.readouterr().err
