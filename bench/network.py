"""The hosts of the trainer and the engines: loopback, or namespaces on a shaped bridge."""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bench.errors import BenchError
from weightsync.demo.cleanup import afterwards

BITS_PER_SECOND = 10**9
# The burst passes unshaped, so it is kept to 1 ms of the link: a whole delta takes only about 40.
_SHAPER = f"root tbf rate {BITS_PER_SECOND}bit burst 128kb latency 50ms"


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    launcher: tuple[str, ...] = ()
    """Put before a command to run it on this host."""


@dataclass(frozen=True)
class Link:
    trainer: Host
    engine: Host


LOOPBACK = Link(Host("127.0.0.1", "lo"), Host("127.0.0.1", "lo"))


def require_shaping(*more_tools: str) -> None:
    packages = {"ip": "iproute2", "tc": "iproute2"} | {tool: tool for tool in more_tools}
    for tool, package in packages.items():
        if shutil.which(tool) is None:
            raise BenchError(
                f"{tool} is missing. Install {package}, or use --rows S4,S7, which need no link."
            )
    if os.geteuid() != 0:
        raise BenchError("network namespaces need root. Run as root, or use --rows S4,S7, which need none.")


@contextmanager
def hosts(count: int, shaped: bool = True) -> Iterator[list[Host]]:
    """Hosts on one switch, each a namespace, so that the machine's own network is untouched."""
    prefix = f"weightsync-bench-{secrets.token_hex(4)}"
    switch, names = f"{prefix}-switch", [f"{prefix}-{number}" for number in range(1, count + 1)]
    with afterwards(*(["sh", "-c", f"ip netns delete {name} 2>/dev/null"] for name in (switch, *names))):
        _run(f"ip netns add {switch}")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        yield [_add_host(name, switch, number, shaped) for number, name in enumerate(names, 1)]


@contextmanager
def loopback(*, isolated: bool) -> Iterator[Host]:
    """The peers listen on every address, so for them it is that of a namespace."""
    if not isolated:
        yield LOOPBACK.trainer
        return
    with hosts(1, shaped=False) as (host,):
        yield replace(LOOPBACK.trainer, launcher=host.launcher)


def _add_host(name: str, switch: str, number: int, shaped: bool) -> Host:
    host, port = Host(f"10.77.0.{number}", "eth0", ("ip", "netns", "exec", name)), f"port{number}"
    _run(f"ip netns add {name}")
    _run(f"ip -n {switch} link add name {port} type veth peer name {host.interface} netns {name}")
    _run(f"ip -n {switch} link set {port} master bridge0 up")
    _run(f"ip -n {name} address add {host.address}/24 dev {host.interface}")
    _run(f"ip -n {name} link set {host.interface} up")
    _run(f"ip -n {name} link set lo up")
    if shaped:
        # A queue shapes only what leaves it, so each direction needs one.
        _run(f"tc -n {name} qdisc add dev {host.interface} {_SHAPER}")
        _run(f"tc -n {switch} qdisc add dev {port} {_SHAPER}")
    return host


def _run(command: str) -> None:
    result = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if result.returncode != 0:
        raise BenchError(f"`{command}` failed: {' '.join(result.stderr.split())}")
