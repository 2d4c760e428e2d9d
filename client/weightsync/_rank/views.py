"""Turns a source or a target into shards, and notices when its tensors move."""

import inspect
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from weightsync._rank.computed.computation import Computation
from weightsync._rank.computed.sources import FloatPart, computations_of
from weightsync._rank.sources import checks
from weightsync._rank.sources.cache import Contents, SourceCache
from weightsync._rank.sources.describe import describe
from weightsync._rank.sources.enclosed import Enclosure, find_enclosed
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.kinds import Given, Source, evaluate, find
from weightsync._rank.sources.module_state import ModuleState, Value
from weightsync._rank.sources.overlap import Region, find_overlap, overlaps_itself
from weightsync._rank.sources.parts import ArrangedPart, Held, Ints, Part, Spelling, dtype_name
from weightsync._rank.sources.pending import Work, collect
from weightsync._rank.sources.stage import Stage
from weightsync._rank.sources.subclasses import open_target
from weightsync._rank.sources.survey import Survey, in_runs, local_tensors, survey, without_collections
from weightsync._rank.sources.traits import traits_of
from weightsync.errors import LayoutError

__all__ = ["Resolver", "ShardInfo", "Source", "Views", "memory_key", "plain_tensors"]

_T = TypeVar("_T")
# A source that changes at every call would pay for caches that never match, so it is recorded less often.
_EAGER_RECORDINGS, _RECORDING_PERIOD = 3, 8
# A subclass may have a `data` of its own.
_data_of = inspect.getattr_static(torch.Tensor, "data").__get__


class ShardInfo(NamedTuple):
    name: str
    dtype: str  # torch's name, without "torch."
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    view: int  # the first shard with the identical view of memory and formula; an empty shard's is itself
    spelling: Spelling = Spelling()
    within: Enclosure | None = None
    sliced: tuple[Ints, int] | None = None  # the extent that it has in its stage, and that one's number

    @property
    def is_own(self) -> bool:
        """If not, it is an alternate or an inner view: other shards describe its memory."""
        return self.within is None and not self.spelling.is_alternate


@dataclass(frozen=True)
class _Layout:
    """All that is known of a source's shards, apart from the tensors themselves."""

    form: object = None
    addresses: tuple[Any, ...] = ()
    shards: Sequence[tuple[Held, Part]] = ()
    whole: Sequence[bool] = ()  # as `plain_tensors` takes it
    infos: tuple[ShardInfo, ...] = ()
    traits: tuple[int, ...] = ()
    strategy: str = ""
    placeholder: str = ""
    computed: Mapping[int, Computation] = field(default_factory=dict)
    arranged: Mapping[int, Ints] = field(default_factory=dict)


