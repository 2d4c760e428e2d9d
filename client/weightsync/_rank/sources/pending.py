"""Lets a callable source name work that must be done before a publish, and before no other call."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

_T = TypeVar("_T")
Work = Callable[[], None]
_collected: ContextVar[list[Work]] = ContextVar("pending")


def before_publish(work: Work) -> None:
    """Every rank runs it once for a publish, so it may be a collective. It must move no tensor."""
    _collected.get([]).append(work)


def collect(evaluate: Callable[[], _T]) -> tuple[_T, list[Work]]:
    """What `evaluate` returns, and the work that it names."""
    context = copy_context()
    context.run(_collected.set, pending := list[Work]())
    return context.run(evaluate), pending
