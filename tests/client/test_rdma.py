"""Real agents that sync by RDMA, on libfabric's `tcp` provider. tests/rdma has the same on verbs."""

import os
import signal
import time

import pytest

import weightsync
from harness import (
    MIB,
    background,
    cluster,
    eventually,
    held,
    metric,
    nudge,
    retry,
    same,
    size,
    weights,
)
from restartable import Nodes
from testbed.certificates import Authority
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
RDMA = {"transport": "RDMA"}


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "tcp")


@pytest.fixture
def no_library(monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTSYNC_FABRIC_LIBRARY", str(tmp_path / "libfabric.so.1"))


def moved(agent, direction, transport):
    return metric(agent, "transfer_bytes_total", direction=direction, transport=transport)


class Job:
    """A trainer on the first agent, and a replica on each of the others."""

    def __init__(self, agents, rows=600):
        self.trained = weights(1, rows)
        self.served = [weights(0, rows) for _ in agents[1:]]
        self.subscribers = [
            Subscriber(state, replica=agent.address, socket=agent.socket)
            for state, agent in zip(self.served, agents[1:], strict=True)
        ]
        self.publisher = Publisher(self.trained, socket=agents[0].socket)

    def publish(self):
        nudge(self.trained, 0)
        return self.publisher.publish()

    def step(self):
        self.publish()
        reports = [subscriber.update() for subscriber in self.subscribers]
        assert all(same(state, self.trained) for state in self.served)
        return reports[0]


def test_whole_pieces_and_deltas_pass_through_a_relay_in_memory_that_the_ledger_counts():
    with cluster(nodes=3, transfer=RDMA) as c:
        job = Job(c.agents)
        whole, delta = job.step().wire_bytes, job.step().wire_bytes
        assert whole >= size(job.trained) > 10 * delta > 0
        origin, *others = c.agents
        assert [moved(agent, "received", "rdma") for agent in others] == [whole + delta] * 2
        # One copy left the trainer's node, so a relay sent the other.
        assert moved(origin, "sent", "rdma") == whole + delta
        assert [moved(agent, "received", "host") for agent in c.agents] == [0, 0, 0]
        # An endpoint, and at least one registered buffer.
        assert all(held(agent, "transport") > 6 * MIB for agent in c.agents)


def test_a_spec_that_names_rdma_fails_without_the_library(no_library):
    with cluster(nodes=2, timeout="2s", transfer=RDMA) as c:
        job = Job(c.agents)
        with pytest.raises(weightsync.Unavailable, match="Install libfabric"):
            job.step()
        assert moved(c.agents[1], "received", "host") == 0


def test_auto_goes_on_over_tcp_without_the_library_and_says_why(no_library):
    with cluster(nodes=2) as c:
        job = Job(c.agents)
        assert "cannot load libfabric" in job.step().reason
        assert moved(c.agents[1], "received", "host") >= size(job.trained)
        assert metric(c.agents[1], "fallbacks_total", reason="host_transport") > 0


@pytest.mark.parametrize(
    ("flags", "transport", "carrier"),
    [([], "Auto", "host"), (["--trusted-fabric"], "Auto", "rdma"), ([], "RDMA", "rdma")],
)
def test_under_tls_weights_go_in_the_clear_only_if_someone_has_said_so(tmp_path, flags, transport, carrier):
    authority = Authority(tmp_path)
    own, operator = (
        ["--tls-dir", str(authority.issue(tmp_path / part, f"DNS:weightsync-{part}"))]
        for part in ("agent", "operator")
    )
    with Agent(flags=own + flags) as sender, Agent(flags=own + flags) as receiver:
        configure([sender, receiver], {"default": {"transfer": {"transport": transport}}}, operator)
        report = Job([sender, receiver]).step()
        assert moved(receiver, "received", carrier) == report.wire_bytes > 0
        assert ("RDMA does not encrypt" in report.reason) == (carrier == "host")


def test_a_receiver_that_is_killed_leaves_the_sender_nothing_and_works_again():
    with Nodes({"transfer": RDMA}, 2) as nodes:
        job = Job(nodes.agents)
        job.step()
        with_endpoint = held(nodes.agents[0], "transport")
        nodes.kill(1)
        eventually(lambda: held(nodes.agents[0], "transport") <= with_endpoint - 4 * MIB)
        nodes.start(1)
        retry(job.subscribers[0].update)
        job.step()
        assert moved(nodes.agents[1], "received", "rdma") > 0


def test_an_update_outlives_a_sender_that_stops_and_is_then_killed():
    with Nodes({"transfer": {**RDMA, "mode": "Full", "timeout": "10s"}}, 3) as nodes:
        job = Job(nodes.agents[1:])
        job.step()
        job.publish()
        os.kill(nodes.agents[1].pid, signal.SIGSTOP)
        update = background(retry, job.subscribers[0].update)
        nodes.kill(1)
        nodes.start(1)
        retry(job.publish)
        update.result()
        job.subscribers[0].update()
        assert same(job.served[0], job.trained)
        assert moved(nodes.agents[1], "sent", "rdma") >= size(job.trained)


def test_a_receiver_outlives_senders_that_freeze_in_the_middle_of_a_read():
    with Nodes({"transfer": {**RDMA, "timeout": "1500ms"}}, 3) as nodes:
        sender, receiver = nodes.agents[1:]
        job = Job([sender, receiver], rows=20_000)
        retry(job.step)
        job.subscribers[0].close()
        for _ in range(4):
            engine, before = weights(0, rows=20_000), moved(receiver, "received", "rdma")
            with Subscriber(engine, socket=receiver.socket) as subscriber:
                update = background(retry, subscriber.update)
                while moved(receiver, "received", "rdma") == before and not update.done():
                    pass
                os.kill(sender.pid, signal.SIGSTOP)
                time.sleep(1.2)  # The link is given up, and then its endpoint closed.
                os.kill(sender.pid, signal.SIGCONT)
                update.result()
                assert same(engine, job.trained)


def test_a_provider_on_sockets_that_nobody_asked_for_is_named_in_the_report(monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "^verbs,efa,cxi,psm2,psm3,opx,net")
    with cluster(nodes=2, transfer=RDMA) as c:
        assert "which only imitates RDMA" in Job(c.agents).step().reason
        assert metric(c.agents[1], "fallbacks_total", reason="host_transport") == 0
