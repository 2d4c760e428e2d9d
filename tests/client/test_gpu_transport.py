"""Updates between GPUs on two nodes by each transport, and what a fault in NCCL costs."""

import functools
import time

import pytest
import torch

import weightsync
from gpu_rigs import NO_ROOM, STREAMED, carried, in_step, on_cpu, stream
from harness import background, eventually, metric, nudge, part, same, size, together, weights
from weightsync import Publisher, Subscriber

pytestmark = pytest.mark.sanitized

TRANSPORTS = pytest.mark.parametrize("transport", ["Host", "NCCL"])


def only(agent, transport):
    """What the agent has received, none of which came another way."""
    assert carried(agent, "Host" if transport == "NCCL" else "NCCL") == 0
    return carried(agent, transport)


def moved(agent, direction):
    return metric(agent, "transfer_bytes_total", direction=direction)


@TRANSPORTS
def test_whole_pieces_then_deltas_then_a_late_joiner_after_the_trainer_has_left(gpus, transport):
    with gpus.job(weights(1), weights(0), nodes=2, transfer={"transport": transport}) as job:
        assert stream(job, 1).mode == "full"
        assert only(job.agents[1], transport) >= size(job.engine)
        by_nccl = carried(job.agents[1], "NCCL")
        assert [stream(job, version).mode for version in (2, 3)] == ["delta", "delta"]
        assert carried(job.agents[1], "NCCL") == by_nccl, "deltas come while the engine is generating"
        assert size(job.engine) < moved(job.agents[1], "received") < 1.2 * size(job.engine)
        job.publisher.close()
        job.subscriber.close()  # Or it would be generating on the late joiner's GPU.
        if transport == "NCCL":
            eventually(lambda: metric(job.agents[0], "nccl_links") == 0)
        late = gpus.put(weights(0), 1)
        before = carried(job.agents[1], transport)
        with Subscriber(late, socket=job.agents[1].socket, replica="late") as subscriber:
            assert subscriber.update().version == 3
        assert same(on_cpu(late), on_cpu(job.trainer))
        assert carried(job.agents[1], transport) >= before + size(late)
        assert moved(job.agents[1], "received") == moved(job.agents[0], "sent")


@TRANSPORTS
def test_a_stream_of_many_buffers_with_odd_sizes(gpus, transport):
    def model(seed):
        odd = {f"odd.{n}": torch.full((n,), seed + n % 100, dtype=torch.uint8) for n in range(1, 600, 2)}
        return weights(seed, 6001, 2047) | odd

    with gpus.job(
        model(1), model(0), nodes=2, transfer={"mode": "Full", "transport": transport}, **STREAMED
    ) as job:
        assert stream(job, 1).repaired == 0
        assert size(job.engine) <= only(job.agents[1], transport) < 1.01 * size(job.engine)


@TRANSPORTS
def test_two_trainer_gpus_reshard_to_two_engine_gpus_at_once(gpus, transport):
    master = weights(1, rows=6000)
    engines = [gpus.put(weights(0, rows=6000), 2 - rank) for rank in range(2)]
    with gpus.cluster(2, transfer={"mode": "Full", "transport": transport}, **STREAMED) as agents:
        trainers = [gpus.put(weights(1, rows=6000), rank) for rank in range(2)]
        calls = []
        for rank in range(2):
            place = {"rank": rank, "world_size": 2}
            publisher = Publisher(part(trainers[rank], rank, 2), socket=agents[0].socket, **place)
            subscriber = Subscriber(
                part(engines[rank], rank, 2, axis=1), socket=agents[1].socket, replica="r", **place
            )
            calls += [publisher.publish, functools.partial(subscriber.update, 1)]
        assert [getattr(report, "version", report) for report in together(*calls)] == [1] * 4
        halves = [engines[0]["big"][:, :1024].cpu(), engines[1]["big"][:, 1024:].cpu()]
        assert torch.equal(torch.cat(halves, dim=1), master["big"])
        assert only(agents[1], transport) >= size(master)


