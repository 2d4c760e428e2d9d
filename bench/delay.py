"""A long wire, for kernels without netem: each packet from one TUN device leaves another a fixed time later.

It makes the devices in its own network namespace and prints a line. It then runs from the first line of its
input, which says that they are up, to the end.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

DEVICES = ("wire0", "wire1")

# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x1, 0x2
_MOST_BYTES = 66_000


def _open(name: str) -> int:
    """With segmentation offload, a run of up to 64 KiB passes as one packet, whatever the MTU."""
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR)
    fcntl.ioctl(device, _TUNSETIFF, request)
    fcntl.ioctl(device, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return device


def main(seconds: float) -> None:
    first, second = map(_open, DEVICES)
    opposite = {first: second, second: first}
    print(flush=True)
    sys.stdin.readline()  # Until the devices are up, they would poll as readable.
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for source in select.select([first, second, sys.stdin.fileno()], [], [], wait)[0]:
            if source not in opposite:
                return
            with contextlib.suppress(BlockingIOError):
                packet = os.read(source, _MOST_BYTES)
                on_the_way.append((time.monotonic() + seconds, opposite[source], packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, target, packet = on_the_way.popleft()
            os.write(target, packet)


if __name__ == "__main__":
    main(float(sys.argv[1]))
