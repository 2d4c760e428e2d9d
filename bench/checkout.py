"""Another build of WeightSync, whose own client and agent run this benchmark's workloads."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import weightsync
from bench.errors import BenchError

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Checkout:
    root: Path

    @property
    def client(self) -> Path:
        return self.root / "client/weightsync"

    @property
    def agent(self) -> Path:
        return self.client / "bin/weightsync-agent"

    @property
    def name(self) -> str:
        """Its commit, if git knows it."""
        commit = (self.root / ".git").exists() and _git(self.root, "describe", "--always", "--dirty")
        return commit or str(self.root)

    @property
    def launcher(self) -> tuple[str, ...]:
        """Put before a Python interpreter, to make it import this checkout's client.

        An editable install redirects the import whatever the path says, and `-S` keeps it from loading.
        """
        path = os.pathsep.join([str(self.client.parent), *sys.path])
        return ("env", f"PYTHONPATH={path}", "sh", "-c", 'exec "$0" -S "$@"')

    @contextmanager
    def starting_agents(self) -> Iterator[None]:
        """Agents that are started or configured in the block are this checkout's."""
        with mock.patch.dict(os.environ, WEIGHTSYNC_AGENT=str(self.agent)):
            yield

    def require_client(self, imported: Path) -> None:
        if imported.resolve() != self.client.resolve():
            raise BenchError(f"a rank imported {imported}, and should have imported {self.client}.")


def imported_client(_rank: object) -> Path:
    """Runs in a rank."""
    return Path(weightsync.__file__).parent


def find(text: str, repository: Path = ROOT) -> Checkout:
    """`text` is the folder of a built checkout, or a commit of `repository`, which is then built."""
    checkout = Checkout(Path(text).resolve()) if Path(text).is_dir() else _build(text, repository)
    if not checkout.agent.exists():
        raise BenchError(f"{checkout.agent} is missing. Run `make binaries` in {checkout.root}.")
    return checkout


def _build(revision: str, repository: Path) -> Checkout:
    commit = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not commit:
        raise BenchError(f"{revision!r} is neither a folder nor a commit of {repository}.")
    root = repository / "build/against" / commit[:12]
    steps: list[list[str | Path]] = [
        ["git", "-C", root, "checkout", "--quiet", "--detach", commit],
        ["make", "-C", root, "binaries"],
    ]
    if not root.exists():
        steps.insert(0, ["git", "clone", "--quiet", "--shared", "--no-checkout", repository, root])
    for step in steps:
        # Standard output is for the results alone.
        if code := subprocess.run(step, stdout=2, check=False).returncode:
            raise BenchError(f"`{' '.join(map(str, step))}` ended with code {code}.")
    return Checkout(root)


def _git(folder: Path, *arguments: str) -> str:
    """Its output, or nothing if it fails."""
    result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else ""
