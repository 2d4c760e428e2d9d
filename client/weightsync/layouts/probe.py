"""Runs an engine's own code on tensors that have no data, and notes the writes that it would have made."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync._rank.sources.tracing import NotBoxes, locate
from weightsync.layouts.cuts import Cut, Spot

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)
_FILLS = (aten.fill_.Scalar, aten.zero_.default)


class _Origin(NamedTuple):
    names: frozenset[str]
    root: torch.Tensor | None  # the checkpoint's tensor, while this is still a view of it
    dtypes: frozenset[torch.dtype] = frozenset()  # that it has been cast to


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
    read: set[str] = field(default_factory=set)  # keys


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _mutated(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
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
        self._tensors = {key: tensor.data for key, tensor in tensors_of(model).items()}
        self._keys: dict[int, list[str]] = {}
        for key, tensor in self._tensors.items():
            self._keys.setdefault(_storage(tensor), []).append(key)

    def probe(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Probe:
        root = torch.empty(shape, dtype=dtype, device="meta")
        return Probe.make(self, root, _Origin(frozenset([name]), root))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _disable_current_modes():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        probes = [tensor for tensor in tensors if isinstance(tensor, Probe)]
        keys = {id(tensor): key for tensor in tensors if (key := self._key(tensor)) is not None}
        if not probes and (not keys or func.is_view):
            return func(*args, **kwargs)
        if func is aten.copy_.default and not probes and _same(*args[:2]):
            return args[0]
        if func.is_view:
            return self._wrap(self._on_meta(func, args, kwargs), probes[0].origin, probes[0].dtype)
        if func in _COPIES and probes:
            (probe,), dtype = probes, kwargs.get("dtype") or probes[0].dtype
            origin = probe.origin._replace(dtypes=probe.origin.dtypes | {dtype} - {probe.dtype})
            return Probe.make(self, probe.meta, origin, dtype)
        if (
            func is aten.copy_.default
            and id(args[0]) in keys
            and self._note_copy(keys[id(args[0])], *args[:2])
        ):
            return args[0]
        if func in _FILLS and keys:
            self.notes.fills.append((self._spot(keys[id(args[0])], args[0]), args[1] if args[1:] else 0))
            return args[0]

        names = frozenset[str]().union(*(probe.origin.names for probe in probes))
        mutated = _mutated(func, args, kwargs)
        self.notes.computed |= names
        self.notes.written |= {keys.pop(id(tensor)) for tensor in mutated if id(tensor) in keys}
        self.notes.read.update(keys.values())
        if mutated:
            return mutated[0] if func._schema.returns else None
        if func is aten._local_scalar_dense.default and not probes:
            return func(*args, **kwargs)
        return self._wrap(self._on_meta(func, args, kwargs), _Origin(names, None))

    def _key(self, tensor: torch.Tensor) -> str | None:
        """The model's tensor that this is a view of."""
        if isinstance(tensor, Probe) or tensor.layout != torch.strided:
            return None
        keys = self._keys.get(_storage(tensor), [])
        before = [key for key in keys if self._tensors[key].data_ptr() <= tensor.data_ptr()] or keys
        return max(before, key=lambda key: self._tensors[key].data_ptr(), default=None)

    def _spot(self, key: str, view: torch.Tensor) -> Spot:
        if view.dtype != self._tensors[key].dtype:
            self.notes.written.add(key)
        return Spot.of(key, self._tensors[key], view)

    def _note_copy(self, key: str, to: torch.Tensor, source: torch.Tensor) -> bool:
        """Returns whether it copies a box, and rounds at most as a cast from the trainer would."""
        if to.numel() == 0:
            return True
        if not isinstance(source, Probe) or (root := source.origin.root) is None:
            return False
        floats = root.dtype in PLAIN_FLOATS and to.dtype in PLAIN_FLOATS
        exact = {to.dtype, *(wide for wide in PLAIN_FLOATS if floats and wide.itemsize > to.dtype.itemsize)}
        if source.numel() != to.numel() or not source.origin.dtypes <= exact:
            return False
        if not floats and root.dtype != to.dtype:
            return False
        try:
            corner, sizes, axes = locate(source.meta.expand(to.shape), root)
        except NotBoxes:
            return False
        strides = [1] * root.ndim
        for axis, stride in zip(axes, to.stride(), strict=True):
            if axis is not None:
                strides[axis] = stride
        spot = self._spot(key, to)._replace(extent=sizes, strides=tuple(strides))
        self.notes.cuts.append(Cut(spot, min(source.origin.names), corner, tuple(root.shape)))
        return True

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


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[WriteWatch]:
    """Watches the block, and then puts back every attribute and tensor that it replaced."""
    modules, tensors = list(model.modules()), tensors_of(model)
    owners = [*modules, *tensors.values(), *(getattr(module, "quant_method", None) for module in modules)]
    tables: list[Any] = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    for module in modules:
        tables += module._parameters, module._buffers, module._modules, module._non_persistent_buffers_set
    saved = [table.copy() for table in tables]
    data = {key: tensor.data for key, tensor in tensors.items()}
    watch = WriteWatch(model)
    try:
        # Inference mode hides composite operations' parts from a dispatch mode.
        with torch.inference_mode(False), torch.no_grad(), watch:
            yield watch
    finally:
        now = tensors_of(model)
        watch.notes.written |= {key for key in data if key not in now or not _same(now[key], data[key])}
        for table, was in zip(tables, saved, strict=True):
            for value in table.values() if isinstance(table, dict) else ():
                watch.notes.computed |= value.origin.names if isinstance(value, Probe) else set()
            table.clear()
            table.update(was)
        for key, tensor in tensors.items():
            if not _same(tensor, data[key]):
                tensor.data = data[key]


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if isinstance(a, Probe):
        return False
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)