@TRANSPORTS
def test_a_new_engine_gets_a_new_communicator(gpus, transport):
    with gpus.job(weights(1), weights(0), nodes=2, transfer={"transport": transport}) as job:
        stream(job, 1)
        job.subscriber.close()
        if transport == "NCCL":
            eventually(lambda: metric(job.agents[0], "nccl_links") == 0)
        job.engine = gpus.put(weights(0), 1)
        job.subscriber = Subscriber(job.engine, socket=job.agents[1].socket)
        assert stream(job, 2).version == 2
        assert only(job.agents[1], transport) >= 2 * size(job.engine)


def test_auto_streams_from_gpu_to_gpu(doubles):
    with doubles.job(
        weights(1, 6000), weights(0, 6000), nodes=2, transfer={"mode": "Full"}, **STREAMED
    ) as job:
        assert "NCCL" not in stream(job, 1).reason
        assert only(job.agents[1], "NCCL") == size(job.engine)
        assert doubles.count("nccl_received_bytes", job.agents[1]) >= size(job.engine)
        for agent in job.agents:
            assert doubles.count("host_to_device_bytes", agent) < size(job.engine) / 200
            assert doubles.count("device_to_host_bytes", agent) < size(job.engine) / 200


@TRANSPORTS
@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_rollout_nodes_relay_but_not_from_a_gpu_that_is_generating(gpus, transport, mode):
    trainer, engines = gpus.put(weights(1)), [gpus.put(weights(0), node) for node in (1, 2)]
    with gpus.cluster(3, transfer={"mode": mode, "transport": transport}) as agents:
        subscribers = [
            Subscriber(engine, socket=agent.socket) for engine, agent in zip(engines, agents[1:], strict=True)
        ]
        publisher = Publisher(trainer, socket=agents[0].socket)
        for version in (1, 2, 3):
            nudge(trainer, version)
            publisher.publish()
            assert [subscriber.update().version for subscriber in subscribers] == [version] * 2
            assert all(same(on_cpu(engine), on_cpu(trainer)) for engine in engines)
        assert carried(agents[1], transport) >= size(trainer)
        sent = [moved(agent, "sent") for agent in agents]
        assert sent == [moved(agents[1], "received"), only(agents[2], "Host"), 0]


def test_a_relay_is_not_passed_over_while_its_nccl_communicator_is_being_made(doubles):
    with doubles.cluster(3, timeout="12s") as agents:
        subscribers = [Subscriber(doubles.put(weights(0), n), socket=agents[n].socket) for n in (1, 2)]
        # It gives the relay a GPU on which nothing is generating.
        asleep = Subscriber(doubles.put(weights(0)), socket=agents[1].socket, replica="asleep")
        asleep.offload()
        Publisher(doubles.put(weights(1)), socket=agents[0].socket).publish()
        subscribers[0].update()
        doubles.fail(2, "nccl-init stall")
        update = background(subscribers[1].update)
        time.sleep(3.5)  # The first link is given up after 1.5 seconds, before the pause.
        doubles.fail(2)
        assert "passed over" not in update.result().reason
        assert only(agents[2], "NCCL") == moved(agents[1], "sent") > 0


def test_communicators_spread_over_the_gpus_of_the_trainer_and_of_a_relay(doubles):
    with doubles.cluster(3, transfer={"transport": "NCCL"}) as agents:
        publishers = [
            Publisher(
                part(doubles.put(weights(1), rank), rank, 2), rank=rank, world_size=2, socket=agents[0].socket
            )
            for rank in range(2)
        ]
        subscribers = [
            Subscriber(
                part(doubles.put(weights(0), rank), rank, 2),
                socket=agents[node].socket,
                replica=f"r{node}",
                rank=rank,
                world_size=2,
            )
            for node in (1, 2)
            for rank in range(2)
        ]
        together(*(publisher.publish for publisher in publishers))
        for ranks in (subscribers[:2], subscribers[2:]):
            assert [report.version for report in together(*(rank.update for rank in ranks))] == [1, 1]
        for gpu in ("01", "02"):
            uuid = f"GPU-00000000-0000-0000-0000-0000000000{gpu}"
            assert [metric(agent, "nccl_links", gpu=uuid) for agent in agents] == [1, 2, 1]


