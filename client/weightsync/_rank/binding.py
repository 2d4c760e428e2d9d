"""Maps shard numbers to a rank's tensors, and tracks which layout the agent knows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.computed.computation import Computation
from weightsync._rank.executors.portable import ShardMarks
from weightsync._rank.executors.runner import NOTHING, Bound
from weightsync._rank.executors.table import Table, Tensors, table_of
from weightsync._rank.sources.found import Found
from weightsync._rank.views import Resolver, ShardInfo, Source, Views

_REASONS_SHOWN = 3


def to_layout(infos: Sequence[ShardInfo], traits: Sequence[int]) -> pb.Layout:
    layout = pb.Layout()
    for info, its_traits in zip(infos, traits, strict=True):
        absent, aliases, family = info.spelling
        layout.shards.add(
            name=info.name,
            dtype=info.dtype,
            width=getattr(torch, info.dtype).itemsize,
            shape=info.shape,
            offset=info.offset,
            extent=info.extent,
            view=info.view,
            traits=its_traits,
            absent=absent,
            aliases=[pb.Shard.Alias(name=name, spellings=mask) for name, mask in aliases],
            family=family,
            within=info.within and pb.Shard.Within(**info.within._asdict()),
            slice=info.sliced
            and pb.Shard.Slice(offset=info.offset, extent=info.sliced[0], stage=info.sliced[1]),
        )
    return layout


def _reasons(found: Found) -> pb.Layout:
    """The first few for each way of being written."""
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for leaf, reason in found.reasons.items():
        way = "arranged" if leaf in found.arranged else "slices" if leaf in found.sliced else "loader"
        reasons[f"{way}_reason"][reason] = None
    layout = pb.Layout()
    for name, own in reasons.items():
        more = f"; and {len(own) - _REASONS_SHOWN} more" if len(own) > _REASONS_SHOWN else ""
        setattr(layout, name, "; ".join([*own][:_REASONS_SHOWN]) + more)
    return layout


class Binding:
    """Holds the rank's tensors only from `refresh` to `drop`, so it keeps no memory alive between calls."""

    def __init__(
        self,
        source: Source,
        *,
        writable: bool,
        alone: bool,
        loader: bool = False,
        declare: Callable[[Views], pb.Layout] = lambda _: pb.Layout(),
    ) -> None:
        """`declare` gives what the layout says beside its shards."""
        # One rank of several may hold nothing. The agent checks that together they hold everything.
        self._resolver = Resolver(
            source, writable=writable, may_be_empty=loader or not alone, loader=loader, spelt=True
        )
        self._views: Views | None = None
        self._bound: Bound | None = None
        self._table: tuple[tuple[object, ...], Table] | None = None  # and what it was made from
        self._resident: list[torch.Tensor] = []
        self.computed: Mapping[int, Computation] = {}
        """The computed shards of the last publish. They outlast the call, so its version can be served."""
        self.extension: Callable[[Views, Bound], Bound] | None = None
        """Adds the shards that the last publish quantised. It lasts as `computed` does."""
        self.marks: ShardMarks | None = None
        self.offloaded = False
        """Whether the engine's memory may be gone."""
        self.written = False
        """Whether the engine has been changed since this was last cleared."""
        self._uncounted = False  # whether the tensors' version counters have yet to show a write

        views = self._resolver.resolve()
        self._infos, self._traits, self._addresses = views.infos, views.traits, views.addresses
        self._declared = declare(views)
        self._declared.loader = loader
        if writable:
            self._declared.MergeFrom(_reasons(views.found))
        self.device = self._table_of(views).main_device
        """The device that held most of the tensors at the last refresh."""
        self.strategy = views.strategy or ("plain" if isinstance(source, torch.nn.Module) else "")

    @property
    def views(self) -> Views:
        assert self._views is not None
        return self._views

    @property
    def has_views(self) -> bool:
        return self._views is not None

    @property
    def changed(self) -> bool:
        return self.has_views and (self.views.infos, self.views.traits) != (self._infos, self._traits)

    @property
    def moved(self) -> bool:
        return self.has_views and self.views.addresses != self._addresses

    def layout(self) -> pb.Layout:
        """The layout that the agent knows."""
        return self._message(self._infos, self._traits)

    def present_layout(self) -> pb.Layout:
        return self._message(self.views.infos, self.views.traits)

    def refresh(self) -> None:
        self.drop()
        self._views = self._resolver.resolve()

    def refresh_in_call(self, callback: str) -> bool:
        """Refreshes after the engine's `callback` has run. Returns whether the tensors have moved."""
        self.refresh()
        if self.views.infos != self._infos:
            self.drop()
            raise errors.LayoutError(
                f"{callback} changed the names, shapes or dtypes of the engine's tensors. Change them before "
                "calling update."
            )
        moved = self.moved
        self._addresses = self.views.addresses
        return moved

    def bind_resident(self, resident: list[torch.Tensor]) -> None:
        """Adds the loader's resident tensors, which are numbered after the shards."""
        self._resident, self._table, self._bound = resident, None, None

    def bind_batch(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """Binds only this batch of the loader's input, so the loader may replace the engine's tensors."""
        self.drop()
        self.renumber({len(self._infos) + number: tensor for number, tensor in tensors.items()})

    def refresh_after_load(self) -> None:
        """Refreshes after a load. Tensors that the loader fills may move without counting as `moved`."""
        if not all(traits & pb.Shard.LOADED for traits in self._traits):
            before = self._addresses
            self.refresh_in_call("load")
            leaves = {part.leaf for _, part in self.views.shards} - self.views.found.loaded.keys()
            if any(before[0][leaf] != self._addresses[0][leaf] for leaf in leaves):
                self._addresses = before
            return
        self.refresh()
        if self.changed:
            self.drop()  # The next call tells the agent.
        else:
            self._addresses = self.views.addresses

    def accept_layout(self) -> None:
        if self.changed:
            self.computed, self.extension = {}, None
            self._infos, self._traits = self.views.infos, self.views.traits

    def accept(self) -> None:
        """The agent now knows of what `refresh` found."""
        self.accept_layout()
        if self.moved:
            self._addresses = self.views.addresses

    def renumber(self, tensors: Tensors) -> None:
        """Until the next `refresh` or `drop`, shard numbers stand for these."""
        self._bound = Bound(table_of(tensors), lambda: tensors)

    def add_numbers(self, tensors: Sequence[torch.Tensor]) -> None:
        """The same, for a list that begins with the rank's own shards."""
        arranged = self.views.arranged
        self._bound = Bound(table_of(tensors, arranged=arranged), lambda: tensors, arranged=arranged)

    def bound(self) -> Bound:
        """What shard numbers stand for now."""
        if self._bound is not None or (views := self._views) is None:
            return self._bound or NOTHING
        resident = self._resident
        table = self._table_of(views)
        bound = Bound(
            table, lambda: views.tensors + resident, self.computed, self.marks, arranged=views.arranged
        )
        return bound if self.extension is None or self.changed else self.extension(views, bound)

    def hold(self) -> None:
        """Keeps what is bound alive, whatever is assigned to the tensors' `data`."""
        if self._bound is None and self._views is not None:
            self._views.hold()

    def is_unmoved(self) -> bool:
        return self._bound is not None or self._views is None or self._views.is_unmoved()

    def note_write(self) -> None:
        """Call it before writing to the bound tensors."""
        if self._views is not None:
            self.written = self._uncounted = True

    def drop(self) -> None:
        if self._uncounted and self._views is not None:
            self._views.count_write()
        self._uncounted = False
        self._views = self._bound = self.marks = None

    def _table_of(self, views: Views) -> Table:
        """The rank library's table of tensors, which is cached until something changes."""
        key = views.addresses, views.infos, [*self.computed]
        if self._table is None or self._table[0] != key:
            self._table = key, table_of(views.tensors + self._resident, self.computed, views.arranged)
            self.device = self._table[1].main_device
        return self._table[1]

    def _message(self, infos: Sequence[ShardInfo], traits: Sequence[int]) -> pb.Layout:
        layout = to_layout(infos, traits)
        layout.MergeFrom(self._declared)
        return layout
