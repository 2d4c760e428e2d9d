"""Ranks with device windows, on one node."""

import gc

import pytest
import torch

import weightsync
from gpu_rigs import in_step, on_cpu
from harness import (
    MIB,
    background,
    bits,
    eventually,
    held,
    metric,
    nudge,
    part,
    poison,
    same,
    scrape,
    size,
    weights,
)
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized

STREAMED = {
    "transfer": {"mode": "Full"},
    "hostMemory": {"limit": "24Mi"},
    "rollouts": [{"keepBase": "Never"}],
}


def step(job, seed):
    nudge(job.trainer, seed)
    published = background(job.publisher.publish)
    report = job.subscriber.update(seed)
    assert (published.result().window, report.window, report.verified) == ("device", "device", "memory")
    assert in_step(job)
    return report


def test_full_delta_and_repair(gpus):
    with gpus.job(weights(1), weights(0)) as job:
        assert step(job, 1).mode == "full"
        delta = step(job, 2)
        assert (delta.mode, delta.reason) == ("delta", "")
        assert delta.wire_bytes < size(job.engine) / 10
        bits(job.engine["big"])[599, 2047] ^= 1
        assert step(job, 3).repaired == 1


def test_casts_and_strided_shards(gpus):
    trainer, engine = gpus.put(weights(1, 601, 1031, torch.float32)), gpus.put(weights(0, 601, 1031), 1)
    halves = [part({"big": engine["big"]}, rank, 2, axis=1)[0] for rank in range(2)]
    with gpus.cluster() as [agent]:
        publisher = Publisher(trainer, socket=agent.socket)
        subscriber = Subscriber([*halves, *part(engine, 0, 1)[1:]], socket=agent.socket)
        for mode in ("full", "delta"):
            trainer["big"][::7, ::5] += 1
            publisher.publish()
            report = subscriber.update()
            assert (report.mode, report.window) == (mode, "device")
            assert same(on_cpu(engine), on_cpu(trainer))


def test_the_checker_finds_one_bit_and_restores(gpus):
    with gpus.job(weights(1), weights(0)) as job:
        step(job, 1)
        checker = job.subscriber.checker
        checker.snapshot()
        checker.reset()
        assert not in_step(job)
        job.subscriber.update()
        assert checker.compare().result == "passed"
        checker.snapshot()
        bits(job.engine["big"])[411, 5] ^= 1
        with pytest.raises(weightsync.CheckError) as failure:
            checker.compare()
        [found] = failure.value.report.mismatches
        assert (found.tensor, found.count, found.first_index) == ("big", 1, (411, 5))


def test_an_engine_wakes_from_its_nodes_store(gpus):
    with gpus.job(weights(1), weights(0), transfer={"mode": "Full"}) as job:
        step(job, 1)
        job.subscriber.offload()
        poison(job.engine)
        assert job.subscriber.update().window == "device"
        assert in_step(job)


def test_a_nan_is_refused(gpus):
    with gpus.job(weights(1), weights(0), checker={"rejectNonFinite": True}) as job:
        job.trainer["big"][3, 4] = torch.nan
        with pytest.raises(weightsync.CheckError, match=r"big\[3, 4\]"):
            job.publisher.publish()


def test_a_model_larger_than_every_limit_streams_within_them(gpus):
    flags = ["--device-memory-limit", "64Mi"]
    with gpus.job(weights(1, rows=20000), weights(0, rows=20000), flags=flags, **STREAMED) as job:
        [agent] = job.agents
        assert step(job, 1).wire_bytes == size(job.engine)
        assert held(agent) == held(agent, "window") + held(agent, "plan")
        assert (
            0 < metric(agent, "device_memory_bytes") <= metric(agent, "device_memory_limit_bytes") == 64 * MIB
        )
        assert metric(agent, "fallbacks_total", reason="host_transport") == 0


def test_a_colocated_full_update_stays_on_the_device(doubles):
    with doubles.job(weights(1, rows=8192), weights(0, rows=8192), **STREAMED) as job:
        [agent] = job.agents
        step(job, 1)
        crossed = doubles.count("host_to_device_bytes", agent) + doubles.count("device_to_host_bytes", agent)
        assert crossed < size(job.engine) / 200
        assert doubles.count("device_to_device_bytes", agent) >= 2 * size(job.engine)


def test_a_context_is_made_only_where_a_rank_is_and_ends_with_the_last(doubles):
    with doubles.cluster() as [agent]:
        with Subscriber(weights(1), socket=agent.socket) as subscriber:
            assert subscriber.update().window == "host"
        assert doubles.count("contexts", agent) == 0
        with Subscriber(doubles.put(weights(0), 2), socket=agent.socket):
            assert doubles.count("contexts", agent) == 1
            assert metric(agent, "device_memory_bytes", gpu="GPU-00000000-0000-0000-0000-000000000003") > 0
        eventually(lambda: doubles.count("contexts", agent) == doubles.count("allocated_bytes", agent) == 0)
        assert "device_memory_bytes{" not in scrape(agent)


def test_memory_is_pinned_once_and_nothing_stays_registered(doubles):
    gc.collect()
    before = doubles.count("registered_bytes"), doubles.count("mapped_bytes")
    with doubles.job(weights(1), weights(0)) as job:
        [agent] = job.agents
        step(job, 1)
        step(job, 2)
        pinned = doubles.count("registered_bytes")
        assert pinned - before[0] >= held(agent, "window") + size(job.trainer)
        for version in 3, 4:
            job.subscriber.checker.snapshot()
            job.subscriber.checker.compare()
            step(job, version)
            assert doubles.count("registered_bytes") == pinned
        assert metric(agent, "fallbacks_total", reason="unpinned") == 0
        job.publisher.close()
        job.subscriber.close()
        assert (doubles.count("registered_bytes"), doubles.count("mapped_bytes")) == before
        configure([agent], {})
        eventually(lambda: doubles.count("registered_bytes", agent) == doubles.count("contexts", agent) == 0)


def test_the_window_follows_the_tensors(doubles):
    with doubles.job(weights(1), weights(0)) as job:
        [agent] = job.agents
        step(job, 1)
        doubles.put(job.engine, 1)
        step(job, 2)
        assert doubles.count("contexts", agent) == 2
        doubles.put(job.engine, None)
        nudge(job.trainer, 3)
        job.publisher.publish()
        report = job.subscriber.update()
        assert (report.window, report.reason) == ("host", "")
        assert in_step(job)
        eventually(lambda: doubles.count("contexts", agent) == 1)


def test_only_the_ranks_own_thread_gives_a_window_back(doubles, tmp_path):
    gc.collect()
    mapped = doubles.count("mapped_bytes")
    with Agent(tmp_path) as agent:
        configure([agent], {"default": None})
        subscriber = Subscriber(doubles.put(weights(0)), socket=agent.socket)
        one_window = doubles.count("mapped_bytes") - mapped
    with Agent(tmp_path) as agent:
        configure([agent], {"default": None})
        eventually(lambda: held(agent) > 0)  # It has joined again, from a thread of the client's.
        assert doubles.count("mapped_bytes") - mapped == one_window > 0
        assert subscriber.update().window == "device"
        assert doubles.count("mapped_bytes") - mapped == one_window
        subscriber.close()
    assert doubles.count("mapped_bytes") == mapped
