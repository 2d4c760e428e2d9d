"""Runs an engine's own code on tensors that have no data, and notes the writes that it would have made."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync._rank.sources.tracing import NotBoxes, locate
from weightsync.layouts.attributes import all_tables, entries, held_in, put_back, same_view, spans, tensors_of
from weightsync.layouts.cuts import Cut, Spot
from weightsync.layouts.threads import on_every_thread

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)
_JOINS = (aten.cat.default, aten.stack.default)
_FILLS = (aten.fill_.Scalar, aten.zero_.default)


class _Origin(NamedTuple):
    names: frozenset[str]
    root: torch.Tensor | None  # the checkpoint's tensor or a join of some, while this is still a view of it
    dtypes: frozenset[torch.dtype] = frozenset()  # that it has been cast to
    keys: frozenset[str] = frozenset()  # of the model's tensors that it was computed from
    joined: tuple[int, Sequence["Probe"]] | None = None  # the root's axis and pieces
    zeroed: bool = False  # as a bias is on all ranks but one


class Probe(torch.Tensor):
    """Stands for a checkpoint's tensor, or for something computed from some. It works on any thread."""

    meta: torch.Tensor
    origin: _Origin
    watch: "WriteWatch"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(
        watch: "WriteWatch", meta: torch.Tensor, origin: _Origin, dtype: torch.dtype | None = None
    ) -> "Probe":
        probe: Probe = torch.Tensor._make_wrapper_subclass(
            Probe,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=dtype or meta.dtype,
            device=torch.device("cpu"),
        )
        probe.meta, probe.origin, probe.watch = meta, origin, watch
        return probe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        probe = next(leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Probe))
        return probe.watch.__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Probe({sorted(self.origin.names)})"


