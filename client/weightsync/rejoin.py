"""Brings an idle rank back after its agent has restarted.

The next publish waits for the engines, and in a synchronous loop they make no call until it has returned.
"""

import threading
import time
import weakref
from collections.abc import Callable

SECONDS = 0.5


def keep_trying(attempt: Callable[[], bool]) -> None:
    """Calls the method now and then, until it returns False or nothing else refers to its object."""
    reference = weakref.WeakMethod(attempt)

    def run() -> None:
        while (method := reference()) is not None and method():
            del method
            time.sleep(SECONDS)

    threading.Thread(target=run, name="weightsync-rejoin", daemon=True).start()
