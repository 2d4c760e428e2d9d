"""What the machine can do at best: one copy in memory, and `iperf3` on the link."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bench.errors import BenchError
from bench.network import LONG_BITS_PER_SECOND, LONG_ROUND_TRIP_SECONDS, Link, inside

_IPERF_SECONDS = 2
_ROUND_TRIPS = 5


@dataclass(frozen=True)
class LongLink:
    shaped_bytes_per_second: float
    iperf_bytes_per_second: float
    """Of eight streams, after slow start. It shows what the delaying tool can carry."""
    round_trip_seconds: float


@contextmanager
def one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_core()
def copy_seconds(elements: int, repeats: int) -> list[float]:
    """One bf16 `copy_` on one core, between buffers whose pages are already faulted in."""
    source, target = torch.ones(elements, dtype=torch.bfloat16), torch.ones(elements, dtype=torch.bfloat16)
    seconds = []
    for _ in range(1 + repeats):
        start = time.monotonic()
        target.copy_(source)
        seconds.append(time.monotonic() - start)
    return seconds[1:]


def iperf_bytes_per_second(link: Link, *options: str) -> float:
    """By default one TCP stream, from the trainer's host to the engine's, as its receiver counts it."""
    address = link.engine.address
    serve = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", address, "--idle-timeout", "30"]
    send = ["iperf3", "--client", address, "--json", "--time", str(_IPERF_SECONDS), *options]
    with subprocess.Popen([*link.engine.launcher, *serve], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            server.stdout.readline()  # It prints its banner once it is listening.
            client = subprocess.run([*link.trainer.launcher, *send], stdout=subprocess.PIPE, timeout=30)
        finally:
            server.kill()
    result = json.loads(client.stdout)
    if "error" in result:
        raise BenchError(f"iperf3 failed: {result['error']}")
    return float(result["end"]["sum_received"]["bits_per_second"]) / 8


def rails_bytes_per_second(link: Link) -> float:
    """The sum of one `iperf3` on each rail, all at once."""
    rails = list(map(Link, link.trainer.rails, link.engine.rails))
    with ThreadPoolExecutor(len(rails)) as pool:
        return sum(pool.map(iperf_bytes_per_second, rails))


def round_trip_seconds(link: Link) -> float:
    """The quickest of a few TCP handshakes."""
    with inside(link.engine.namespace):
        listener = socket.create_server((link.engine.address, 0))
    seconds = []
    with listener, inside(link.trainer.namespace):
        for _ in range(_ROUND_TRIPS):
            with socket.socket() as caller:
                caller.settimeout(10)
                start = time.monotonic()
                caller.connect(listener.getsockname())
                seconds.append(time.monotonic() - start)
    return min(seconds)


def long_link(link: Link) -> LongLink:
    if (seconds := round_trip_seconds(link)) < LONG_ROUND_TRIP_SECONDS:
        raise BenchError(
            f"the long link's round trip takes {seconds * 1e3:.1f} ms, "
            f"and should take {LONG_ROUND_TRIP_SECONDS * 1e3:g} or more."
        )
    steady = iperf_bytes_per_second(link, "--parallel", "8", "--omit", "2")
    return LongLink(LONG_BITS_PER_SECOND / 8, steady, seconds)
