"""What the machine can do at best: one copy in memory, and `iperf3` on the link."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bench.errors import BenchError
from bench.network import Link

_IPERF_SECONDS = 2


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


def iperf_bytes_per_second(link: Link) -> float:
    """One TCP stream from the trainer's host to the engine's, as its receiver counts it."""
    address = link.engine.address
    serve = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", address, "--idle-timeout", "30"]
    send = ["iperf3", "--client", address, "--json", "--time", str(_IPERF_SECONDS)]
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
