"""Lets a converter write to a model whose own memory it cannot reach."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from weightsync._rank.sources.overlap import storage_of
from weightsync.errors import LayoutError
from weightsync.layouts.attributes import all_tables, held_in
from weightsync.layouts.probe import mutated_by
from weightsync.layouts.threads import on_every_thread

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)

# Is given a key, and what was written to that tensor since its last call. The rest is NaN.
Sink = Callable[[str, torch.Tensor], None]


class _StandIn(torch.Tensor):
    """Stands for one of the model's tensors, or a view of one. It has no memory, and works on any thread."""

    _stands_for: tuple["StandIns", torch.Tensor, torch.Tensor]  # the owner, the real tensor, the meta view
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(owner: "StandIns", real: torch.Tensor, meta: torch.Tensor) -> "_StandIn":
        made: _StandIn = torch.Tensor._make_wrapper_subclass(
            _StandIn, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=real.device
        )
        made._stands_for = owner, real, meta
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        used = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, _StandIn)]
        owner, real, meta = used[0]._stands_for
        if not func.is_view:
            return owner.compute(func, args, kwargs, used)
        views = func(meta, *args[1:], **kwargs)
        return _pytree.tree_map_only(torch.Tensor, lambda view: _StandIn.make(owner, real, view), views)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({tuple(self.shape)})"


class StandIns:
    """While it is entered, the modules hold stand-ins. What is written to those goes to scratch tensors.

    A matrix keeps its scratch until an operation on another, so memory holds about one at a time.
    `watched` has the tensors whose writes are reported, by key.
    """

    def __init__(self, roots: Sequence[nn.Module], watched: Mapping[str, torch.Tensor]) -> None:
        self._modules = [module for root in roots for module in root.modules()]
        self._keys = {id(tensor): key for key, tensor in watched.items()}
        self._slots: list[tuple[dict[str, Any], str, torch.Tensor]] = [
            (table, name, tensor)
            for module in self._modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        tables = [*(vars(real) for _, _, real in self._slots), *all_tables(nn.ModuleList(roots))]
        self._attached = [tensor for table in tables for tensor in held_in(table).values()]
        self._stand_ins: dict[int, _StandIn] = {}
        self._lock = threading.Lock()
        self._scratch: dict[int, torch.Tensor] = {}
        self._reported: set[int] = set()
        self._sink: Sink = lambda key, values: None
        self.changed_late: set[str] = set()
        """Keys that were changed in place after their scratch was gone."""

    def __enter__(self) -> "StandIns":
        tables = [
            table
            for each in self._modules
            for table in (vars(each), each._parameters, each._buffers, each._modules)
        ]
        self._saved: list[tuple[Any, Any]] = [(table, table.copy()) for table in tables]
        self._data = [(real, real.data) for real in self._attached]
        for _, _, real in self._slots:
            meta = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
            with torch.inference_mode(False):
                stand_in = _StandIn.make(self, real, meta)
                stand_in.requires_grad_(real.requires_grad)
            # Converters read how a tensor is split from its attributes.
            vars(stand_in).update(vars(real), _is_param=isinstance(real, nn.Parameter))
            self._stand_ins.setdefault(id(real), stand_in)
        return self

    def __exit__(self, *_: object) -> None:
        for table, was in self._saved:
            table.clear()
            table.update(was)
        for real, data in self._data:
            if real.data_ptr() != data.data_ptr():
                real.data = data
        self._scratch.clear()

    @contextlib.contextmanager
    def run(self, sink: Sink, *, rehearsal: bool = False) -> Iterator[None]:
        """One run of the converter. A rehearsal skips collectives of floats, so no rank waits for another."""
        self._sink, self._scratch, self._reported = sink, {}, set()
        for table, name, real in self._slots:
            table[name] = self._stand_ins[id(real)]
        gpus = {real.device for _, _, real in self._slots if real.is_cuda}
        weights = {storage_of(real) for _, _, real in self._slots}
        guard = _Guard(weights, set(map(storage_of, self._attached)), rehearsal)
        with torch.random.fork_rng(list(gpus)), torch.inference_mode(False), torch.no_grad():
            try:
                with on_every_thread(guard):
                    yield
            finally:
                guard.open = False
            for table, name, real in self._slots:
                if table.get(name) is not (stand_in := self._stand_ins[id(real)]):  # It was assigned.
                    stand_in.copy_(table[name])
            self._report(list(self._scratch))

    def compute(self, func: Any, args: Any, kwargs: Any, used: Sequence[_StandIn]) -> Any:
        reals = [id(each._stands_for[1]) for each in used]
        with self._lock:
            target = reals[0] if args and args[0] is used[0] else None
            in_place = func._schema.is_mutable and func.overloadpacket not in _OVERWRITES
            if in_place and target in self._reported:
                self.changed_late.add(self._keys[reals[0]])
            self._report(
                [each for each, held in self._scratch.items() if held.ndim > 1 and each not in reals]
            )
            views = {id(each): self._view(*each._stands_for[1:]) for each in used}
            args, kwargs = _pytree.tree_map_only(_StandIn, lambda each: views[id(each)], (args, kwargs))
            result = func(*args, **kwargs)
        back = {id(views[id(each)]): each for each in used}
        return _pytree.tree_map_only(torch.Tensor, lambda each: back.get(id(each), each), result)

    def _view(self, real: torch.Tensor, meta: torch.Tensor) -> torch.Tensor:
        if id(real) not in self._scratch:
            scratch = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
            watched = id(real) in self._keys
            self._scratch[id(real)] = scratch.fill_(math.nan) if watched else scratch.copy_(real.detach())
        storage = self._scratch[id(real)].untyped_storage()
        view = torch.empty(0, dtype=meta.dtype, device=real.device)
        return view.set_(storage, meta.storage_offset(), meta.shape, meta.stride())

    def _report(self, reals: Sequence[int]) -> None:
        for real in reals:
            scratch = self._scratch.pop(real)
            if real in self._keys:
                self._reported.add(real)
                self._sink(self._keys[real], scratch)


def _any_in(storages: set[int], tensors: Sequence[torch.Tensor]) -> bool:
    return any(each.layout == torch.strided and storage_of(each) in storages for each in tensors)


class _Guard(TorchDispatchMode):
    """Refuses any use of the real `weights`, and skips writes to `attached` ones, such as masters."""

    def __init__(self, weights: set[int], attached: set[int], rehearsal: bool) -> None:
        super().__init__()
        self._weights, self._attached, self._rehearsal = weights, attached, rehearsal
        self.open = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or not self.open:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if _any_in(self._weights, tensors):
            raise LayoutError(
                "The converter uses a tensor that it took from the model before it was called, and would "
                "overwrite the trainer's weights. Have it look its tensors up in the model at each call."
            )
        if _any_in(self._attached, mutated := mutated_by(func, args, kwargs)):
            return mutated[0] if func._schema.returns else None
        # Collectives of objects send integers, and cannot do without them.
        if self._rehearsal and func.namespace == "c10d" and all(map(torch.is_floating_point, tensors)):
            done: torch.futures.Future[None] = torch.futures.Future()
            done.set_result(None)
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
            return (args[0], work) if len(func._schema.returns) == 2 else work
        return func(*args, **kwargs)
