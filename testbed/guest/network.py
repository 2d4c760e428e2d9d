"""A switch for guests, in a network namespace that has no way out."""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterator
from typing import IO

from testbed.errors import Error
from testbed.sandbox import Sandbox, run
from testbed.waiting import until

SUBNET = ipaddress.IPv4Network("10.78.0.0/24")
GATEWAY = str(SUBNET[1])
"""This machine's address there."""
_CLONE_NEWNET = 0x40000000


class Network:
    """The namespace has no name, so it goes when the sandbox's processes do."""

    def __init__(self, sandbox: Sandbox) -> None:
        log = sandbox.folder / "network.log"
        holder = sandbox.spawn(["unshare", "--net", "sleep", "infinity"], log, os.environ)
        self._namespace = f"/proc/{holder.pid}/ns/net"

        def unshared() -> bool:
            if holder.poll() is not None:
                raise Error(f"Cannot make a network namespace: {log.read_text()}")
            return os.readlink(self._namespace) != os.readlink("/proc/self/ns/net")

        until(unshared, "a network namespace")
        self.launcher = ["nsenter", f"--net={self._namespace}"]
        """Put before a command to run it on this machine, but on the guests' network."""
        self._numbers = itertools.count(2)
        self._ip(
            "link set lo up",
            "link add name switch up type bridge",
            f"address add {GATEWAY}/{SUBNET.prefixlen} dev switch",
        )

    def add_port(self) -> tuple[str, ipaddress.IPv4Address]:
        """A tap on the switch, and an address for the guest behind it."""
        number = next(self._numbers)
        self._ip(f"tuntap add tap{number} mode tap", f"link set tap{number} master switch up")
        return f"tap{number}", SUBNET[number]

    def add_route(self, subnet: str, guest: str) -> None:
        self._ip(f"route add {subnet} via {guest}")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread there. The sockets, threads and processes that it makes stay there."""
        with open("/proc/thread-self/ns/net") as outside, open(self._namespace) as inside:
            _enter(inside)
            try:
                yield
            finally:
                _enter(outside)

    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        with self.entered():
            return socket.create_connection((address, port), timeout)

    def _ip(self, *commands: str) -> None:
        run([*self.launcher, "ip", "-batch", "-"], input="\n".join(commands) + "\n")


def _enter(namespace: IO[str]) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
        raise Error(f"Cannot change the network namespace: {os.strerror(ctypes.get_errno())}.")
