"""Leaving nothing behind, however the process ends."""

import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack, as Ctrl-C does."""
    # An ignored signal stays ignored, so that `nohup` works.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def afterwards(*commands: Sequence[str]) -> Iterator[None]:
    """Runs `commands` when the block ends, even by SIGKILL: a shell waits for our pipe to close."""
    script = "; ".join(["read -r _", *map(shlex.join, commands)])
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True):
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="weightsync-")
    with afterwards(["rm", "-rf", "--", folder]):
        yield Path(folder)
