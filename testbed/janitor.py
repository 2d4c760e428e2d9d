"""Run as a script: when standard input closes, kills the process groups listed there and removes a folder.

The parent-death signal would not do: it follows a thread, and misses grandchildren.
"""

import contextlib
import os
import shutil
import signal
import sys
import time


def main(folder: str) -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    # A dying process may still add a file.
    for _ in range(50):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
