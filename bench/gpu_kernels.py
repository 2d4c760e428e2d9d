"""Row G1: runs the program that times the kernels."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError

PROGRAM = Path(__file__).parents[1] / "build/bench/gpu_kernels"


@dataclass(frozen=True)
class Pass:
    bytes: int
    """The weights that it reads, and for a copy, those that it writes too."""
    seconds: list[float]

    @property
    def rates(self) -> list[float]:
        return [self.bytes / seconds for seconds in self.seconds]


@dataclass(frozen=True)
class Kernels:
    gpu: str
    changed_share: float
    batch_blocks: int
    passes: dict[str, Pass]


def measure(mib: int, repeats: int) -> Kernels:
    if not PROGRAM.exists():
        raise BenchError(f"{PROGRAM} is missing. Run `make gpu-programs`.")
    run = subprocess.run([PROGRAM, str(mib), str(repeats)], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        cause = run.stderr.strip() or f"{PROGRAM.name} ended with code {run.returncode}."
        raise BenchError(f"G1 was not measured: {cause}")
    found = json.loads(run.stdout)
    return Kernels(**found | {"passes": {name: Pass(**each) for name, each in found["passes"].items()}})
