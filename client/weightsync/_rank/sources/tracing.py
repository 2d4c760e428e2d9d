"""Follows boxes through code that slices, transposes, reshapes and joins, by running it on meta tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightsync._rank.sources.parts import Held, Ints, Part
from weightsync._rank.sources.reshaping import reshaped

_COPIES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
_RESHAPES = (
    torch.Tensor.view,
    torch.Tensor.reshape,
    torch.Tensor.flatten,
    torch.Tensor.unflatten,
    torch.reshape,
)


class NotBoxes(Exception):
    """The traced code computed values, or moved them in a way that does not keep boxes whole."""


class Trace(TorchFunctionMode):
    """Inside it, copies are skipped and joins are recorded, so every result is a view of a known tensor."""

    def __init__(self) -> None:
        super().__init__()
        # Each entry holds its tensor, so that the id stays taken.
        self._roots: dict[int, tuple[torch.Tensor, Sequence[Part]]] = {}
        self.reshaped = False
        """Whether axes were split or merged, which may leave many small parts."""

    def stand_in(self, held: Held) -> torch.Tensor:
        return self._root(held.shape, held.dtype, held.parts)

    def parts(self, view: torch.Tensor) -> list[Part]:
        """This rank's parts of a result. Whether it raises `NotBoxes` does not depend on the sharding."""
        known = self._roots.get(id(view if view._base is None else view._base))
        if known is None or known[0].dtype != view.dtype or view.numel() == 0:
            raise NotBoxes
        root, parts = known
        corner, sizes, axes = locate(view, root)
        return [cut for part in parts if (cut := _cut(part, corner, sizes, axes))]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COPIES:
            return args[0]
        if func in (torch.cat, torch.concat):
            return self._cat(*args, **kwargs)
        if func is torch.stack:
            return self._stack(*args, **kwargs)
        if func in _RESHAPES:
            return self._reshape(args[0], func(_dense(args[0].shape, args[0].dtype), *args[1:], **kwargs))
        name = getattr(func, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotBoxes
        return func(*args, **kwargs)

    def _root(self, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Part]) -> torch.Tensor:
        root = _dense(shape, dtype)
        self._roots[id(root)] = root, parts
        return root

    def _reshape(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if like.dtype != tensor.dtype:
            raise NotBoxes
        old, new = tuple(tensor.shape), tuple(like.shape)
        self.reshaped |= [size for size in old if size > 1] != [size for size in new if size > 1]
        parts = [each for part in self.parts(tensor) for each in reshaped(part, old, new)]
        return self._root(new, tensor.dtype, parts)

    def _stack(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        return self._cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def _cat(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise NotBoxes
        shape, at = list(tensors[0].shape), [0] * tensors[0].ndim
        parts: list[Part] = []
        for tensor in tensors:
            parts += (part.moved(at) for part in self.parts(tensor))
            at[dim] += tensor.shape[dim]
        shape[dim] = at[dim]
        return self._root(shape, tensors[0].dtype, parts)


def _dense(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def locate(view: torch.Tensor, root: torch.Tensor) -> tuple[Ints, Ints, list[int | None]]:
    """The corner and sizes of the box of `root` that `view` is, and the axis behind each of its own."""
    corner, rest = [], int(view.storage_offset())
    for stride in root.stride():
        at, rest = divmod(rest, stride)
        corner.append(at)
    unused = {stride: axis for axis, stride in enumerate(root.stride()) if root.shape[axis] > 1}
    sizes, axes = [1] * root.ndim, list[int | None]()
    for size, stride in zip(view.shape, view.stride(), strict=True):
        axis = unused.pop(stride, None) if size > 1 else None
        if axis is not None and corner[axis] + size <= root.shape[axis]:
            sizes[axis] = size
        elif size > 1:
            raise NotBoxes
        axes.append(axis)
    return tuple(corner), tuple(sizes), axes


def _cut(part: Part, corner: Ints, sizes: Ints, axes: Sequence[int | None]) -> Part | None:
    """What `part` has inside a box that `locate` found, in the view's coordinates."""
    offset, extent, start = [], [], part.start
    for at, length, stride, low, size in zip(
        part.offset, part.extent, part.strides, corner, sizes, strict=True
    ):
        begin, end = max(at, low), min(at + length, low + size)
        if begin >= end:
            return None
        offset.append(begin - low)
        extent.append(end - begin)
        start += (begin - at) * stride
    return Part(
        part.leaf,
        offset=tuple(0 if axis is None else offset[axis] for axis in axes),
        extent=tuple(1 if axis is None else extent[axis] for axis in axes),
        strides=tuple(1 if axis is None else part.strides[axis] for axis in axes),
        start=start,
    )
