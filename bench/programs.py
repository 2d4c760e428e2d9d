"""The measuring programs that are written in C++. Each prints one JSON object."""

import json
import subprocess
from pathlib import Path
from typing import Any

from bench.errors import BenchError

FOLDER = Path(__file__).parents[1] / "build/bench"


def run(name: str, *arguments: object, row: str, target: str) -> Any:
    """`target` is the one of `make` that builds it."""
    program = FOLDER / name
    if not program.exists():
        raise BenchError(f"{program} is missing. Run `make {target}`.")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        cause = result.stderr.strip() or f"{name} ended with code {result.returncode}."
        raise BenchError(f"{row} was not measured: {cause}")
    return json.loads(result.stdout)
