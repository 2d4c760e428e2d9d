"""Ctrl-C, at a chosen one of the points where Python can deliver it."""

import sys
from pathlib import Path

import weightsync

PACKAGE = str(Path(weightsync.__file__).parent)


class Interrupt:
    """Raises KeyboardInterrupt at the nth entry to a function, or return from a built-in, in the package."""

    def __init__(self, nth):
        self._left = nth
        self.place = None

    def during(self, call):
        sys.setprofile(self._count)
        try:
            return call()
        finally:
            sys.setprofile(None)

    def _count(self, frame, event, _):
        callers = (frame, frame.f_back) if event == "call" else (frame,) if event == "c_return" else ()
        if self.place or not any(each and each.f_code.co_filename.startswith(PACKAGE) for each in callers):
            return
        self._left -= 1
        if self._left < 0:
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt(self.place)
