"""The hosts of the trainer and the engines: loopback, or namespaces with shaped links between them."""

import ctypes
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bench import delay
from bench.errors import BenchError
from weightsync.demo.cleanup import afterwards

BITS_PER_SECOND = 10**9
RAILS = 2
LONG_BITS_PER_SECOND = 2 * 10**9
LONG_ROUND_TRIP_SECONDS = 0.05
"""The long link holds 12.5 MB, three times the most that Linux lets one connection buffer by default."""

_LONG_MTU = 9000
_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    launcher: tuple[str, ...] = ()
    """Put before a command to run it on this host."""
    namespace: str | None = None
    rails: tuple["Host", ...] = ()
    """The same host on further networks. If it has any, they carry the weights."""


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
def inside(namespace: str | None) -> Iterator[None]:
    """Sockets and children that this thread makes in the block belong to the network namespace, if any."""
    if namespace is None:
        yield
        return
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{namespace}") as there:
        _enter(there.fileno())
        try:
            yield
        finally:
            _enter(home.fileno())


@contextmanager
def hosts(count: int, shaped: bool = True) -> Iterator[list[Host]]:
    """Hosts on one switch, each a namespace, so that the machine's own network is untouched."""
    with _namespaces(count) as (switch, *names):
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        yield [_add_host(name, switch, number, shaped) for number, name in enumerate(names, 1)]


@contextmanager
def hosts_with_rails() -> Iterator[list[Host]]:
    """Two hosts on a switch, and `RAILS` more shaped links straight between them."""
    with hosts(2) as (first, second):
        rails = []
        for number in range(1, RAILS + 1):
            name = f"eth{number}"
            _run(f"ip -n {first.namespace} link add {name} type veth peer {name} netns {second.namespace}")
            rails.append(
                [
                    _bring_up(replace(host, address=f"10.77.{number}.{end}", interface=name), BITS_PER_SECOND)
                    for end, host in enumerate((first, second), 1)
                ]
            )
        yield [replace(host, rails=tuple(own)) for host, *own in zip((first, second), *rails, strict=True)]


@contextmanager
def distant_hosts() -> Iterator[list[Host]]:
    """Two hosts at the ends of the long link, which has half of its round trip in each direction."""
    with _namespaces(2) as (middle, *names):
        tool = [sys.executable, "-I", delay.__file__, str(LONG_ROUND_TRIP_SECONDS / 2)]
        with subprocess.Popen(
            ["ip", "netns", "exec", middle, *tool],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        ) as wire:
            assert wire.stdin is not None
            assert wire.stdout is not None
            if not wire.stdout.readline():
                raise BenchError("the long link could not be made. It needs /dev/net/tun.")
            ends = [_host(name, number) for number, name in enumerate(names, 1)]
            for device, end in zip(delay.DEVICES, ends, strict=True):
                _run(f"ip -n {middle} link set {device} netns {end.namespace} name {end.interface}")
                _run(f"ip -n {end.namespace} link set {end.interface} mtu {_LONG_MTU} txqueuelen 10000")
                _bring_up(end, LONG_BITS_PER_SECOND)
            wire.stdin.write(b"\n")
            yield ends
            if lost := sum(map(_dropped, ends)):
                raise BenchError(f"the delaying tool fell behind and lost {lost:,} packets. Is the CPU busy?")


@contextmanager
def loopback(*, isolated: bool) -> Iterator[Host]:
    """The peers listen on every address, so for them it is that of a namespace."""
    if not isolated:
        yield LOOPBACK.trainer
        return
    with hosts(1, shaped=False) as (host,):
        yield replace(LOOPBACK.trainer, launcher=host.launcher, namespace=host.namespace)


@contextmanager
def _namespaces(count: int) -> Iterator[list[str]]:
    """One for what lies between the hosts, and then one for each."""
    prefix = f"weightsync-bench-{secrets.token_hex(4)}"
    names = [f"{prefix}-{part}" for part in ("switch", *range(1, count + 1))]
    with afterwards(*(["sh", "-c", f"ip netns delete {name} 2>/dev/null"] for name in names)):
        for name in names:
            _run(f"ip netns add {name}")
            _run(f"ip -n {name} link set lo up")
        yield names


def _host(name: str, number: int) -> Host:
    return Host(f"10.77.0.{number}", "eth0", ("ip", "netns", "exec", name), name)


def _add_host(name: str, switch: str, number: int, shaped: bool) -> Host:
    host, port = _host(name, number), f"port{number}"
    _run(f"ip -n {switch} link add name {port} type veth peer name {host.interface} netns {name}")
    _run(f"ip -n {switch} link set {port} master bridge0 up")
    if shaped:
        _shape(switch, port, BITS_PER_SECOND)
    return _bring_up(host, BITS_PER_SECOND if shaped else None)


def _bring_up(host: Host, bits_per_second: int | None) -> Host:
    _run(f"ip -n {host.namespace} address add {host.address}/24 dev {host.interface}")
    _run(f"ip -n {host.namespace} link set {host.interface} up")
    if bits_per_second:
        _shape(f"{host.namespace}", host.interface, bits_per_second)
    return host


def _shape(namespace: str, interface: str, bits_per_second: int) -> None:
    """A queue shapes only what leaves it, so each direction needs one."""
    # The burst passes unshaped, so it is kept to 1 ms of the link: a whole delta takes only about 40.
    shaper = f"tbf rate {bits_per_second}bit burst {128 * bits_per_second // 10**9}kb latency 50ms"
    _run(f"tc -n {namespace} qdisc add dev {interface} root {shaper}")


def _dropped(host: Host) -> int:
    """By the device, and not by its shaper."""
    (device,) = json.loads(_run(f"ip -n {host.namespace} -json -stats link show {host.interface}"))
    return sum(device["stats64"][direction]["dropped"] for direction in ("rx", "tx"))


def _enter(descriptor: int) -> None:
    if _LIBC.setns(descriptor, _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def _run(command: str) -> str:
    result = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if result.returncode != 0:
        raise BenchError(f"`{command}` failed: {' '.join(result.stderr.split())}")
    return result.stdout
