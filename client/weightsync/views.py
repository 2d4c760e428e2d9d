"""Turns a source or a target into shards, and notices when its tensors move."""

import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from weightsync.errors import LayoutError
from weightsync.layouts import checks
from weightsync.layouts.describe import describe
from weightsync.layouts.found import Found
from weightsync.layouts.overlap import Region, find_overlap, overlaps_itself
from weightsync.layouts.parts import Held, Part
from weightsync.layouts.sources import Source, find
from weightsync.layouts.survey import local_tensors, survey, without_collections
from weightsync.layouts.traits import traits_of

__all__ = ["Resolver", "ShardInfo", "Source", "Views", "memory_key", "plain_tensors"]

# A subclass may have a `data` of its own.
_data_of = inspect.getattr_static(torch.Tensor, "data").__get__


class ShardInfo(NamedTuple):
    name: str
    dtype: str  # torch's name, without "torch."
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    view: int  # the first shard with the identical view of memory; an empty shard's is itself


@dataclass(frozen=True, eq=False)
class Views:
    """A source's shards at one moment. Holding this keeps their memory alive."""

    infos: tuple[ShardInfo, ...]
    traits: tuple[int, ...]  # by shard, a sum of pb.Shard.Trait
    # Plain tensors that may be written in any grad mode, in or out of inference mode.
    tensors: list[torch.Tensor]
    # While this and `infos` stay equal, views taken of earlier `tensors` are still the source's memory.
    addresses: tuple[Any, ...]
    strategy: str  # "fsdp2", "ddp", or "" if the source does not show it
    found: Found
    shards: Sequence[tuple[Held, Part]]  # where in `found` each shard is from


class Resolver:
    """Follows one source. It keeps no tensor alive, other than through the source itself."""

    def __init__(
        self, source: Source, *, writable: bool, may_be_empty: bool = False, loader: bool = False
    ) -> None:
        self._source = source
        self._may_be_empty = may_be_empty
        self._writable = writable
        self._loader = loader
        self._form: object = None
        self._addresses: tuple[Any, ...] = ()
        self._shards: list[tuple[Held, Part]] = []
        self._whole: list[bool] = []
        self._infos: tuple[ShardInfo, ...] = ()
        self._traits: tuple[int, ...] = ()
        self._views: weakref.ref[Views] | None = None

    @without_collections()
    def resolve(self) -> Views:
        """The shards as they are now: the same object as last time, if that is still held and still right.

        FSDP2 modules are resharded, so no forward pass may run between this call and a write.
        """
        found = find(self._source, writable=self._writable)
        # Only a list of shards says that its tensors are plain copies. A loader may have permuted any other.
        if self._loader and not found.boxes:
            found.loaded = dict.fromkeys(range(len(found.tensors)), False)
        if not found.tensors and not self._may_be_empty:
            raise LayoutError(
                "The source has no tensors. Pass the model, or a mapping or list that has some."
            )
        # Parameter subclasses would otherwise see, and could answer, every question asked below.
        with torch._C.DisableTorchFunctionSubclass():
            local, placements = local_tensors(found)
            try:
                seen = survey(found, local, placements)
            except RuntimeError:
                _check_memory(found, local)
                raise
            form, addresses = seen.form, (seen.pointers, seen.memory)
            if form != self._form or addresses != self._addresses:
                _check_memory(found, local)
                shards = self._shards if form == self._form else describe(found, local)
                infos = _infos(shards, local, self._writable)
                self._form, self._addresses, self._shards, self._views = form, addresses, shards, None
                self._whole = [_is_whole(held, part, local[part.leaf]) for held, part in shards]
                self._traits = traits_of(found, shards, trainer=not self._writable)
                if infos != self._infos:
                    self._infos = infos

            views = self._views() if self._views else None
            if views is None:
                tensors = plain_tensors(self._shards, local, () if seen.any_inference else self._whole)
                views = Views(
                    self._infos, self._traits, tensors, self._addresses, found.strategy, found, self._shards
                )
                self._views = weakref.ref(views)
            return views


def _check_memory(found: Found, local: Sequence[torch.Tensor]) -> None:
    for name, tensor in zip(found.names, local, strict=True):
        checks.check_memory(name, tensor)


def memory_key(tensor: torch.Tensor, address: int, extent: Sequence[int], strides: Sequence[int]) -> object:
    """Equal for identical views of memory. `tensor` gives the device and the dtype."""
    steps = tuple(stride for stride, size in zip(strides, extent, strict=True) if size > 1)
    return tensor.device, address, tensor.dtype, tuple(extent), steps


def _infos(
    shards: Sequence[tuple[Held, Part]], local: Sequence[torch.Tensor], writable: bool
) -> tuple[ShardInfo, ...]:
    infos = []
    first: dict[object, int] = {}
    written: dict[torch.device, list[tuple[ShardInfo, Region]]] = defaultdict(list)
    for index, (held, part) in enumerate(shards):
        tensor, itemsize, empty = local[part.leaf], held.dtype.itemsize, 0 in part.extent
        address = tensor.data_ptr() + part.start * itemsize
        key = memory_key(tensor, address, part.extent, part.strides)
        view = index if empty else first.setdefault(key, index)
        dtype = str(held.dtype).removeprefix("torch.")
        infos.append(ShardInfo(held.name, dtype, held.shape, part.offset, part.extent, view))
        if writable and view == index and not empty:
            written[tensor.device].append(
                (infos[-1], Region.of(address, itemsize, part.extent, part.strides))
            )
    for on_device in written.values():
        _check_disjoint(on_device)
    return tuple(infos)


def _check_disjoint(shards: Sequence[tuple[ShardInfo, Region]]) -> None:
    for info, region in shards:
        if overlaps_itself(region):
            raise LayoutError(
                f"{info.name} overlaps itself in memory, as an expanded view does, so it cannot be written. "
                "Give each of its elements memory of its own."
            )
    if pair := find_overlap([region for _, region in shards]):
        a, b = (shards[index][0] for index in pair)
        raise LayoutError(
            f"{a.name} at offset {a.offset} and {b.name} at offset {b.offset} overlap in memory, so writing "
            "one would damage the other. Register identical views of it, or views that share no byte."
        )


def _is_whole(held: Held, part: Part, base: torch.Tensor) -> bool:
    same = (held.dtype, part.start, part.extent, part.strides) == (base.dtype, 0, base.shape, base.stride())
    return same and 0 not in part.extent


def plain_tensors(
    shards: Sequence[tuple[Held, Part]], local: Sequence[torch.Tensor], whole: Sequence[bool] = ()
) -> list[torch.Tensor]:
    """`whole` says which shards are their local tensors as they stand, and not inference tensors.

    Those are made much faster.
    """
    # A view would inherit its base's subclass and the ban on writing to inference tensors. A new tensor
    # over the same storage has neither.
    tensors = []
    with torch.inference_mode(False):
        for (held, part), is_whole in zip(shards, whole or itertools.repeat(False), strict=False):
            base = local[part.leaf]
            if is_whole:
                tensors.append(_data_of(base))
            elif 0 in part.extent:
                tensors.append(torch.empty(part.extent, dtype=held.dtype, device=base.device))
            else:
                tensor = torch.empty(0, dtype=held.dtype, device=base.device)
                start = base.storage_offset() + part.start
                tensors.append(tensor.set_(base.untyped_storage(), start, part.extent, part.strides))
    return tensors
