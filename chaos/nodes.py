"""Agents in network namespaces, and what can be done to them and to the network between them."""

import contextlib
import itertools
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import metrics
from bench.network import Host, hosts, inside
from bench.product import security_flags
from chaos.judge import Violation
from chaos.logs import Logs
from chaos.proxy import MARK, PROXY_PORT, Proxy
from chaos.transport import Transport
from weightsync.cluster import Agent, configure
from weightsync.demo.cleanup import scratch_folder

_PORT = 7410


class Node:
    def __init__(
        self, number: int, host: Host, folder: Path, logs: Logs, transport: Transport, flags: Sequence[str]
    ) -> None:
        self.name = f"node {number} ({host.address})"
        self.host = host
        self.namespace = host.namespace
        self.up = self.frozen = False
        self.spec: Mapping[str, Any] | None = None
        self.proxy: Proxy | None = None
        self._folder, self._logs, self._stem = folder, logs, f"node-{number}"
        self._transport, self._flags = transport, flags
        self._metrics: list[str] = []  # the last of each agent that the node has had
        folder.mkdir()
        self.start()

    @property
    def running(self) -> bool:
        return self.up and not self.frozen

    def start(self) -> None:
        with self._logs.as_stderr(f"{self._stem}.log"):
            self.agent = Agent(
                self._folder,
                listen=f"{self.host.address}:{_PORT}",
                # A frozen agent cannot see for itself that its parent has gone.
                launcher=[*self.host.launcher, *self._transport.launcher, "setpriv", "--pdeathsig", "KILL"],
                flags=[*self._flags, "--gpu", "off", "--state-dir", str(self._folder / "state")],
            )
        self._metrics.append("")
        self.up = True

    def kill(self) -> None:
        self.read_metrics()
        self.close()

    def close(self) -> None:
        if self.up:
            os.kill(self.agent.pid, signal.SIGKILL)
            self.agent.close()
        self.up = self.frozen = False

    def freeze(self) -> None:
        self.read_metrics()
        os.kill(self.agent.pid, signal.SIGSTOP)
        self.frozen = True

    def thaw(self) -> None:
        os.kill(self.agent.pid, signal.SIGCONT)
        self.frozen = False

    def check(self) -> None:
        if self.up and (end := os.waitid(os.P_PID, self.agent.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            how = "status" if end.si_code == os.CLD_EXITED else "signal"
            raise Violation(f"the agent of {self.name} ended by itself, with {how} {end.si_status}")

    def read_metrics(self) -> None:
        if self.running:
            try:
                self._metrics[-1] = metrics.scrape(self.agent, self.host)
            except OSError as error:
                self.check()
                raise Violation(f"the agent of {self.name} does not serve its metrics: {error}") from None

    def counted(self, metric: str, label: str) -> Counter[str]:
        """A counter by one of its labels, over all of the node's agents, as they were last read."""
        return metrics.counted("\n".join(self._metrics), metric, label)

    def save_evidence(self) -> None:
        with contextlib.suppress(Violation):
            self.read_metrics()
        (self._logs.folder / f"{self._stem}.metrics").write_text(self._metrics[-1])
        if self.running:
            self._logs.save_stacks(f"{self._stem}.stacks", self.agent.pid)

    def tap(self, seed: int) -> Proxy:
        """Leads the node's calls to other agents through a proxy, on whichever port."""
        with inside(self.namespace):
            self.proxy = Proxy(seed, _PORT)
        rule = f"ip daddr != {{ {self.host.address}, 127.0.0.0/8 }} meta l4proto tcp meta mark != {MARK}"
        self.add_rule("tap", "nat hook output priority -100", f"{rule} redirect to :{PROXY_PORT}")
        return self.proxy

    def add_rule(self, table: str, hook: str, rule: str) -> None:
        self.nft(f"table ip {table} {{\n chain rules {{\n type {hook}\n {rule}\n }}\n}}")

    def nft(self, script: str) -> None:
        subprocess.run([*self.host.launcher, "nft", "-f", "-"], input=script, text=True, check=True)


class Network:
    """The first node coordinates."""

    def __init__(self, nodes: list[Node], transport: Transport, operator_flags: Sequence[str]) -> None:
        self.nodes, self.transport = nodes, transport
        self._operator_flags = operator_flags
        self.spec: Mapping[str, Any] = {}
        self.memory_limit: str | None = None
        self._cuts: dict[str, tuple[Collection[Node], Collection[Node]]] = {}
        self._names = (f"cut{number}" for number in itertools.count())

    def cut(self, deaf: Collection[Node], unheard: Collection[Node]) -> str:
        """Drops every packet from `unheard` to `deaf`, on any port, until `mend` is given the result."""
        name, addresses = next(self._names), ", ".join(node.host.address for node in unheard)
        for node in deaf:
            node.add_rule(name, "filter hook input priority 0", f"ip saddr {{ {addresses} }} drop")
        self._cuts[name] = deaf, unheard
        return name

    def mend(self, name: str) -> None:
        for node in self._cuts.pop(name)[0]:
            node.nft(f"delete table ip {name}")

    def reconcile(self) -> bool:
        """Gives the spec to the agents that can be reached, as an operator would. Says if any took it."""
        spec = {**self.spec, **({"hostMemory": {"limit": self.memory_limit}} if self.memory_limit else {})}
        first = self.nodes[0]
        behind = [node for node in self.nodes if node.spec != spec and self._connected(first, node)]
        if behind:
            configure(
                [node.agent for node in dict.fromkeys([first, *behind])],
                {"default": spec},
                self._operator_flags,
            )
        for node in behind:
            node.spec = spec
        return bool(behind)

    def counted(self, metric: str, label: str) -> Counter[str]:
        return sum((node.counted(metric, label) for node in self.nodes), Counter())

    def check_transport(self) -> None:
        self.transport.check(
            self.counted("transfer_bytes_total", "transport"),
            self.counted("fallbacks_total", "reason"),
            {part for node in self.nodes if node.proxy for part in node.proxy.passed},
        )

    def _connected(self, a: Node, b: Node) -> bool:
        cut = any((a in x and b in y) or (b in x and a in y) for x, y in self._cuts.values())
        return a.running and b.running and not cut


@contextlib.contextmanager
def network(
    count: int, tapped: Collection[int], transport: Transport, seed: int, logs: Logs
) -> Iterator[Network]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        flags, operator_flags = security_flags(folder, tls=transport.tls)
        nodes: list[Node] = []
        for number, host in enumerate(stack.enter_context(hosts(count, shaped=False))):
            nodes.append(Node(number, host, folder / str(number), logs, transport, flags))
            stack.callback(nodes[-1].close)
            if number in tapped:
                stack.callback(nodes[-1].tap(seed + number).child.kill)
        yield Network(nodes, transport, operator_flags)
