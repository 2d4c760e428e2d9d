"""What a run leaves behind when it fails."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_GDB_SECONDS = 60


class Logs:
    """A new folder in `parent`. Its journal has a line for each call and each fault."""

    def __init__(self, parent: Path, name: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
        self._journal = (self.folder / "journal.log").open("w", buffering=1)
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def note(self, line: str) -> None:
        print(f"{self.seconds:8.2f} {line}", file=self._journal)

    @contextlib.contextmanager
    def as_stderr(self, name: str) -> Iterator[None]:
        """For the children that are started in the block."""
        sys.stderr.flush()
        own = os.dup(2)
        try:
            with (self.folder / name).open("a") as file:
                os.dup2(file.fileno(), 2)
            yield
        finally:
            os.dup2(own, 2)
            os.close(own)

    def save_stacks(self, name: str, pid: int) -> None:
        """If gdb is installed."""
        if shutil.which("gdb"):
            command = ["gdb", "-nx", "-iex", "set debuginfod enabled off", "-batch", "-p", str(pid)]
            with (self.folder / name).open("w") as file, contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [*command, "-ex", "thread apply all backtrace"],
                    stdout=file,
                    stderr=file,
                    timeout=_GDB_SECONDS,
                    check=False,
                )

    def close(self, keep: bool) -> None:
        self._journal.close()
        if keep:
            print(f"The logs are in {self.folder}.")
        else:
            shutil.rmtree(self.folder)
