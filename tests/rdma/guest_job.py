"""An agent and a rank in each of two guests, driven from this machine."""

import contextlib
import http.client
import json
import re
import sys
from pathlib import Path

import weightsync
from testbed.guest import roce
from testbed.guest.machine import from_host
from testbed.sandbox import run
from testbed.waiting import until
from weightsync.cluster import agent_binary
from weightsync.report import from_dict

AGENT = Path(agent_binary()).resolve()
VERBS = {"FI_PROVIDER": "verbs"}
PORT, METRICS_PORT = 7410, 7411
SOCKET = "/run/weightsync/agent.sock"
# For anything in a guest, which may share its CPU with much else.
PATIENCE = 600


class Agent:
    def __init__(self, guest, env):
        self.guest, self._env = guest, env
        self.address = f"{guest.address}:{PORT}"
        self.start()

    def start(self):
        flags = ["--plaintext", "--gpu", "off", "--log-format", "text", "--socket", SOCKET]
        flags += ["--listen", self.address, "--metrics-listen", f"{self.guest.address}:{METRICS_PORT}"]
        # Otherwise an agent may find that whole pieces are quicker than an emulated CPU's deltas.
        flags += ["--link-rate", "1"]
        self.guest.run(["mkdir", "-p", Path(SOCKET).parent])
        self._process = self.guest.start(from_host([AGENT, *flags], self._env), "agent")

    def await_ready(self):
        assert json.loads(self._process.read_line(PATIENCE))["address"] == self.address

    def kill(self):
        """Also proves that it had not ended by itself."""
        process, self._process = self._process, None
        if process:
            self.guest.start(["sh", "-c", f"kill -KILL {process.pid}"]).wait(PATIENCE)
            assert process.wait(PATIENCE)[0] == 128 + 9, process.log.read_text()

    def metric(self, name, **labels):
        """The sum of the matching series."""
        with contextlib.closing(http.client.HTTPConnection(self.guest.address)) as connection:
            connection.sock = self.guest.network.connect(self.guest.address, METRICS_PORT, PATIENCE)
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        series = re.findall(rf"^weightsync_{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for found, value in series if all(label in found for label in wanted))

    def carried(self, transport, **labels):
        return self.metric("transfer_bytes_total", transport=transport, **labels)


class Rank:
    """Calls the methods of the rank in guest_rank.py, and raises its errors."""

    def __init__(self, guest):
        script = Path(__file__).with_name("guest_rank.py")
        self._process = guest.start(from_host([sys.executable, script]), "rank")
        self._unanswered = False

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.finish()

    def begin(self, method, *arguments):
        if self._unanswered:  # A test failed in the middle of a call.
            with contextlib.suppress(weightsync.Error):
                self.finish()
        self._process.write_line(json.dumps([method, *arguments]))
        self._unanswered = True

    def finish(self):
        answer = json.loads(self._process.read_line(PATIENCE))
        self._unanswered = False
        if "error" in answer:
            raise getattr(weightsync, answer["error"])(answer["message"])
        return answer["result"]


class Job:
    """The first guest has the trainer, and coordinates. The second has the engine."""

    def __init__(self, agents, ranks, transport):
        self.sender, self.receiver = self.agents = agents
        self.trainer, self.engine = ranks
        self._transport = transport
        self._configure()
        self.trainer.call("join", "Publisher", SOCKET, 1)
        self.engine.call("join", "Subscriber", SOCKET, 2)
        self.size = self.engine.call("size")
        assert not self.in_step()

    def publish(self):
        return self.trainer.call("publish")["version"]

    def update(self, version):
        report = from_dict(self.engine.call("update", version))
        assert (report.version, report.verified) == (version, "memory")
        assert self.in_step()
        return report

    def step(self):
        self.trainer.call("nudge")
        return self.update(self.publish())

    def in_step(self):
        self.trainer.begin("digest")
        return self.engine.call("digest") == self.trainer.finish()

    def restart(self, agent):
        agent.start()
        agent.await_ready()
        self._configure()

    def over_verbs(self, mode, action):
        """Checks that the update that `action` gives came by RDMA alone, and through the device."""
        packets = roce.received_packets(self.receiver.guest)
        received = self.receiver.carried("rdma", direction="received", mode=mode)
        report = action()
        assert report.mode == mode
        assert report.wire_bytes > 0
        assert self.receiver.carried("rdma", direction="received", mode=mode) - received >= report.wire_bytes
        assert self.sender.carried("rdma", direction="sent", mode=mode) >= report.wire_bytes
        assert [agent.carried("host") for agent in self.agents] == [0, 0]
        # libfabric's tcp provider would count as "rdma" too, but would leave the device idle.
        packets = roce.received_packets(self.receiver.guest) - packets
        assert packets * roce.PACKET_BYTES >= report.wire_bytes
        return report

    def _configure(self):
        spec = {"transfer": {"transport": self._transport, "timeout": "60s"}}
        addresses = ",".join(agent.address for agent in self.agents)
        command = [*self.sender.guest.network.launcher, AGENT, "configure", "--agents", addresses]
        run(command, input=json.dumps({"default": spec}))


def retry(call):
    """As the docs tell users to."""

    def attempt():
        with contextlib.suppress(weightsync.Timeout, weightsync.Unavailable):
            return call()

    with contextlib.suppress(TimeoutError):
        return until(attempt, "a call to succeed", 120)
    return call()
