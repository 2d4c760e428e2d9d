"""WeightSync itself, through its public API: an agent on each host, and every update verified."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import weightsync
from bench.method import End, EnginePart, TrainerSide
from bench.network import Host, Link
from bench.workload import RANKS
from testbed.certificates import Authority
from weightsync.cluster import Agent, configure
from weightsync.demo.cleanup import scratch_folder

FULL = {"mode": "Full"}
SNAPSHOT = {"mode": "Delta", "detector": "Snapshot"}
ADAMW = {"mode": "Delta", "detector": "AdamW"}
TCP_PROVIDER = ("env", "FI_PROVIDER=tcp")
"""Put before an agent, so that `transport: RDMA` needs no hardware."""


def security_flags(folder: Path, *, tls: bool) -> tuple[list[str], list[str]]:
    """An agent's, and those of `configure`. Certificates go in `folder`."""
    if not tls:
        return ["--plaintext"], []
    authority = Authority(folder)
    agent, operator = (
        ["--tls-dir", str(authority.issue(folder / part, f"DNS:weightsync-{part}"))]
        for part in ("agent", "operator")
    )
    return agent, operator


@contextmanager
def fleet(
    hosts: Sequence[Host],
    transfer: Mapping[str, str],
    replicas: int,
    *,
    tls: bool = False,
) -> Iterator[list[Agent]]:
    """An agent on each host, of which the first coordinates."""
    spec = {
        "rollouts": [{"name": "default", "minReplicas": replicas}],
        "transfer": dict(transfer),
        "checker": {"verifyEvery": 1},
    }
    with ExitStack() as stack:
        flags, operator = security_flags(stack.enter_context(scratch_folder()), tls=tls)
        started = []
        for host in hosts:
            launcher = host.launcher + TCP_PROVIDER * (transfer.get("transport") == "RDMA")
            rails = ["--interfaces", ",".join(rail.interface for rail in host.rails)] if host.rails else []
            agent = Agent(listen=f"{host.address}:0", launcher=launcher, flags=flags + rails)
            started.append(stack.enter_context(agent))
        configure(started, {"default": spec}, operator)
        yield started


@contextmanager
def agents(link: Link, transfer: Mapping[str, str], *, colocated: bool = False) -> Iterator[tuple[str, str]]:
    """Yields the sockets of the trainer's agent and of one replica's, which are one if `colocated`."""
    with fleet([link.trainer] if colocated else [link.trainer, link.engine], transfer, 1) as started:
        yield started[0].socket, started[-1].socket


class Publishing(End):
    def __init__(self, publisher: weightsync.Publisher) -> None:
        self._publisher = publisher

    def sync(self) -> weightsync.Report:
        return self._publisher.publish()

    def close(self) -> None:
        self._publisher.close()


class Subscribing(End):
    def __init__(self, subscriber: weightsync.Subscriber) -> None:
        self._subscriber = subscriber
        self._version = 0

    def sync(self) -> weightsync.Report:
        report = self._subscriber.update(min_version=self._version + 1)
        self._version = report.version
        return report

    def close(self) -> None:
        self._subscriber.close()


class Sender(Publishing):
    def __init__(self, side: TrainerSide, socket: str) -> None:
        super().__init__(
            weightsync.Publisher(
                side.module, optimizer=side.optimizer, rank=side.rank, world_size=RANKS, socket=socket
            )
        )


class Receiver(Subscribing):
    def __init__(self, side: EnginePart, socket: str, replica: str) -> None:
        super().__init__(side.subscribe(replica=replica, socket=socket))
