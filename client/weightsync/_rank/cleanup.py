"""Tidying up that Ctrl-C cannot skip."""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def with_cleanup(action: Callable[[], _T], cleanup: Callable[[], object]) -> _T:
    """`cleanup` runs twice, because an interrupt may cut a `finally` short too. It must be idempotent."""
    try:
        try:
            return action()
        finally:
            cleanup()
    finally:
        cleanup()