@dataclass
class Notes:
    cuts: list[Cut] = field(default_factory=list)
    fills: list[tuple[Spot, Any]] = field(default_factory=list)
    computed: set[str] = field(default_factory=set)  # canonical names that were not just copied
    written: set[str] = field(default_factory=set)  # keys that were given something other than a copy
    derived: set[str] = field(default_factory=set)  # keys that were computed from the model's tensors alone
    read: set[str] = field(default_factory=set)  # keys
    used: set[int] = field(default_factory=set)  # storages of the model's tensors, plain attributes too
    changed: set[int] = field(default_factory=set)  # those of them that were written to or replaced
    routes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each canonical name that was used at all, the keys that it was seen to reach."""

    def route(self, names: Iterable[str], keys: Iterable[str]) -> None:
        for name in names:
            self.routes[name].update(keys)


def mutated_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    given = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [leaf for leaf in _pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)]


class WriteWatch(TorchDispatchMode):
    """Inside it, no torch operation writes to the model, and what is computed from the model has no data."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.notes = Notes()
        self.open = True
        self.failure: tuple[Exception, frozenset[str]] | None = None
        """The last error of an operation on probes, and their names."""
        self._tensors = {key: tensor.data for key, tensor in tensors_of(model).items()}
        self._parameters = {key for key, _ in model.named_parameters()}
        self._keys: dict[int, list[str]] = {}
        for key, tensor in self._tensors.items():
            if tensor.layout == torch.strided:
                self._keys.setdefault(storage_of(tensor), []).append(key)
        self._overwritten: set[str] = set()  # canonical names of which a view was zeroed
        self._attributes = {
            storage_of(tensor): tensor for table in all_tables(model) for tensor in held_in(table).values()
        }

    def probe(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Probe:
        root = torch.empty(shape, dtype=dtype, device="meta")
        return Probe.make(self, root, _Origin(frozenset([name]), root))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        probes = [tensor for tensor in tensors if isinstance(tensor, Probe)]
        with _disable_current_modes():
            if not probes and (func.is_view or not self.open):
                return func(*args, **kwargs)
            try:
                return self._dispatch(func, args, kwargs, tensors, probes)
            except Exception as error:
                self.failure = error, _names(probes)
                raise

    def _dispatch(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], probes: list[Probe]
    ) -> Any:
        if func.is_view:
            return self._wrap(self._on_meta(func, args, kwargs), probes[0].origin, probes[0].dtype)
        keys = {id(tensor): key for tensor in tensors if (key := self._key(tensor)) is not None}
        mutated = mutated_by(func, args, kwargs)
        self.notes.used |= self._attributes_among(tensors)
        self.notes.changed |= (changed := self._attributes_among(mutated))
        if not probes and not keys and not changed:
            return func(*args, **kwargs)
        if func is aten.copy_.default and not probes and same_view(*args[:2]):
            return args[0]
        if func in _COPIES and probes:
            (probe,), dtype = probes, kwargs.get("dtype") or probes[0].dtype
            origin = probe.origin._replace(dtypes=probe.origin.dtypes | {dtype} - {probe.dtype})
            return Probe.make(self, probe.meta, origin, dtype)
        if func is aten.zeros_like.default and probes:
            return self._wrap(self._on_meta(func, args, kwargs), _Origin(_names(probes), None, zeroed=True))
        if func in _JOINS and (joined := self._join(func, *args, **kwargs)) is not None:
            return joined
        if func in _FILLS and (keys or probes) and self._note_fill(args[0], args[1] if args[1:] else 0):
            return args[0]

        names, targets = _names(probes), {keys.pop(id(tensor)) for tensor in mutated if id(tensor) in keys}
        self.notes.route(names, targets)
        copies = func is aten.copy_.default and targets
        if copies and probes and probes[0].origin.zeroed and not names & self.notes.computed:
            self._note_fill(args[0], 0)
            return args[0]
        if copies and (cuts := self._cuts(min(targets), *args[:2])) is not None:
            self.notes.cuts += cuts
            return args[0]
        sources = frozenset(keys.values()).union(*(probe.origin.keys for probe in probes))
        self._note_computation(names, sources, targets)
        if mutated:
            return mutated[0] if func._schema.returns else None
        if func is aten._local_scalar_dense.default and not probes:
            return func(*args, **kwargs)
        return self._wrap(self._on_meta(func, args, kwargs), _Origin(names, None, keys=sources))

    def _note_fill(self, tensor: torch.Tensor, value: Any) -> bool:
        if (key := self._key(tensor)) is not None:
            self.notes.fills.append((self._spot(key, tensor), value))
            return True
        if not isinstance(tensor, Probe) or tensor.origin.root is None or value != 0:
            return False
        self._overwritten |= tensor.origin.names
        tensor.origin = _Origin(tensor.origin.names, None, zeroed=True)
        return True

    def _note_computation(self, names: frozenset[str], sources: frozenset[str], targets: set[str]) -> None:
        notes = self.notes
        notes.computed |= names
        notes.read |= sources
        if names:
            notes.written |= targets | sources
        elif sources:
            notes.derived |= targets
        else:
            notes.written |= targets - notes.derived

    def _attributes_among(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        real = (each for each in tensors if not isinstance(each, Probe) and each.layout == torch.strided)
        return {storage for storage in map(storage_of, real) if storage in self._attributes}

    def _key(self, tensor: torch.Tensor) -> str | None:
        """The model's tensor that this is a view of. Of nested ones, it is the outermost."""
        if isinstance(tensor, Probe) or tensor.layout != torch.strided:
            return None
        keys = self._keys.get(storage_of(tensor), [])
        if len(keys) < 2:
            return keys[0] if keys else None

        def fit(key: str) -> tuple[int, ...]:
            whole = self._tensors[key]
            if spans(whole, tensor):
                return 2, whole.dtype == tensor.dtype, key in self._parameters, whole.numel()
            return whole.data_ptr() <= tensor.data_ptr(), whole.data_ptr()

        return max(keys, key=fit)

    def _join(self, func: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> Probe | None:
        pieces = [each for each in tensors if isinstance(each, Probe) and each.origin.root is not None]
        if len(pieces) < len(tensors) or len({(piece.dtype, piece.ndim) for piece in pieces}) != 1:
            return None
        if func is aten.stack.default:
            pieces = [Probe.make(self, each.meta.unsqueeze(dim), each.origin, each.dtype) for each in pieces]
        shape = torch.cat([piece.meta for piece in pieces], dim).shape
        root = torch.empty(shape, dtype=pieces[0].dtype, device="meta")
        return Probe.make(self, root, _Origin(_names(pieces), root, joined=(dim % root.ndim, pieces)))

    def _spot(self, key: str, view: torch.Tensor) -> Spot:
        if view.dtype != self._tensors[key].dtype:
            self.notes.written.add(key)
        return Spot.of(key, self._tensors[key], view)

    def _cuts(self, key: str, to: torch.Tensor, source: torch.Tensor) -> list[Cut] | None:
        """What a copy writes, if that is boxes and it rounds at most as a cast from the trainer would."""
        if to.numel() == 0:
            return []
        if not isinstance(source, Probe) or (root := source.origin.root) is None:
            return None
        if source.origin.names & self._overwritten:
            return None
        floats = root.dtype in PLAIN_FLOATS and to.dtype in PLAIN_FLOATS
        exact = {to.dtype, *(wide for wide in PLAIN_FLOATS if floats and wide.itemsize > to.dtype.itemsize)}
        if source.numel() != to.numel() or not source.origin.dtypes <= exact:
            return None
        if not floats and root.dtype != to.dtype:
            return None
        view = source.meta.expand(to.shape)
        if (flat := _flattened_axis(view, root)) is not None:
            view, to = (each.unflatten(flat, (-1, root.shape[-1])) for each in (view, to))
        try:
            corner, sizes, axes = locate(view, root)
        except NotBoxes:
            return None
        strides = [1] * root.ndim
        for axis, stride in zip(axes, to.stride(), strict=True):
            if axis is not None:
                strides[axis] = stride
        if source.origin.joined is not None:
            return self._cuts_of_pieces(key, to.as_strided(sizes, strides), corner, *source.origin.joined)
        spot = self._spot(key, to)._replace(extent=sizes, strides=tuple(strides))
        return [Cut(spot, min(source.origin.names), corner, tuple(root.shape))]

    def _cuts_of_pieces(
        self, key: str, to: torch.Tensor, corner: Sequence[int], axis: int, pieces: Sequence[Probe]
    ) -> list[Cut] | None:
        """`to` takes the box at `corner` of the pieces, which are joined along `axis`."""
        cuts: list[Cut] = []
        at = 0  # where the piece begins
        for piece in pieces:
            begin, end = max(at, corner[axis]), min(at + piece.shape[axis], corner[axis] + to.shape[axis])
            if begin < end:
                box = [slice(low, low + size) for low, size in zip(corner, to.shape, strict=True)]
                box[axis] = slice(begin - at, end - at)
                part = Probe.make(self, piece.meta[tuple(box)], piece.origin, piece.dtype)
                if (
                    more := self._cuts(key, to.narrow(axis, begin - corner[axis], end - begin), part)
                ) is None:
                    return None
                cuts += more
            at += piece.shape[axis]
        return cuts

    @staticmethod
    def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def meta(value: Any) -> Any:
            if isinstance(value, Probe):
                return value.meta
            if isinstance(value, torch.device):
                return torch.device("meta")
            return value.to("meta") if isinstance(value, torch.Tensor) else value

        args, kwargs = _pytree.tree_map(meta, (args, kwargs))
        return func(*args, **kwargs)

    def _wrap(self, result: Any, origin: _Origin, dtype: torch.dtype | None = None) -> Any:
        def wrap(meta: torch.Tensor) -> Probe:
            if origin.root is not None and meta.dtype != origin.root.dtype:  # Its bits were reinterpreted.
                return Probe.make(self, meta, origin._replace(root=None))
            return Probe.make(self, meta, origin, dtype)

        return _pytree.tree_map_only(torch.Tensor, wrap, result)


def _flattened_axis(view: torch.Tensor, root: torch.Tensor) -> int | None:
    """One that runs over several whole rows of the root, as when a loader flattens blocks of codes."""
    row = root.shape[-1] if root.ndim > 1 else 0
    axes = enumerate(zip(view.shape, view.stride(), strict=True))
    return next(
        (axis for axis, (size, stride) in axes if stride == 1 and 1 < row < size and size % row == 0), None
    )


def _names(probes: Iterable[Probe]) -> frozenset[str]:
    return frozenset[str]().union(*(probe.origin.names for probe in probes))


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[WriteWatch]:
    """Watches the block and its threads, and then puts back every attribute and tensor that it replaced."""
    modules, tensors = list(model.modules()), tensors_of(model)
    methods = (getattr(module, "quant_method", None) for module in modules)
    tables = all_tables(model) + [module._modules for module in modules]
    tables += (vars(owner) for owner in (*tensors.values(), *methods) if hasattr(owner, "__dict__"))
    saved = [entries(table) for table in tables]
    transient = [set(module._non_persistent_buffers_set) for module in modules]
    data = {key: tensor.data for key, tensor in tensors.items()}
    watch = WriteWatch(model)
    try:
        # Inference mode hides composite operations' parts from a dispatch mode.
        with torch.inference_mode(False), torch.no_grad(), on_every_thread(watch):
            yield watch
    finally:
        watch.open, notes, now = False, watch.notes, tensors_of(model)
        for key, before in data.items():
            if isinstance(new := now.get(key), Probe) and not new.origin.names:
                notes.derived.add(key)
            elif new is None or not same_view(new, before):
                notes.written.add(key)
                notes.route(new.origin.names if isinstance(new, Probe) else (), [key])
        held = (value for table in (*tables, *all_tables(model)) for value in entries(table).values())
        kept = _names(value for value in held if isinstance(value, Probe))
        notes.computed |= kept
        notes.route(kept, ())
        for table, was in zip(tables, saved, strict=True):
            notes.changed.update(map(storage_of, held_in(put_back(table, was)).values()))
        for module, names in zip(modules, transient, strict=True):
            module._non_persistent_buffers_set = names
        for key, tensor in tensors.items():
            if not same_view(tensor, data[key]):
                tensor.data = data[key]
