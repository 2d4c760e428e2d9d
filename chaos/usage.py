"""What a process holds, and whether that stays flat."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from chaos.judge import Violation


class Usage(NamedTuple):
    kibibytes: int
    """Resident, without the pages of files, which come and go at the kernel's will."""
    descriptors: int
    threads: int


# gRPC adds to its thread pools under load, and an agent keeps a connection to each peer that it has needed.
# Both are bounded, and may come late. A leak at the rarest event of a soak would add about 70.
ALLOWED_GROWTH = Usage(kibibytes=1024, descriptors=3, threads=3)
LEAST_SAMPLES = 8


def measure(pid: int) -> Usage:
    status = Path(f"/proc/{pid}/status").read_text()
    fields = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+)", status, re.MULTILINE)}
    if "RssAnon" not in fields:
        raise Violation(f"process {pid} ended by itself")
    return Usage(
        fields["RssAnon"] + fields["RssShmem"], len(os.listdir(f"/proc/{pid}/fd")), fields["Threads"]
    )


def thread_names(pid: int) -> dict[str, int]:
    names: Counter[str] = Counter()
    for path in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names[path.read_text().strip()] += 1
    return dict(sorted(names.items()))


def floors(samples: Sequence[Usage]) -> tuple[Usage, Usage]:
    """The least of each in the second quarter, when caches have filled, and in the last.

    A leak raises the least, and what is only in use or not yet given back does not.
    """
    assert len(samples) >= LEAST_SAMPLES
    quarter = len(samples) // 4
    early, late = (
        Usage(*map(min, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return early, late


def check_flat(name: str, samples: Sequence[Usage]) -> None:
    grown = [
        f"from {early:,} to {late:,} {unit}"
        for unit, allowed, early, late in zip(Usage._fields, ALLOWED_GROWTH, *floors(samples), strict=True)
        if late - early > allowed
    ]
    if grown:
        raise Violation(f"{name} grew {' and '.join(grown)}")
