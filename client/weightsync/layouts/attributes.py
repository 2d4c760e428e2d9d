"""Every place where an engine's model keeps tensors. What it derives is often a plain attribute."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from weightsync._rank.sources.overlap import Region, overlaps_itself, storage_of
from weightsync._rank.sources.subclasses import is_opaque

Table = dict[Any, Any] | list[Any] | tuple[Any, ...] | set[Any]

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


def tables_of(module: nn.Module) -> Iterator[Table]:
    """Its attributes, those of its helpers such as a kernel's, and the containers in both at any depth."""
    seen: set[int] = set()

    def nested(table: Table) -> Iterator[Table]:
        if id(table) not in seen:
            seen.add(id(table))
            yield table
            for value in entries(table).values():
                if isinstance(value, dict | list | tuple):
                    yield from nested(value)

    yield vars(module)
    for name, value in list(vars(module).items()):
        if name in _TORCHS_OWN or isinstance(value, torch.Tensor | nn.Module | ModuleType):
            continue
        if isinstance(value, dict | list | tuple):
            yield from nested(value)
        elif isinstance(table := getattr(value, "__dict__", None), dict):
            yield from nested(table)


def all_tables(model: nn.Module) -> list[Table]:
    return list({id(table): table for module in model.modules() for table in tables_of(module)}.values())


def entries(table: Table) -> dict[Any, Any]:
    if isinstance(table, set):
        return dict.fromkeys(table, True)
    return dict(table) if isinstance(table, dict) else dict(enumerate(table))


def put_back(table: Table, before: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the entries that had been replaced. It touches no others, as threads may be reading them."""
    now = entries(table)
    replaced = {name: value for name, value in before.items() if now.get(name) is not value}
    if isinstance(table, tuple) or (list(now) == list(before) and not replaced):
        return {}
    if isinstance(table, list):
        table[:] = before.values()
        return replaced
    if isinstance(table, set):
        table.clear()
        table.update(before)
        return replaced
    if [name for name in now if name in before] != list(before):  # The order of parameters matters.
        table.clear()
    for name in table.keys() - before.keys():
        del table[name]
    table.update(before)
    return replaced


def held_in(table: Table) -> dict[Any, torch.Tensor]:
    """Those of its entries that are tensors in plain memory."""
    return {name: value for name, value in entries(table).items() if has_memory(value)}


def has_memory(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        return False
    return not is_opaque(type(value)) and value.numel() > 0 and value.data_ptr() != 0


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if type(a).__torch_dispatch__ is not type(b).__torch_dispatch__:
        return False
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)


def form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded view cannot be written, and the elements that it repeats can."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (a, b.to(a.device))))


def _region(tensor: torch.Tensor) -> Region:
    return Region.of(tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride())


def spans(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    """Whether `inner` begins and ends within `outer`, which has the same storage."""
    a, b = _region(outer), _region(inner)
    return outer.numel() > 0 and a.address <= b.address and b.end <= a.end


def views_among(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The keys of those that lie wholly inside another. Of two that are as large, the later is the view."""
    views = set()
    outer: dict[int, list[torch.Tensor]] = defaultdict(list)
    for key, tensor in sorted(held_in(dict(tensors)).items(), key=lambda item: -item[1].nbytes):
        others, region = outer[storage_of(tensor)], _region(tensor)
        if any(spans(other, tensor) for other in others):
            views.add(key)
        elif region.end - region.address == tensor.nbytes:
            others.append(tensor)
    return views


@contextlib.contextmanager
def keeping_addresses(model: nn.Module, *, parameters: bool = True) -> Iterator[None]:
    """A tensor that the block replaces by one like it stays, with the new values: a CUDA graph reads it.

    Keeping `parameters` takes room for a second copy of each that is replaced.
    """
    weights = {storage_of(parameter) for parameter in held_in(dict(model.named_parameters())).values()}
    registered = {id(module._parameters) for module in model.modules()}
    before = [
        (table, name, tensor, tensor.data)
        for table in all_tables(model)
        for name, tensor in held_in(table).items()
        # Writing through any other view of a parameter would change the parameter.
        if (parameters if id(table) in registered else storage_of(tensor) not in weights)
    ]
    yield
    for table, name, tensor, memory in before:
        new = entries(table).get(name)
        if not has_memory(new):
            continue
        assert new is not None
        alike = (new.shape, new.dtype, new.device) == (memory.shape, memory.dtype, memory.device)
        if alike and storage_of(new) != storage_of(memory) and not overlaps_itself(_region(memory)):
            with torch.inference_mode():
                memory.copy_(new)
            if new is tensor:
                tensor.data = memory
            if isinstance(table, dict | list):
                table[name] = tensor
