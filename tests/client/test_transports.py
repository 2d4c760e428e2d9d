"""Weights between real agents by TCP: the port, interfaces, several sources, and `doctor`."""

import contextlib
import functools
import json
import socket
import subprocess

import pytest

from harness import eventually, metric, nudge, part, same, size, together, weights
from testbed.certificates import Authority
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary, configure

pytestmark = pytest.mark.sanitized


def connections(agent):
    """The columns that `ss` has for each of the agent's TCP sockets."""
    listed = subprocess.check_output(["ss", "-Htanp"], text=True).splitlines()
    return [line.split() for line in listed if f"pid={agent.pid}," in line]


def test_weights_need_no_port_but_the_documented_one_and_land_in_buffers_that_the_ledger_has():
    trainer, engine = weights(1, rows=20_000), weights(0, rows=20_000)
    with Agent() as first, Agent(flags=["--tcp-connections", "7"]) as second:
        configure([first, second], {"default": {"transfer": {"mode": "Full", "timeout": "4s"}}})
        with (
            Publisher(trainer, socket=first.socket) as publisher,
            Subscriber(engine, socket=second.socket) as subscriber,
        ):
            assert together(publisher.publish, functools.partial(subscriber.update, 1))[1].version == 1
            assert same(engine, trainer)
            sockets = connections(first)
            listening = {local for state, _, _, local, *_ in sockets if state == "LISTEN"}
            assert listening == {first.address, first.metrics_url.split("/")[2]}
            assert sum(state == "ESTAB" and local == first.address for state, _, _, local, *_ in sockets) > 7
            for agent in (first, second):
                assert 0 < metric(agent, "host_memory_bytes", tag="transport") < size(engine)
        eventually(
            lambda: sum(metric(agent, "host_memory_bytes", tag="transport") for agent in (first, second)) == 0
        )


def test_a_rank_takes_its_pieces_from_several_trainer_nodes():
    trainer, engine = weights(1, rows=9000), weights(0, rows=9000)
    with Agent() as first, Agent() as second, Agent() as third, Agent() as rollout:
        sources = [first, second, third]
        configure([*sources, rollout], {"default": None})
        publishers = [
            Publisher(part(trainer, rank, 3), rank=rank, world_size=3, socket=agent.socket)
            for rank, agent in enumerate(sources)
        ]
        with Subscriber(engine, socket=rollout.socket) as subscriber:
            for mode in ("full", "delta"):
                nudge(trainer, 0)
                together(*(publisher.publish for publisher in publishers))
                assert (subscriber.update().mode, same(engine, trainer)) == (mode, True)
        sent = [metric(agent, "transfer_bytes_total", direction="sent") for agent in sources]
        assert min(sent) > size(engine) / 4
        assert sum(sent) == metric(rollout, "transfer_bytes_total", direction="received", transport="host")


@pytest.mark.parametrize(
    "said",
    [b"", b"W", b"WSYB\0Q\xff\xff\xff\xff", b"WSYB\1D", b"WSYB\0D\3\0\0\0abc", b"GET / HTTP/1.1\r\n\r\n"],
)
def test_rubbish_on_the_port_ends_that_connection_alone(said):
    with Agent() as agent:
        host, port = agent.address.rsplit(":", 1)
        with socket.create_connection((host, port), timeout=10) as caller:
            caller.sendall(said)
            caller.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionResetError), caller.makefile("rb") as answer:
                answer.read()  # It would time out if the agent kept the connection.
        configure([agent], {"default": None})
        assert metric(agent, "version") == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--interfaces", "lo,nothing*"],
            '"nothing*" matches no interface that is up and has an address. This machine has',
        ),
        (["--tcp-connections", "0"], "--tcp-connections"),
    ],
)
def test_bad_options_are_refused_at_the_start(tmp_path, flags, cause):
    command = [agent_binary(), "--socket", tmp_path / "s", "--listen", "127.0.0.1:0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_doctor_lists_the_network_and_measures_each_transport_from_a_peer(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "tcp")
    authority = Authority(tmp_path)
    own, operator = (
        ["--tls-dir", str(authority.issue(tmp_path / part, f"DNS:weightsync-{part}"))]
        for part in ("agent", "operator")
    )
    with Agent(flags=own) as peer:
        code, found, _ = command(
            "doctor", "--json", "--peer", peer.address, "--interfaces", "lo", "--tcp-connections", "2", *own
        )
        network, transports = found["agent"]["network"], found["agent"]["transports"]
        assert code == 0
        assert [each["name"] for each in network["interfaces"] if each["chosen"]] == ["lo"]
        assert any("tcp" in provider for provider in network["libfabric"]["providers"])
        assert network["limits"]["openFiles"] > 0
        assert transports["Host"]["via"] == "2 TCP connections to 127.0.0.1"
        assert "tcp" in transports["RDMA"]["via"]
        assert min(transports[name]["bytesPerSecond"] for name in ("Host", "RDMA")) > 0
        assert transports["NCCL"].keys() in ({"failure"}, {"bytesPerSecond", "via"})

        refused = subprocess.run(
            [agent_binary(), "doctor", "--json", "--peer", peer.address, *operator],
            capture_output=True,
            text=True,
            check=False,
        )
        assert (refused.returncode, "must have the DNS name weightsync-agent" in refused.stderr) == (2, True)
    gone = subprocess.run(
        [agent_binary(), "doctor", "--json", "--peer", peer.address, *own],
        capture_output=True,
        text=True,
        check=False,
    )
    assert gone.returncode == 1
    assert "nothing listens there" in json.loads(gone.stdout)["transports"]["Host"]["failure"]
