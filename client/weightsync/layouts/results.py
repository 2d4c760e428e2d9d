"""Pairs what an engine's code has just made with what the live model holds in the same place."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from weightsync.layouts.attributes import entries, has_memory, same_bits
from weightsync.layouts.record import is_layer

Path = tuple[Any, ...]
"""The number of a table, and the names that lead on from it."""

_DEPTH = 10
_NO_WEIGHTS = (
    type,
    ModuleType,
    torch.Stream,
    torch.Event,
    type(threading.Lock()),
    weakref.ref,
    torch.Generator,
)


class Result(NamedTuple):
    """A tensor, a number, or a handle to memory that only a kernel can read."""

    new: Any
    live: Any  # None if the model has nothing there

    @property
    def is_tensor(self) -> bool:
        return has_memory(self.new)

    @property
    def fits(self) -> bool:
        """Whether the live tensor can take the new one's values."""
        return has_memory(self.live) and (self.new.shape, self.new.dtype) == (
            self.live.shape,
            self.live.dtype,
        )

    def equals(self, other: "Result | None") -> bool:
        if other is None or self.is_tensor != other.is_tensor:
            return False
        if self.is_tensor:
            return same_bits(self.new, other.new)
        return self.new is other.new or (
            not isinstance(self.new, torch.Tensor) and (self.new == other.new) is True
        )


def pairs(path: Path, new: Any, live: Any, above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Result]]:
    if isinstance(new, torch.Tensor):
        if new.numel() > 0:
            yield path, Result(new.data, live.data if isinstance(live, torch.Tensor) else live)
    elif new is live or isinstance(new, _NO_WEIGHTS) or id(new) in above or len(above) > _DEPTH:
        return
    elif (parts := _parts(new)) is None:
        yield path, Result(new, live)
    else:
        theirs = _parts(live) or {}
        for name, part in parts.items():
            yield from pairs((*path, name), part, theirs.get(name), (*above, id(new)))


def follow(value: Any, names: Path) -> Any:
    for name in names:
        value = (_parts(value) or {}).get(name)
    return value


def can_set(owner: Any, name: Any) -> bool:
    if isinstance(owner, FunctionType):
        return name in owner.__code__.co_freevars
    return not isinstance(owner, tuple | functools.partial | MethodType) and _parts(owner) is not None


def set_part(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, FunctionType):
        (owner.__closure__ or ())[owner.__code__.co_freevars.index(name)].cell_contents = value
    elif isinstance(owner, dict | list):
        owner[name] = value
    else:
        object.__setattr__(owner, name, value)


def _parts(value: Any) -> dict[Any, Any] | None:
    """None for what cannot be taken apart. An object with a destructor owns what Python cannot see."""
    if isinstance(value, dict | list | tuple):
        return entries(value)
    if isinstance(value, FunctionType):
        parts = dict(enumerate(value.__defaults__ or ()))
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                parts[name] = cell.cell_contents  # type: ignore[index]
        return parts
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if is_layer(value):
        return {"parameters": value._parameters, "buffers": value._buffers}
    if isinstance(value, torch.Tensor | torch.ScriptObject) or hasattr(type(value), "__del__"):
        return None
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    if not slots and not hasattr(value, "__dict__"):
        return None
    return {name: getattr(value, name, None) for name in slots if name[:2] != "__"} | getattr(
        value, "__dict__", {}
    )
