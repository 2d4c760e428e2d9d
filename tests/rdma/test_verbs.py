"""The RDMA transport on real verbs, between two emulated guests with Soft-RoCE."""

import json
import re

import pytest

import weightsync
from guest_job import AGENT, PATIENCE, VERBS, retry
from testbed.guest import roce
from testbed.guest.machine import from_host
from testbed.tools import ROOT
from testbed.waiting import until


def test_the_conformance_suite_passes(guests):
    guest = guests[0]
    packets = roce.received_packets(guest)
    suite = [ROOT / "build/tests/agent/transport/transport_test", "--gtest_filter=*Rdma*"]
    output = guest.run(from_host(suite, {**VERBS, "WEIGHTSYNC_TEST_SLOWNESS": "5"}), PATIENCE)
    assert re.search(r"^\[ +OK \] Backends/TransportConformance\.\w+/Rdma ", output, re.MULTILINE), output
    assert "SKIPPED" not in output, output
    assert roce.received_packets(guest) > packets


def test_doctor_measures_verbs_to_a_peer(guests, start_agents):
    (peer,) = start_agents(guests[:1])
    packets = roce.received_packets(guests[1])
    doctor = [AGENT, "doctor", "--json", "--plaintext", "--peer", peer.address]
    transports = json.loads(guests[1].run(from_host(doctor, VERBS), PATIENCE))["transports"]
    assert transports["RDMA"].get("bytesPerSecond", 0) > 0, transports
    assert "verbs" in transports["RDMA"]["via"]
    assert roce.received_packets(guests[1]) > packets


@pytest.mark.parametrize(("transport", "env"), [("RDMA", VERBS), ("Auto", {})], ids=["RDMA", "Auto"])
def test_whole_pieces_and_then_a_delta_go_over_verbs(start_job, transport, env):
    job = start_job(transport, env)
    assert job.over_verbs("full", job.step).wire_bytes >= job.size
    assert job.over_verbs("delta", job.step).wire_bytes < job.size / 10
    assert job.receiver.metric("fallbacks_total", reason="host_transport") == 0


@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_sync_goes_on_after_an_agent_is_killed_in_a_transfer(start_job, victim):
    job = start_job("RDMA")
    agent, guest = getattr(job, victim), job.receiver.guest
    with roce.stall(guest, after_bytes=job.size // 4):
        job.engine.begin("update", job.publish())
        until(lambda: roce.dropped_packets(guest), "a quarter of the model to cross", 120)
        agent.kill()
    with pytest.raises((weightsync.Unavailable, weightsync.Timeout)):
        job.engine.finish()
    assert not job.in_step()

    # The survivor is not restarted, and the fixture fails the test if it has ended.
    job.restart(agent)
    version = retry(job.publish)
    job.over_verbs("full", lambda: retry(lambda: job.update(version)))
    job.over_verbs("delta", job.step)


def test_auto_finishes_over_tcp_when_roce_is_cut_and_says_why(start_job):
    job = start_job("Auto", env={})
    job.over_verbs("full", job.step)
    by_rdma = job.receiver.carried("rdma")
    with roce.cut(job.sender.guest), roce.cut(job.receiver.guest):
        report = job.step()
        assert roce.dropped_packets(job.sender.guest) > 0
    assert "in place of RDMA" in report.reason
    assert job.receiver.carried("host") >= report.wire_bytes > 0
    assert job.receiver.carried("rdma") == by_rdma
    assert job.receiver.metric("fallbacks_total", reason="host_transport") >= 1
