"""When and where NCCL's links are made, and when they may run. All on the test doubles."""

import json
import subprocess

import pytest

from gpu_rigs import NO_ROOM, SMALL_BUFFERS, STREAMED, carried, in_step, stream
from harness import background, eventually, metric, part, same, size, together, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import agent_binary, configure

pytestmark = pytest.mark.sanitized

BUFFER = 2 << 20  # With SMALL_BUFFERS.


def uuid(gpu):
    return f"GPU-00000000-0000-0000-0000-0000000000{gpu + 1:02x}"


def test_several_buffers_are_in_flight_on_one_link(doubles):
    with doubles.cluster(2, flags=SMALL_BUFFERS) as agents:
        trainer, engine = doubles.put(weights(1, 6000)), doubles.put(weights(0, 6000), 1)
        with (
            Publisher(trainer, socket=agents[0].socket) as publisher,
            Subscriber(
                engine, socket=agents[1].socket, before_update=lambda: doubles.fail(0, "nccl-transfer stall")
            ) as subscriber,
        ):
            publisher.publish()
            update = background(subscriber.update)
            eventually(lambda: metric(agents[1], "device_memory_bytes", tag="cargo") >= 4 * BUFFER)
            doubles.fail(0)
            update.result()
        assert same(engine, trainer)
        assert carried(agents[1], "Host") == 0


@pytest.mark.parametrize("rail", [0, 2])
def test_a_link_leaves_from_the_gpu_on_the_receivers_rail(doubles, rail):
    with doubles.cluster(2) as agents:
        publishers = [
            Publisher(part(doubles.put(weights(1), n), n, 3), rank=n, world_size=3, socket=agents[0].socket)
            for n in range(3)
        ]
        engine = doubles.put(weights(0), rail)
        subscriber = Subscriber(engine, socket=agents[1].socket)
        together(*(publisher.publish for publisher in publishers))
        subscriber.update()
        assert same(engine, weights(1))
        assert carried(agents[1], "NCCL") >= size(engine)
        links = [metric(agents[0], "nccl_links", gpu=uuid(n)) for n in range(3)]
        assert links == [n == rail for n in range(3)]


def test_a_link_is_made_and_warmed_up_before_the_first_pause(doubles):
    with doubles.cluster(2) as agents:
        seen = []

        def look():
            seen.append((metric(agents[1], "nccl_links"), doubles.count("nccl_groups", agents[1])))

        engine = doubles.put(weights(0), 1)
        subscriber = Subscriber(engine, socket=agents[1].socket, before_update=look, after_update=look)
        publisher = Publisher(doubles.put(weights(1)), socket=agents[0].socket)
        publisher.publish()
        assert "connect" in subscriber.update().seconds
        assert seen[0] == (1, 1), "only the warm-up has run"
        assert seen[-1][0] == 1, "the update used that link"
        assert carried(agents[1], "NCCL") >= size(engine)


@pytest.mark.parametrize(("node", "transport"), [(0, "NCCL"), (1, "Auto")])
def test_nccl_leaves_a_gpu_alone_while_another_syncs_engine_is_generating_there(doubles, node, transport):
    transfer = {"mode": "Full", "transport": transport}
    with doubles.job(weights(1, 5000), weights(0, 5000), nodes=2, transfer=transfer, **STREAMED) as job:
        configure(job.agents, {"default": {"transfer": transfer, **NO_ROOM}, "other": {}})
        socket = job.agents[node].socket
        with Subscriber(doubles.put(weights(0), node), "other", socket=socket) as neighbour:
            assert f"an engine is generating on {uuid(node)}" in stream(job, 1).reason
            assert doubles.count("nccl_groups", job.agents[node]) <= 1, "at most a warm-up"
            assert metric(job.agents[1], "fallbacks_total", reason="host_transport") == 0

            neighbour.offload()
            by_host = carried(job.agents[1], "Host")
            assert "generating" not in stream(job, 2).reason
            assert carried(job.agents[1], "Host") == by_host
            assert carried(job.agents[1], "NCCL") > 0


def test_an_engine_counts_as_generating_from_the_start_of_its_after_update(doubles):
    with doubles.cluster(2) as agents:
        configure(agents, {"default": {}, "other": {}})
        reasons = []
        hooks = {"before_update": list, "after_update": lambda: reasons.append(other.update().reason)}
        with (
            Publisher(doubles.put(weights(1)), socket=agents[0].socket) as publisher,
            Publisher(doubles.put(weights(2)), "other", socket=agents[0].socket) as other_publisher,
            Subscriber(doubles.put(weights(0), 1), socket=agents[1].socket, **hooks) as resuming,
            Subscriber(doubles.put(weights(0), 1), "other", socket=agents[1].socket) as other,
        ):
            publisher.publish()
            other_publisher.publish()
            resuming.update()
        assert "an engine is generating" in reasons[0]
        assert carried(agents[1], "NCCL") == 0


def findings():
    return json.loads(subprocess.check_output([agent_binary(), "doctor", "--json"]))


def test_doctor_says_whether_nccl_takes_verbs_or_sockets(doubles, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_DOUBLE_DEVICES", "1")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "log"))
    assert findings()["gpus"][0]["ncclNetwork"] == "IB"
    doubles.fail("client", "nccl-network Socket")
    assert findings()["gpus"][0]["ncclNetwork"] == "Socket"


def test_nodes_on_which_nccl_takes_different_networks_make_no_link(doubles):
    doubles.fail(1, "nccl-network Socket")
    with doubles.job(weights(1), weights(0), nodes=2) as job:
        job.publisher.publish()
        assert "verbs at the sender and sockets at the receiver" in job.subscriber.update().reason
        assert in_step(job)


def test_sockets_on_a_node_with_rdma_are_reported_and_still_used(doubles, monkeypatch, tmp_path):
    # No test can give this machine an RDMA device, so the agents take recorded results.
    recorded = findings()
    for gpu in recorded["gpus"]:
        gpu |= {"ncclNetwork": "Socket", "ncclWarning": "NCCL uses sockets, as recorded."}
    (path := tmp_path / "results.json").write_text(json.dumps(recorded))
    monkeypatch.setenv("WEIGHTSYNC_SELF_TEST_RESULTS", str(path))
    with doubles.job(weights(1), weights(0), nodes=2) as job:
        job.publisher.publish()
        assert "NCCL uses sockets, as recorded." in job.subscriber.update().reason
        assert carried(job.agents[1], "NCCL") >= size(job.engine)