@pytest.mark.parametrize(
    ("node", "faults", "warm"),
    [
        (0, ["nccl-transfer stall", "ncclCommAbort hang"], True),
        (1, ["nccl-transfer stall"], True),
        (0, ["nccl-init stall"], False),
        (0, ["nccl-transfer fail"], True),
    ],
)
def test_a_peer_that_hangs_in_nccl_costs_one_timeout_and_the_host_path_completes_the_update(
    doubles, node, faults, warm
):
    patience = 2  # A sixth of the timeout for a sender, and twice that for a receiver.
    settings = {"nodes": 2, "timeout": "6s", "transfer": {"mode": "Full"}, **STREAMED}
    with doubles.job(weights(1, 5000), weights(0, 5000), **settings) as job:
        if warm:
            stream(job, 1)
            assert only(job.agents[1], "NCCL") > 0
        doubles.fail(node, *faults)
        start = time.monotonic()
        first = stream(job, 1 + warm)
        assert time.monotonic() - start < 2 * patience + 1
        assert first.verified == "memory"
        assert "host transport was used in place of NCCL" in first.reason
        links = doubles.count("communicators", job.agents[1])
        assert first.reason.partition("in place of")[2] in stream(job, 2 + warm).reason
        assert doubles.count("communicators", job.agents[1]) <= links
        assert carried(job.agents[1], "Host") > 2 * size(job.engine) - 4096
        assert metric(job.agents[1], "fallbacks_total", reason="host_transport") == 2
        doubles.fail(node)


def test_under_nccl_a_hang_is_an_error_and_the_next_update_has_a_new_communicator(doubles):
    with doubles.job(weights(1), weights(0), nodes=2, timeout="6s", transfer={"transport": "NCCL"}) as job:
        job.publisher.publish()
        doubles.fail(0, "nccl-transfer stall")
        with pytest.raises(weightsync.Unavailable, match="transport is NCCL, and that failed"):
            job.subscriber.update()
        doubles.fail(0)
        job.subscriber.update()
        assert in_step(job)
        assert only(job.agents[1], "NCCL") > 0


def test_bytes_that_nccl_damages_come_again_over_the_host(doubles):
    with doubles.job(
        weights(1, 5000), weights(0, 5000), nodes=2, transfer={"mode": "Full"}, **STREAMED
    ) as job:
        stream(job, 1)
        doubles.fail(1, "nccl-transfer corrupt")
        report = stream(job, 2)
        assert "was damaged" in report.reason
        assert report.repaired == 0, "they never reach the engine"
        assert carried(job.agents[1], "Host") > 0


def test_under_nccl_bytes_that_stay_damaged_are_never_taken_for_the_version(doubles):
    transfer = {"mode": "Full", "transport": "NCCL"}
    with doubles.job(weights(1, 5000), weights(0, 5000), nodes=2, transfer=transfer, **STREAMED) as job:
        stream(job, 1)
        doubles.fail(0, "nccl-transfer corrupt")
        nudge(job.trainer, 2)
        background(job.publisher.publish)
        with pytest.raises(weightsync.Unavailable, match="was damaged"):
            job.subscriber.update(2)
        assert metric(job.agents[1], "replica_ready") == 0


def test_a_new_transport_carries_the_very_next_version(doubles):
    transfer = {"mode": "Full", "transport": "Host"}
    with doubles.job(weights(1, 5000), weights(0, 5000), nodes=2, transfer=transfer, **STREAMED) as job:
        stream(job, 1)
        for version, (old, new) in enumerate([("NCCL", "Host"), ("Host", "NCCL"), ("NCCL", "Host")], 2):
            spec = {"transfer": transfer | {"transport": new}, **NO_ROOM}
            weightsync.cluster.configure(job.agents, {"default": spec})
            before = carried(job.agents[1], old), carried(job.agents[1], new)
            stream(job, version)
            assert carried(job.agents[1], old) == before[0]
            assert carried(job.agents[1], new) > before[1]


def test_a_stream_goes_on_through_the_host_when_the_trainers_gpu_fails(doubles):
    with doubles.job(weights(1, 5000), weights(0, 5000), 2, transfer={"mode": "Full"}, **STREAMED) as job:
        stream(job, 1)
        doubles.fail(0, "kernel fail")
        for version in (2, 3):
            nudge(job.trainer, version)
            updated = background(job.subscriber.update, version)
            time.sleep(1)  # A version is committed unread only if its replicas are waiting.
            published = job.publisher.publish()
            assert updated.result().verified == "memory"
            assert in_step(job)
        assert "ILLEGAL_ADDRESS" in published.reason
