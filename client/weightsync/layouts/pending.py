"""Lets a callable source name work that must be done before a publish, and at no other look."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Work = Callable[[], None]
_collected: ContextVar[list[Work]] = ContextVar("pending")


def before_publish(work: Work) -> None:
    """Every rank runs it once for a publish, so it may be a collective. It must move no tensor."""
    _collected.get([]).append(work)


@contextlib.contextmanager
def collecting() -> Iterator[list[Work]]:
    token = _collected.set(pending := list[Work]())
    try:
        yield pending
    finally:
        _collected.reset(token)
