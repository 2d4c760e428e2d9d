"""Samples of where some processes spend CPU time, taken by Linux's `perf`."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError

_HERTZ = 1999
_LINE = re.compile(r" *(-?\d+) +([\d.]+): +(\d+) +([0-9a-f]+) (.*) \((.*?)(?: \(deleted\))?\)$")


@dataclass(frozen=True)
class Sample:
    pid: int
    time: float
    """CLOCK_MONOTONIC, as `time.monotonic` gives it."""
    nanoseconds: int
    """The CPU time that it stands for."""
    in_linux: bool
    symbol: str
    file: str


def require() -> None:
    if shutil.which("perf") is None:
        raise BenchError("perf is missing. Install linux-perf.")


@contextmanager
def recording(path: Path) -> Iterator[None]:
    """Samples the whole machine during the block. Attaching to a process fails if a thread ends just then."""
    command = ["perf", "record", "--quiet", "--event", "cpu-clock", "--freq", str(_HERTZ), "--period"]
    command += ["--all-cpus", "--clockid", "monotonic", "--no-buildid", "--output", str(path)]
    # perf starts the shell once it is sampling, and stops when the shell's input ends, however we end.
    command += ["--", "sh", "-c", "echo; read -r _ || true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as recorder:
        assert recorder.stdout is not None
        if not recorder.stdout.readline():
            raise BenchError("perf could not sample the ranks and agents. It needs root, or CAP_PERFMON.")
        yield
    if recorder.returncode != 0:
        raise BenchError(f"perf record ended with code {recorder.returncode}.")


def samples(path: Path) -> list[Sample]:
    command = ["perf", "script", "--input", str(path), "--fields", "pid,time,period,ip,sym,dso"]
    offline = os.environ | {"DEBUGINFOD_URLS": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=offline, check=False)
    if result.returncode != 0 or not result.stdout:
        raise BenchError(f"perf took no samples. {result.stderr.strip()}")
    return [parse(line) for line in result.stdout.splitlines()]


def parse(line: str) -> Sample:
    if (found := _LINE.match(line)) is None:
        raise BenchError(f"perf script printed {line!r}, which is not a sample.")
    pid, time, period, address, symbol, file = found.groups()
    return Sample(int(pid), float(time), int(period), int(address, 16) >= 2**63, symbol, Path(file).name)
