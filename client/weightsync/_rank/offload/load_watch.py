"""Sees which of an engine's tensors its own loader writes anew. An offload must save all the others."""

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from weightsync._rank.cleanup import with_cleanup

Key = tuple[str, tuple[int, ...]]
"""A shard's name and offset. A load may change its shape, and the numbers of all."""

_OVERWRITES = {"copy_", "fill_", "zero_"}
# These take only the shape and dtype of their argument.
_IGNORES = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}


class _Bytes(NamedTuple):
    """A view, within its storage."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, view: torch.Tensor) -> "_Bytes":
        size = view.itemsize
        return cls(
            int(view.storage_offset()) * size, tuple(view.shape), tuple(s * size for s in view.stride()), size
        )

    def within(self, mask: torch.Tensor, unit: int) -> torch.Tensor:
        strides = [stride // unit for stride in self.strides]
        return mask.as_strided([*self.shape, self.itemsize // unit], [*strides, 1], self.start // unit)


@dataclass
class _Storage:
    size: int
    writes: set[_Bytes] = field(default_factory=set)
    read: bool = False  # What is written after that may stem from what the memory held before.

    def covers(self, view: _Bytes) -> bool:
        if view in self.writes or not self.writes:
            return view in self.writes
        unit = math.gcd(view.itemsize, *(write.itemsize for write in self.writes))
        mask = torch.zeros(self.size // unit, dtype=torch.bool, device="cpu")
        for write in self.writes:
            write.within(mask, unit).fill_(True)
        return bool(view.within(mask, unit).all())


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch's compiler, which takes seconds of the pause."""
        return False

    def __init__(self, storages: Mapping[torch.UntypedStorage, _Storage]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "overloadpacket", func).__name__
        if not getattr(func, "is_view", False) and name not in _IGNORES:
            others = dict(kwargs or {})
            written, rest = (args[0], args[1:]) if name in _OVERWRITES else (others.pop("out", None), args)
            for storage in filter(None, map(self._find, tree_leaves([rest, others]))):
                storage.read = True
            if (target := self._find(written)) and not target.read:
                target.writes.add(_Bytes.of(written))
        return func(*args, **(kwargs or {}))

    def _find(self, value: object) -> _Storage | None:
        if not isinstance(value, torch.Tensor) or not torch._C._has_storage(value):
            return None
        return self._storages.get(value.untyped_storage())


class _UncompiledRecorder(_Recorder):
    """For a process that has torch's compiler loaded, which must not trace the recorder."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    __torch_dispatch__ = _Recorder.__torch_dispatch__  # torch guards only a class's own.


class LoadWatch:
    """Watches one load, holding no tensor. It misses writes on other threads and by custom kernels."""

    def __init__(self, tensors: Mapping[Key, torch.Tensor]) -> None:
        """`tensors` are the engine's, by shard, from before the load."""
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, _Storage] = (
            weakref.WeakKeyDictionary()
        )
        self._places: dict[Key, tuple[_Storage, _Bytes]] = {}
        for shard, tensor in tensors.items():
            storage = tensor.untyped_storage()
            self._places[shard] = (
                self._storages.setdefault(storage, _Storage(storage.nbytes())),
                _Bytes.of(tensor),
            )
        self._verdicts: dict[Key, bool] = {}

    def run(self, load: Callable[[], None]) -> None:
        recorder = (_UncompiledRecorder if "torch._dynamo" in sys.modules else _Recorder)(self._storages)

        def enter_and_load() -> None:
            torch._C._push_on_torch_dispatch_stack(recorder)
            load()

        def leave() -> None:
            if _get_current_dispatch_mode() is recorder:
                torch._C._pop_torch_dispatch_stack(None)

        # A `with` that is interrupted on its way in or out would leave the mode on for good.
        with_cleanup(enter_and_load, leave)

    def conclude(self, tensors: Mapping[Key, torch.Tensor]) -> None:
        """Takes the same shards from after the load, which may have put new tensors in their place."""
        for shard, (before, _) in self._places.items():
            if (
                shard in tensors
                and not before.read
                and tensors[shard].untyped_storage() not in self._storages
            ):
                self._verdicts[shard] = True

    def rewrites(self, shard: Key) -> bool:
        if shard not in self._verdicts and shard in self._places:
            storage, view = self._places[shard]
            self._verdicts[shard] = storage.covers(view)
        return self._verdicts.get(shard, False)
