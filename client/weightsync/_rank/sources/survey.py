"""Asks every tensor of a source how it is shaped and where it lies. `SourceCache` skips this."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from weightsync._rank.sources import checks
from weightsync._rank.sources.flat_slice import FlatSlice
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import is_dtensor
from weightsync._rank.sources.sharding import local_of
from weightsync._rank.sources.subclasses import weight_attribute

_RUN = 256
_DTYPE, _DEVICE, _REQUIRES_GRAD, _IDENTITY = map(attrgetter, ("dtype", "device", "requires_grad", "_cdata"))


@dataclass
class Survey:
    """The lists are only for comparing with those of another time."""

    form: list[object] = field(default_factory=list)  # all that `describe` depends on
    pointers: list[int] = field(default_factory=list)  # by tensor
    memory: list[object] = field(default_factory=list)  # the rest of where they lie


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """An object for each tensor, even for one call, would set off collections of the whole heap."""
    if not gc.isenabled():  # Another thread may have paused it, and will start it again.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def in_runs(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """A run stays in cache through all the questions about it. Each is one `map`, so the loop is in C."""
    return (tensors[start : start + _RUN] for start in range(0, len(tensors), _RUN))


def local_tensors(found: Found) -> tuple[list[torch.Tensor], list[object]]:
    """The plain memory behind each tensor, and how that is placed in the sharded ones."""
    local: list[Any] = list(found.tensors)
    placements: list[object] = []
    types = list(map(type, local))
    if distributed := set(filter(is_dtensor, set(types))):
        for index, tensor in enumerate(found.tensors):
            if types[index] in distributed:
                spec = tensor._spec  # type: ignore[attr-defined]
                placements += index, spec.mesh, spec.placements, spec.shape
                local[index] = inner = tensor._local_tensor  # type: ignore[attr-defined]
                types[index] = type(inner)
    if indirect := {cls for cls in set(types) if cls is FlatSlice or weight_attribute(cls)}:
        for index, tensor in enumerate(found.tensors):
            if types[index] in indirect:
                if isinstance(entry := local[index], FlatSlice):
                    placements += index, entry.shape, entry.strides, entry.first
                local[index] = inner = local_of(tensor)
                types[index] = type(inner)
    for cls in dict.fromkeys(types):
        checks.check_type(found.names[types.index(cls)], cls)
    return local, placements


def survey(found: Found, local: Sequence[torch.Tensor], placements: list[object]) -> Survey:
    """Raises RuntimeError for a tensor that has no strided memory."""
    modules = list(map(type, found.modules))
    roles = found.loaded, found.buffers, found.adapters, found.trained_copies, found.dummies, found.formulas
    naming = found.optional, found.self_kept, found.ignored, found.spellings, found.arranged, found.sliced
    adapted = [layer.frozen for layer in found.adapted]
    result = Survey([found.names, found.boxes, roles, naming, adapted, found.strategy, modules, placements])
    for run, given in zip(in_runs(local), in_runs(found.tensors), strict=True):
        strides = list(chain.from_iterable(map(torch.Tensor.stride, run)))
        result.form += (
            list(map(torch.Tensor.dim, run)),
            list(chain.from_iterable(map(torch.Tensor.size, run))),
            strides,
            list(map(_DTYPE, run)),
            list(map(type, given)),
            list(map(_REQUIRES_GRAD, given)),
            any(map(torch.Tensor.is_conj, run)) or any(map(torch.Tensor.is_neg, run)),
        )
        storages = list(map(torch.Tensor.untyped_storage, run))
        result.pointers += map(torch.Tensor.data_ptr, run)
        result.memory += (
            strides,
            list(map(_DEVICE, run)),
            # Caching allocators give a freed address out again, while old views keep the emptied storage.
            list(map(_IDENTITY, storages)),
            list(map(torch.UntypedStorage.nbytes, storages)),
        )
    return result
