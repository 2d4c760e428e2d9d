"""Agents with TLS send weights by NCCL only where someone has said so. All on the test doubles."""

import contextlib

import pytest

import weightsync
from gpu_rigs import NO_ROOM, carried
from harness import background, metric, nudge, same, size, together, weights
from testbed.certificates import Authority
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized


class Job(contextlib.ExitStack):
    """A trainer and an engine on two agents with TLS, of which those in `trusting` trust the fabric."""

    def __init__(self, doubles, folder, trusting, **shape):
        super().__init__()
        authority = Authority(folder)
        own, self.operator = (
            ["--tls-dir", str(authority.issue(folder / part, f"DNS:weightsync-{part}"))]
            for part in ("agent", "operator")
        )
        self.agents = []
        for node, role in enumerate(["sender", "receiver"]):
            flags = own + ["--trusted-fabric"] * (role in trusting)
            self.agents.append(
                self.enter_context(Agent(launcher=["env", *doubles.settings(node)], flags=flags))
            )
        self.trained, self.served = doubles.put(weights(1, **shape)), doubles.put(weights(0, **shape), 1)

    def configure(self, agents=None, spec=None, **transfer):
        configure(agents or self.agents, {"default": {"transfer": transfer, **(spec or {})}}, self.operator)

    def join(self):
        self.publisher = self.enter_context(Publisher(self.trained, socket=self.agents[0].socket))
        self.subscriber = self.enter_context(Subscriber(self.served, socket=self.agents[1].socket))

    def step(self):
        nudge(self.trained, 0)
        self.publisher.publish()
        report = self.subscriber.update()
        assert same(self.served, self.trained)
        return report


@pytest.mark.parametrize(
    ("trusting", "mode"), [([], "Delta"), ([], "Full"), (["sender"], "Delta"), (["receiver"], "Full")]
)
def test_auto_passes_nccl_over_unless_both_ends_trust_the_fabric(doubles, tmp_path, command, trusting, mode):
    with Job(doubles, tmp_path, trusting) as job:
        job.configure(mode=mode)
        job.join()
        first, _ = job.step(), job.step()
        receiver = job.agents[1]
        assert carried(receiver, "NCCL") == 0
        assert "NCCL does not encrypt" in first.reason
        assert metric(receiver, "fallbacks_total", reason="host_transport") == 0
        addresses = ",".join(agent.address for agent in job.agents)
        code, found, _ = command("status", "--json", "--agents", addresses, *job.operator)
        assert (code, [node["gpu_fallback"] for node in found["syncs"][0]["nodes"]]) == (0, ["", ""])


@pytest.mark.parametrize(("trusting", "transport"), [(["sender", "receiver"], "Auto"), ([], "NCCL")])
def test_the_administrator_or_the_resource_may_choose_nccl(doubles, tmp_path, trusting, transport):
    with Job(doubles, tmp_path, trusting) as job:
        job.configure(transport=transport)
        job.join()
        assert "NCCL" not in job.step().reason
        assert carried(job.agents[1], "NCCL") >= size(job.served)


def test_a_sender_goes_by_its_own_spec_even_on_a_link_that_is_open(doubles, tmp_path):
    # Versions must stream. Otherwise they come while the engine is generating, and so not by NCCL.
    with Job(doubles, tmp_path, [], rows=5000) as job:
        job.configure(spec=NO_ROOM, mode="Full", transport="NCCL")
        job.join()
        together(job.publisher.publish, lambda: job.subscriber.update(1))
        job.configure(job.agents[:1], NO_ROOM, mode="Full", transport="Auto")
        before = carried(job.agents[1], "NCCL")
        assert metric(job.agents[1], "nccl_links") == 1
        nudge(job.trained, 2)
        background(job.publisher.publish)
        with pytest.raises(weightsync.Unavailable, match="NCCL does not encrypt"):
            job.subscriber.update(2)
        assert carried(job.agents[1], "NCCL") == before
