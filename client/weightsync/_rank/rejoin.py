"""Brings an idle rank back after its agent has restarted.

The next publish waits for the engines, and in a synchronous loop they make no call until it has returned.
"""

import threading
import time
import weakref
from collections.abc import Callable

from weightsync import errors

SECONDS = 0.5
# A refusal is for the next call to raise. It may pass, as when a resource is deleted and applied again.
SECONDS_AFTER_REFUSAL = 3.0


def keep_trying(attempt: Callable[[], bool]) -> None:
    """Calls the method now and then, until it returns False or nothing else refers to its object."""
    reference = weakref.WeakMethod(attempt)

    def pause() -> float | None:
        try:
            method = reference()
            return SECONDS if method is not None and method() else None
        except errors.Error as error:
            return SECONDS if isinstance(error, errors.Unavailable) else SECONDS_AFTER_REFUSAL

    def run() -> None:
        while (seconds := pause()) is not None:
            time.sleep(seconds)

    threading.Thread(target=run, name="weightsync-rejoin", daemon=True).start()