class Views:
    """A source's shards at one moment.

    Holding this keeps the source's tensors alive. After `hold` or `tensors`, it also keeps their storages,
    whatever is assigned to their `data`.
    """

    def __init__(
        self, layout: _Layout, contents: Contents, state: ModuleState, given: Given, notes: dict[str, Any]
    ) -> None:
        # Each of these three stays the same object from one Views to the next while it is equal.
        self.infos = layout.infos
        self.traits = layout.traits
        """By shard, a sum of pb.Shard.Trait."""
        self.addresses = layout.addresses
        """While this and `infos` stay equal, views of earlier `tensors` are still the source's memory.

        It starts with the pointers of the local tensors, by leaf.
        """
        self.strategy = layout.strategy
        """It is "fsdp1", "fsdp2", "zero3", "ddp", or "" if the source does not show it."""
        self.shards = layout.shards
        """Where in `found` each shard is from."""
        self.computed = layout.computed
        """The shards whose values are not those of their `tensors`, by number."""
        self.arranged = layout.arranged
        """The extents of the shards whose `tensors` have more axes, by number."""
        self.placeholder = layout.placeholder
        """Why the source cannot be published as it is now, if a tensor only stands for a partitioned one."""
        self.state = state
        """It stays the same object while nothing in the source changes."""
        self.notes = notes
        """A cache for results derived from the source. It lasts from one Views to the next."""
        self.pending: list[Work] = []
        """What the source needs done before a publish."""
        self._whole = layout.whole
        self._contents, self._given = contents, given
        self._storages: list[tuple[list[torch.UntypedStorage], object]] | None = None  # by run

    @cached_property
    def found(self) -> Found:
        return self._contents.found()

    def stages(self) -> dict[int, Stage]:
        """Of the sliced shards, by number."""
        sliced = self.found.sliced
        return {n: sliced[part.leaf][1] for n, (_, part) in enumerate(self.shards) if part.leaf in sliced}

    def values(self) -> dict[str, Value]:
        """The state that is no tensor of `found`, as it is now."""
        return self.state.values(self._given)

    @cached_property
    def _local(self) -> list[torch.Tensor]:
        return self._contents.local()

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        """Plain tensors that may be written in any grad mode, in or out of inference mode.

        Ask for them before anything may change the source.
        """
        if self._storages is None:
            self.hold()
        elif not self._unmoved():
            raise _moved()
        with without_collections(), torch._C.DisableTorchFunctionSubclass():
            return plain_tensors(self.shards, self._local, self._whole)

    def hold(self) -> None:
        """Keeps the storages from now on, as the executors go by address."""
        if self._storages is not None:
            return
        pointers: list[int] = []
        held = []
        with without_collections(), torch._C.DisableTorchFunctionSubclass():
            for run in in_runs(self._local):
                pointers += map(torch.Tensor.data_ptr, run)
                storages = list(map(torch.Tensor.untyped_storage, run))
                held.append((storages, _allocations(storages)))
        if pointers != self.addresses[0]:
            raise _moved()
        self._storages = held

    def count_write(self) -> None:
        """Writes go by address, and an engine's caches may go by the tensors' version counters."""
        tensors = self.found.tensors
        wrappers = itertools.compress(tensors, map(operator.is_not, tensors, self._local))
        torch._C._increment_version([*wrappers, *self._local])

    def is_unmoved(self) -> bool:
        """Whether the memory is still allocated where it was. Any thread may ask."""
        if self._storages is None:
            return self._unmoved()
        return all(_allocations(storages) == allocations for storages, allocations in self._storages)

    def _unmoved(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return bool(list(map(torch.Tensor.data_ptr, self._local)) == self.addresses[0])

    def _follow(self, contents: Contents, state: ModuleState, given: Given) -> None:
        """The source may hold the same memory in new objects."""
        self._contents, self.state, self._given = contents, state, given
        for listed in "found", "_local":
            vars(self).pop(listed, None)


def _moved() -> LayoutError:
    return LayoutError("A tensor was moved or freed during the call. Change tensors between calls.")


def _allocations(storages: Sequence[torch.UntypedStorage]) -> object:
    return list(map(torch.UntypedStorage.data_ptr, storages)), list(
        map(torch.UntypedStorage.nbytes, storages)
    )


class Resolver:
    """Follows one source. It keeps no tensor alive, other than through the source itself."""

    def __init__(
        self,
        source: Source,
        *,
        writable: bool,
        may_be_empty: bool = False,
        loader: bool = False,
        spelt: bool = False,
    ) -> None:
        self._source = source
        self._may_be_empty = may_be_empty
        self._writable = writable
        self._loader = loader
        self._spelt = spelt
        self._layout = _Layout()
        self._cache: SourceCache | None = None
        self._state: ModuleState | None = None
        self._notes: dict[str, Any] = {}
        self._misses = 0  # calls since the cache last matched
        self._views: weakref.ref[Views] | None = None

    @without_collections()
    def resolve(self) -> Views:
        """The shards as they are now: the same object as last time, if that is still held and still right.

        FSDP2 modules are resharded, so no forward pass may run between this call and a write.
        """
        given, pending = collect(lambda: evaluate(self._source))
        contents = self._cache.match(given, writable=self._writable) if self._cache else None
        if contents is not None and self._state is not None:
            contents = self._state.match(contents)
        if contents is None:
            contents = self._scan(given)
        else:
            self._misses = 0
        assert self._state is not None
        views = self._views() if self._views else None
        if views is None:
            views = Views(self._layout, contents, self._state, given, self._notes)
            self._views = weakref.ref(views)
        else:
            views._follow(contents, self._state, given)
        views.pending = pending
        return views

    def _scan(self, given: Given) -> Contents:
        self._cache = None
        found = find(given, writable=self._writable)
        # Only a list of shards says that its tensors are plain copies. A loader may have permuted any other.
        if self._loader and not found.boxes:
            found.loaded = dict.fromkeys(range(len(found.tensors)), False)
        if not found.tensors and not self._may_be_empty:
            raise LayoutError(
                "The source has no tensors. Pass the model, or a mapping or list that has some."
            )
        listed = found
        registered = found = open_target(found) if self._writable else found
        self._state = ModuleState(given, found, writable=self._writable)
        found = self._state.add_to(found)
        # Parameter subclasses would otherwise see, and could answer, every question asked below.
        with torch._C.DisableTorchFunctionSubclass():
            local, placements = local_tensors(found)
            try:
                seen = survey(found, local, placements)
            except RuntimeError:
                _check_memory(found, local)
                raise
            seen.form.append(found.quantized)
            old = self._layout
            if seen.form != old.form or (seen.pointers, seen.memory) != old.addresses:
                _check_memory(found, local)
                self._layout, self._views = self._describe(found, local, seen), None
            self._misses += 1
            due = self._misses <= _EAGER_RECORDINGS or self._misses % _RECORDING_PERIOD == 0
            if due and registered is listed:  # No pattern follows the tensors inside a subclass.
                self._cache = SourceCache.record(given, registered)
        return Contents(lambda: found, lambda: local)

    def _describe(self, found: Found, local: Sequence[torch.Tensor], seen: Survey) -> _Layout:
        old = self._layout
        shards = old.shards if seen.form == old.form else describe(found, local, spelt=self._spelt)
        return _Layout(
            seen.form,
            _reuse_if_equal(old.addresses, (seen.pointers, seen.memory)),
            shards,
            [_is_whole(held, part, local[part.leaf]) for held, part in shards],
            _reuse_if_equal(old.infos, _infos(found, shards, local, self._writable)),
            _reuse_if_equal(old.traits, traits_of(found, shards, trainer=not self._writable)),
            found.strategy,
            checks.find_placeholder(found, shards),
            computations_of(found, shards, local),
            {n: part.extent for n, (_, part) in enumerate(shards) if isinstance(part, ArrangedPart)},
        )


def _reuse_if_equal(old: _T, new: _T) -> _T:
    return old if old == new else new


def _check_memory(found: Found, local: Sequence[torch.Tensor]) -> None:
    for name, tensor in zip(found.names, local, strict=True):
        checks.check_memory(name, tensor)


def memory_key(tensor: torch.Tensor, address: int, extent: Sequence[int], strides: Sequence[int]) -> object:
    """Equal for identical views of memory. `tensor` gives the device and the dtype."""
    steps = tuple(stride for stride, size in zip(strides, extent, strict=True) if size > 1)
    return tensor.device, address, tensor.dtype, tuple(extent), steps


def _infos(
    found: Found, shards: Sequence[tuple[Held, Part]], local: Sequence[torch.Tensor], writable: bool
) -> tuple[ShardInfo, ...]:
    infos = []
    enclosed = find_enclosed(found, local, [part.leaf for _, part in shards])
    first: dict[object, int] = {}
    stages: dict[Stage, int] = {}
    sliced = {
        leaf: (box, stages.setdefault(stage, len(stages))) for leaf, (box, stage) in found.sliced.items()
    }
    written: dict[torch.device, list[tuple[ShardInfo, Region]]] = defaultdict(list)
    for index, (held, part) in enumerate(shards):
        tensor, itemsize, empty = local[part.leaf], held.dtype.itemsize, 0 in part.extent
        address = tensor.data_ptr() + part.start * itemsize
        form = _memory_form(part, tensor)
        key = memory_key(tensor, address, *form), part.extent, found.formulas.get(part.leaf)
        within = enclosed.get(part.leaf)
        view = index if empty or within or isinstance(part, FloatPart) else first.setdefault(key, index)
        dtype = dtype_name(held.dtype)
        box = held.shape, part.offset, part.extent
        infos.append(ShardInfo(held.name, dtype, *box, view, held.spelling, within, sliced.get(part.leaf)))
        if writable and view == index and not empty and infos[-1].is_own:
            written[tensor.device].append((infos[-1], Region.of(address, itemsize, *form)))
    for on_device in written.values():
        _check_disjoint(on_device)
    return tuple(infos)


def _memory_form(part: Part, root: torch.Tensor) -> tuple[Ints, Ints]:
    """The sizes and strides of the part's view of memory."""
    return (
        (tuple(root.shape), root.stride()) if isinstance(part, ArrangedPart) else (part.extent, part.strides)
    )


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


def _is_whole(held: Held, part: Part, root: torch.Tensor) -> bool:
    same = (held.dtype, part.start, part.extent, part.strides) == (root.dtype, 0, root.shape, root.stride())
    return same and 0 not in part.extent


def plain_tensors(
    shards: Sequence[tuple[Held, Part]], local: Sequence[torch.Tensor], whole: Sequence[bool] = ()
) -> list[torch.Tensor]:
    """`whole` says which shards are their local tensors as they stand. Those are made much faster."""
    # A view would inherit its base's subclass and the ban on writing to inference tensors. A new tensor
    # over the same storage has neither.
    tensors = []
    with torch.inference_mode(False):
        for (held, part), is_whole in zip(shards, whole or itertools.repeat(False), strict=False):
            root = local[part.leaf]
            if isinstance(part, FloatPart):  # Only its form and its device mean anything.
                tensors.append(torch.empty((), dtype=held.dtype, device=root.device).expand(part.extent))
            elif is_whole and not root.is_inference():
                tensors.append(_data_of(root))
            elif 0 in part.extent:
                tensors.append(torch.empty(part.extent, dtype=held.dtype, device=root.device))
            else:
                tensor = torch.empty(0, dtype=held.dtype, device=root.device)
                start = root.storage_offset() + part.start
                tensors.append(tensor.set_(root.untyped_storage(), start, *_memory_form(part, root)))
    return tensors
