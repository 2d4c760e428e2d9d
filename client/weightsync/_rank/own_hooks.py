"""Lets a target bring hooks of its own, which run whatever hooks its `Subscriber` is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

Hook = Callable[[], object] | None


class OwnHooks(ABC):
    quantization: Mapping[str, Any] | None = None
    """What its `Subscriber` takes for `quantization=`, unless it is given one."""

    @abstractmethod
    def prepare(self) -> None:
        """Runs before an update's first write, after the user's `before_update` has made the memory ready."""

    @abstractmethod
    def refresh(self) -> None:
        """Runs once the update is verified, before the user's `after_update`."""


def around(target: object, before: Hook, after: Hook) -> tuple[Hook, Hook]:
    if not isinstance(target, OwnHooks):
        return before, after

    def first() -> object:
        result = before and before()
        target.prepare()
        return result

    def last() -> object:
        target.refresh()
        return after and after()

    return first, last
