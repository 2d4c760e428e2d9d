"""What whole calls ask of a GPU, counted on the driver's double. It says nothing of their speed."""

import contextlib

import pytest
import torch

import weightsync
from gpu_rigs import in_step
from harness import MIB, metric, nudge, poison, same, size, weights

COUNTERS = (
    "launches",
    "host_waits",
    "context_waits",
    "host_to_device_bytes",
    "device_to_host_bytes",
    "pageable_bytes",
    "registered_bytes",
)


@contextlib.contextmanager
def counting(doubles, agents):
    """Gives how far each counter has risen, in the ranks and the agents together."""

    def totals():
        return {name: sum(doubles.count(name, where) for where in [None, *agents]) for name in COUNTERS}

    rises, before = {}, totals()
    yield rises
    rises.update({name: total - before[name] for name, total in totals().items()})


def large(seed):
    """128 MiB."""
    tile = weights(seed, rows=512)["big"]
    return {f"w{number}": tile.repeat(4, 1) for number in range(16)}


def test_deltas_wakes_and_checks_take_few_launches_and_no_gpu_in_the_agent(doubles):
    with doubles.job(large(1), large(0), nodes=2, flags=["--gpu", "off"]) as job:
        most = 100 * size(job.engine) / 1e9

        def measured(call):
            with counting(doubles, job.agents) as rises:
                report = call()
            assert report.executor == "cuda"
            assert 0 < rises["launches"] < most
            assert 0 < rises["host_waits"] < most
            assert rises["context_waits"] == rises["pageable_bytes"] == 0
            return report, rises

        job.publisher.publish()
        job.subscriber.update()
        for start in 0, 1:
            for tensor in job.trainer.values():
                tensor.view(torch.int16).view(-1)[start::67] += 1
            published, publishing = measured(job.publisher.publish)
            updated, updating = measured(job.subscriber.update)
            assert (published.mode, updated.mode, updated.verified) == ("delta", "delta", "memory")
            assert publishing["device_to_host_bytes"] < size(job.engine) / 10
            assert updating["host_to_device_bytes"] < size(job.engine) / 10
        assert publishing["registered_bytes"] == updating["registered_bytes"] == 0

        _, checking = measured(job.subscriber.update)
        assert checking["host_to_device_bytes"] + checking["device_to_host_bytes"] < MIB
        for _ in range(2):
            job.subscriber.offload()
            poison(job.engine)
            _, waking = measured(job.subscriber.update)
            assert in_step(job)
        assert waking["registered_bytes"] == 0
        assert sum(doubles.count("contexts", agent) for agent in job.agents) == 0


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_colocated_full_update_stays_on_the_device_through_the_drivers_calls(doubles, sleeps):
    with doubles.job(weights(1, rows=4096), weights(0, rows=4096), transfer={"mode": "Full"}) as job:
        for version in 1, 2:
            nudge(job.trainer, version)
            if sleeps and version > 1:
                job.subscriber.offload()
                poison(job.engine)
            with counting(doubles, job.agents) as rises:
                job.publisher.publish(will_serve=True)
                job.publisher.wait(version, staged=True)
                with job.publisher.serving():
                    report = job.subscriber.update(version)
            assert (report.mode, report.window, report.verified) == ("full", "device", "memory")
            assert in_step(job)
            assert rises["host_to_device_bytes"] < size(job.engine) / 100
        # An engine that sleeps must be able to wake when the trainer has moved on, so its node keeps a copy.
        assert (rises["device_to_host_bytes"] > size(job.engine) / 100) == sleeps


def test_a_buffered_copy_is_filled_through_the_pinned_window(doubles):
    with doubles.job(weights(1), weights(0), nodes=2, transfer={"mode": "Full"}) as job:
        job.publisher.publish()
        job.subscriber.update()
        nudge(job.trainer, 1)
        with counting(doubles, []) as rises:
            job.publisher.publish()
        assert metric(job.agents[0], "host_memory_bytes", tag="staging") >= size(job.trainer)
        assert rises["registered_bytes"] == rises["pageable_bytes"] == 0


def test_a_kernel_that_writes_nothing_fails_verification(doubles):
    with doubles.job(weights(1), weights(0)) as job:
        job.publisher.publish()
        doubles.fail("client", "kernel idle")
        with pytest.raises(weightsync.CheckError, match="even after it was sent again"):
            job.subscriber.update()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kernel corrupt", "self-test"), ("cuModuleLoadData fail:209", "cuModuleLoadData")],
)
def test_an_executor_that_fails_its_test_leaves_the_work_to_torch(doubles, fault, cause):
    doubles.fail("client", fault)
    with doubles.job(weights(1), weights(0)) as job:
        for version in 1, 2:
            nudge(job.trainer, version)
            for report in job.publisher.publish(), job.subscriber.update():
                assert (report.executor, report.window) == ("torch", "host")
                assert "torch copies the tensors of" in report.reason
                assert cause in report.reason
            assert in_step(job)
        assert metric(job.agents[0], "fallbacks_total", reason="torch_executor") == 4


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_device_window_serves_tensors_on_the_cpu_and_on_another_gpu(doubles, nodes):
    def spread(seed):
        state = weights(seed, rows=2048)
        return state, {"host": state["big"][:300].t().contiguous().t()}, {"far": state["big"][:100].clone()}

    states = []
    for seed, gpu in (1, 0), (0, nodes - 1):
        main, host, far = spread(seed)
        states.append(doubles.put(main, gpu) | doubles.put(host, None) | doubles.put(far, 2))
    trainer, engine = states
    with (
        doubles.cluster(nodes, transfer={"mode": "Full"}) as agents,
        weightsync.Publisher(trainer, socket=agents[0].socket) as publisher,
        weightsync.Subscriber(engine, socket=agents[-1].socket) as subscriber,
    ):
        publisher.publish(will_serve=True)
        with publisher.serving():
            report = subscriber.update(1)
        assert (report.window, report.verified, report.repaired) == ("device", "memory", 0)
        assert same(engine, trainer)
