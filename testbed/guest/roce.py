"""Soft-RoCE, the kernel's RDMA over UDP, in a guest."""

import contextlib
import json
from collections.abc import Iterator

from testbed.guest.machine import Guest

DEVICE = "rxe0"
PACKET_BYTES = 1024
"""The payload of a full packet, on an Ethernet of 1,500 bytes."""
_UDP_PORT = 4791


def enable(guest: Guest) -> None:
    guest.shell(
        f"""
        grep -qw weightsync.guest /proc/cmdline
        modprobe -a rdma_rxe rdma_ucm
        rdma link add {DEVICE} type rxe netdev eth0
        """
    )


def received_packets(guest: Guest) -> int:
    """The device's own count."""
    return int(guest.run(["cat", f"/sys/class/infiniband/{DEVICE}/ports/1/hw_counters/rcvd_pkts"]))


def cut(guest: Guest) -> contextlib.AbstractContextManager[None]:
    """No RoCE packet reaches the guest in the block. TCP is untouched."""
    return _dropping(guest, "")


def stall(guest: Guest, after_bytes: int) -> contextlib.AbstractContextManager[None]:
    """Holds a transfer to the guest part-way. Small packets, which make and end connections, still pass."""
    return _dropping(guest, f"meta length > {PACKET_BYTES} quota over {after_bytes} bytes")


def dropped_packets(guest: Guest) -> int:
    """By the `cut` or `stall` that is in force."""
    listed = json.loads(guest.run(["nft", "--json", "list", "counter", "ip", "roce", "dropped"]))
    return int(listed["nftables"][-1]["counter"]["packets"])


@contextlib.contextmanager
def _dropping(guest: Guest, condition: str) -> Iterator[None]:
    commands = (
        "add table ip roce",
        "add counter ip roce dropped",
        "add chain ip roce input { type filter hook input priority 0; }",
        f"add rule ip roce input udp dport {_UDP_PORT} {condition} counter name dropped drop",
    )
    guest.run(["nft", "; ".join(commands)])
    try:
        yield
    finally:
        guest.run(["nft", "delete table ip roce"])
