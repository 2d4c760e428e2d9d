"""Notices when a rank's other threads free or move its tensors during a call."""

import time

from weightsync import errors
from weightsync._rank.binding import Binding

# An ordinary call is checked only after it has been idle for this long.
_IDLE_SECONDS = 0.02
# Checks are this many times their own duration apart, so that a large model spends little time on them.
_SPACING = 20


class MemoryGuard:
    """Executors use raw addresses, so the addresses are checked before a list runs, whenever that is due."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._due = 0.0
        self._least_gap = 0.0

    def start_call(self, *, serving: bool) -> None:
        """While a rank serves, its own thread runs freely, so the first list is checked too."""
        self._due = 0.0 if serving else time.monotonic() + _IDLE_SECONDS

    def postpone(self) -> None:
        """For a call that is busy, and whose caller is therefore blocked."""
        self._due = time.monotonic() + max(_IDLE_SECONDS, self._least_gap)

    def check(self) -> errors.LayoutError | None:
        if (start := time.monotonic()) < self._due:
            return None
        unmoved = self._binding.is_unmoved()
        self._least_gap = _SPACING * (time.monotonic() - start)
        self._due = time.monotonic() + self._least_gap
        if unmoved:
            return None
        return errors.LayoutError(
            "the rank's memory was freed or moved inside serving() or during a call. "
            "Change tensors between calls."
        )
