"""How an engine's errors cross its server as text, and which of them are worth another try."""

import logging
import re
import time
from collections.abc import Iterable

from weightsync import errors
from weightsync._rank.connection import Superseded

PAUSE_SECONDS = 10.0
"""A server that a driver has paused waits this long for its next call, and then resumes if it can."""

_KINDS = "SpecError", "LayoutError", "CheckError", "BudgetError", "Timeout", "Unavailable"
_NAMED = re.compile(rf"\b({'|'.join(_KINDS)}): (.*)", re.DOTALL)
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 5.0
_log = logging.getLogger("weightsync")

LAPSED = errors.Unavailable(
    f"the server ended its pause after {PAUSE_SECONDS:g} s without a call from the driver."
)


class EngineFault(errors.Unavailable):
    """A failure of the engine itself, which waiting for an agent will not mend."""


class EngineSilent(errors.Timeout):
    """The engine's server did not answer."""


def transient(error: BaseException) -> bool:
    lasting = EngineFault | EngineSilent | Superseded
    return isinstance(error, errors.Unavailable | errors.Timeout) and not isinstance(error, lasting)


def worst(failures: Iterable[errors.Error | None]) -> errors.Error:
    """The error to report, preferring one that is not transient. At least one must not be None."""
    return min(filter(None, failures), key=transient)


def describe(error: BaseException) -> str:
    public = (kind for kind in _KINDS if isinstance(error, getattr(errors, kind)))
    own = type(error).__name__
    return f"{own if isinstance(error, Superseded) else next(public, own)}: {error}"


def root_cause(descriptions: Iterable[str | None]) -> str | None:
    """Prefers any other error to `Unavailable`, which is how one rank's failure shows on the rest."""
    return min(filter(None, descriptions), key=lambda text: text.startswith("Unavailable"), default=None)


def named_in(text: str) -> errors.Error | None:
    """The error that `describe` wrote somewhere in `text`."""
    named = _NAMED.search(text.partition("', please check the stack trace")[0])
    return getattr(errors, named[1])(named[2]) if named else None


def from_engine(error: BaseException) -> errors.Error:
    if isinstance(error, errors.Error):
        return error
    return named_in(str(error)) or EngineFault(describe(error))


class Retries:
    """Exponential back-off, with a timeout that runs from the first failure."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._wait = _FIRST_WAIT

    def wait_after(self, error: BaseException, timeout: float) -> float | None:
        """How many seconds to wait before the next try, or None if there is to be none."""
        self._first = self._first or time.monotonic()
        left = self._first + timeout - time.monotonic()
        if not transient(error) or left <= 0:
            return None
        _log.warning("Trying again for up to %.0f s: %s", left, error)
        wait, self._wait = min(self._wait, left), min(2 * self._wait, _LONGEST_WAIT)
        return wait
