"""Notes how an engine's modules were before it finalised them. It keeps none of their weights alive."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.subclasses import is_opaque
from weightsync.layouts.attributes import Table, entries, form_of
from weightsync.layouts.cuts import plain

_ATTRIBUTE = "_weightsync_record"
_OWN = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
_TORCHS = frozenset(vars(nn.Module()))
_SMALL_BYTES = 1 << 18
_DEPTH, _LONGEST_TABLE = 5, 4096
_MOST_USERS = 8  # What more modules reach is the engine's configuration, and no module's state.


class Blank:
    """A tensor as it was, without its memory. Of a large one, only the last value is kept."""

    def __init__(self, tensor: torch.Tensor) -> None:
        data = plain(tensor)
        self.cls, self.attributes = type(tensor), dict(vars(tensor))
        self.shape, self.strides, self.dtype = tuple(data.shape), data.stride(), data.dtype
        self.device, self.storage = data.device, storage_of(data)
        self.begin = int(data.storage_offset()) * data.itemsize
        self.last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.end = self.begin + (self.last + 1) * data.itemsize * (data.numel() > 0)
        self.small = data.nbytes <= _SMALL_BYTES
        self.values = (data if self.small else data[(-1,) * data.ndim]).to("cpu", copy=True)
        self._tensor, self._address = weakref.ref(tensor), data.data_ptr()

    def is_like(self, tensor: object) -> bool:
        return _is_plain(tensor) and form_of(tensor) == (self.shape, self.strides, self.dtype)  # type: ignore[arg-type]

    def survivor(self) -> torch.Tensor | None:
        """The tensor itself, if it still exists and has the same memory."""
        tensor = self._tensor()
        return (
            tensor
            if tensor is not None and self.is_like(tensor) and tensor.data_ptr() == self._address
            else None
        )

    def around(self, data: torch.Tensor) -> torch.Tensor:
        """A tensor of its class and with its attributes, such as a `weight_loader`."""
        tensor: torch.Tensor = torch.Tensor._make_subclass(self.cls, data, False)
        vars(tensor).update(self.attributes)
        return tensor


class Before(NamedTuple):
    table: Table
    entries: dict[Any, Any]  # with a `Blank` for each tensor, and without layers


class _Record:
    """A module's own tables, and those of its helpers that hold tensors or were changed.

    It is kept on the module and refers to no other, so a module that the engine drops is freed.
    """

    __slots__ = ("tables",)  # With no `__dict__`, it is not taken for one of the module's helpers.

    def __init__(self, tables: list[Before]) -> None:
        self.tables = tables


def record_of(model: nn.Module) -> dict[nn.Module, list[Before]]:
    return {module: vars(module)[_ATTRIBUTE].tables for module in model.modules() if is_recorded(module)}


def is_recorded(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[None]:
    """Goes around the engine's first finalising of a model. Later ones are left alone."""
    if is_recorded(model):
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        reached = _snapshot(model)
    yield
    for module, tables in reached.items():
        kept = [each for place, each in enumerate(tables) if place <= len(_OWN) or _matters(each)]
        vars(module).setdefault(_ATTRIBUTE, _Record(kept))


def _snapshot(model: nn.Module) -> dict[nn.Module, list[Before]]:
    users: collections.Counter[int] = collections.Counter()
    reached = {module: list(_tables_from(module, users)) for module in model.modules()}
    blanks: dict[int, Blank] = {}
    taken: dict[int, Before] = {}

    def note(value: Any) -> Any:
        if _is_plain(value) and id(value) not in blanks:
            blanks[id(value)] = Blank(value)
        return blanks.get(id(value), value)

    def before(table: Table) -> Before:
        if id(table) not in taken:
            held = {name: note(value) for name, value in entries(table).items() if not is_layer(value)}
            taken[id(table)] = Before(table, held)
        return taken[id(table)]

    return {
        module: [
            before(table)
            for place, table in enumerate(tables)
            if place <= len(_OWN) or users[id(table)] <= _MOST_USERS
        ]
        for module, tables in reached.items()
    }


def _tables_from(module: nn.Module, users: collections.Counter[int]) -> Iterator[Table]:
    """Its attributes come first, then `_OWN`, and then its helpers' tables."""
    level: list[Table] = [vars(module), *(vars(module)[name] for name in _OWN)]
    seen = set(map(id, level))
    for _ in range(_DEPTH):
        yield from level
        values = [value for table in level for name, value in entries(table).items() if name not in _TORCHS]
        level = []
        for table in map(_table_of, values):
            if table is not None and id(table) not in seen and len(table) <= _LONGEST_TABLE:
                seen.add(id(table))
                users[id(table)] += 1
                level += [table] if users[id(table)] <= _MOST_USERS + 1 else []


def _table_of(value: Any) -> Table | None:
    if isinstance(value, dict | list | set):
        return value
    if isinstance(value, torch.Tensor | type | ModuleType | FunctionType | MethodType):
        return None
    if is_layer(value):
        return None
    table = getattr(value, "__dict__", None)
    return table if isinstance(table, dict) else None


def is_layer(value: object) -> bool:
    """A module with no tensors is a helper, as some engines' kernels are."""
    return isinstance(value, nn.Module) and any(each._parameters or each._buffers for each in value.modules())


def _matters(before: Before) -> bool:
    now = {name: value for name, value in entries(before.table).items() if not is_layer(value)}
    return now.keys() != before.entries.keys() or any(
        now[name] is not was for name, was in before.entries.items()
    )


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or is_opaque(type(value)))
