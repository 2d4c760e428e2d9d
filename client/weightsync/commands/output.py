"""What the commands print."""

import contextlib
import json
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

_FIRST_WORD_SECONDS = 1.0
_LOG_SECONDS = 10.0


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def plain(text: str) -> str:
    """Names come from other processes, and must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextlib.contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """Says on standard error what takes so long: on a terminal in one line, and elsewhere now and then."""
    terminal, start, done = sys.stderr.isatty(), time.monotonic(), threading.Event()

    def speak() -> None:
        delay, spoke = _FIRST_WORD_SECONDS, False
        while not done.wait(delay):
            line = plain(f"[{duration(time.monotonic() - start)}] {describe()}")
            if terminal:
                line = "\r\x1b[K" + line[: shutil.get_terminal_size().columns - 1]
            print(line, end="" if terminal else "\n", file=sys.stderr, flush=True)
            delay, spoke = _FIRST_WORD_SECONDS if terminal else _LOG_SECONDS, True
        if terminal and spoke:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    speaker = threading.Thread(target=speak, daemon=True)
    speaker.start()
    try:
        yield
    finally:
        done.set()
        speaker.join()
