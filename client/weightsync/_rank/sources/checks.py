"""The checks that a rank can make alone, before it tells the agent anything."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from weightsync._rank.sources import deepspeed
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.parts import Held, Ints, Part
from weightsync._rank.sources.subclasses import is_opaque
from weightsync.errors import LayoutError

MAX_AXES = 8
MAX_ARRANGED_AXES = 24
MAX_NAME_BYTES = 1024
MAX_ELEMENT_BYTES = 8


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise LayoutError(f"The name {name!r} is not a string. Use the tensor's canonical name.")
    if not name:
        raise LayoutError("A tensor's name is empty. Use its canonical name.")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise LayoutError(f"The name {name!r} is not valid Unicode. Rename the tensor.") from None
    if size > MAX_NAME_BYTES:
        raise LayoutError(f"The name {name[:60]}... has {size} bytes. Shorten it to {MAX_NAME_BYTES}.")


def check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise LayoutError(
                f"Two tensors have the canonical name {name}. Rename one, or leave it out of the source."
            )
        seen.add(name)


def check_type(name: str, cls: type) -> None:
    if not issubclass(cls, torch.Tensor):
        raise LayoutError(f"{name} has type {cls.__name__} and is not a tensor. Leave it out of the source.")
    if issubclass(cls, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        raise LayoutError(f"{name} belongs to a lazy module and is uninitialised. Run a forward pass first.")
    if is_opaque(cls):
        raise LayoutError(
            f"{name} is of the tensor subclass {cls.__name__}, which has no plain storage. "
            "Publish the plain weights that it was made from, or register the tensors inside it with "
            "weightsync.Shard."
        )


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Requires that `tensor` is strided memory whose bytes are its values."""
    if tensor.is_meta:
        raise LayoutError(f"{name} is on the meta device and has no memory. Load or allocate it first.")
    if tensor.is_nested:
        raise LayoutError(f"{name} is a nested tensor. Register its components one by one.")
    if tensor.layout != torch.strided:
        raise LayoutError(f"{name} has the layout {tensor.layout}. Only dense tensors can be synced.")
    if tensor.is_quantized:
        raise LayoutError(f"{name} is quantized ({tensor.dtype}). Register its integers and scales instead.")
    if tensor.is_conj() or tensor.is_neg():
        kind = "conjugated" if tensor.is_conj() else "negated"
        raise LayoutError(f"{name} is a lazily {kind} view, so its bytes are not its values. Pass its base.")
    if tensor.element_size() > MAX_ELEMENT_BYTES:
        raise LayoutError(
            f"{name} is {tensor.dtype}, whose elements are over {MAX_ELEMENT_BYTES} bytes. "
            "Register torch.view_as_real() of it."
        )
    if tensor.numel() == 0:
        return
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    if (present := tensor.untyped_storage().nbytes()) < needed:
        raise LayoutError(
            f"{name} needs {needed} bytes of storage and has {present}: its memory was freed or offloaded. "
            "Bring it back first."
        )


def find_placeholder(found: Found, shards: Sequence[tuple[Held, Part]]) -> str:
    """Why the source cannot be published as it is now, or nothing.

    ZeRO-3 leaves each parameter with the shape (0,). In a state dict, nothing else shows it.
    """
    empty = [held for held, _ in shards if held.shape == (0,)]
    for held in empty:
        tensor = found.tensors[held.leaf]
        if found.modules and deepspeed.is_partitioned(tensor) and (reason := deepspeed.unreadable(tensor)):
            return f"{held.name} cannot be published: {reason}"
        if math.prod(getattr(tensor, "ds_shape", (0,))) or (
            held.dtype.is_floating_point and held.name.rpartition(".")[2] == "weight"
        ):
            return _placeholder(held.name)
    return _placeholder(empty[0].name) if empty and len(empty) == len(shards) > 1 else ""


def _placeholder(name: str) -> str:
    return (
        f"{name} is empty, as DeepSpeed's ZeRO-3 and FSDP1 leave a parameter whose values are elsewhere. "
        "Pass the DeepSpeed engine or the FullyShardedDataParallel module itself, and no mapping of tensors."
    )


def checked_box(
    name: str, extent: Ints, offset: tuple[Any, ...], shape: tuple[Any, ...]
) -> tuple[Ints, Ints]:
    """A shard's offset and shape as Python integers."""
    offset, shape = _naturals(name, "offset", offset), _naturals(name, "shape", shape)
    described = f"A shard of {name} has a tensor of shape {extent} at offset {offset} in shape {shape}"
    if not len(extent) == len(offset) == len(shape):
        raise LayoutError(f"{described}. All three need the same number of axes.")
    for axis, (at, length, size) in enumerate(zip(offset, extent, shape, strict=True)):
        if at + length > size:
            raise LayoutError(
                f"{described}, which reaches outside it on axis {axis}. "
                "Correct the offset, or slice off the padding."
            )
    return offset, shape


def check_arrangement(name: str, sizes: Ints, extent: Ints) -> None:
    """Requires that runs of the axes of `sizes` make those of `extent`."""
    if len(sizes) > MAX_ARRANGED_AXES:
        raise LayoutError(f"{name} is arranged on {len(sizes)} axes. The limit is {MAX_ARRANGED_AXES}.")
    reached = {1, *itertools.accumulate(sizes, operator.mul)}
    whole = bool(extent) and math.prod(sizes) == math.prod(extent) > 0
    if not whole or not reached.issuperset(itertools.accumulate(extent, operator.mul)):
        raise LayoutError(f"{name} is arranged as {sizes}, whose axes do not group into its extent {extent}.")


def _naturals(name: str, what: str, values: tuple[Any, ...]) -> Ints:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = None
    if numbers is None or any(isinstance(value, bool) for value in values):
        raise LayoutError(f"A shard of {name} has the {what} {values!r}. Use integers.")
    if not all(0 <= number < 2**63 for number in numbers):
        raise LayoutError(
            f"A shard of {name} has the {what} {numbers}. None may be negative or over 63 bits."
        )
    return numbers


def check_canonical(tensors: Iterable[Held]) -> None:
    """Requires that the agent can take each tensor, and that entries of one name agree."""
    seen: dict[str, Held] = {}
    for held in tensors:
        check_name(held.name)
        if len(held.shape) > MAX_AXES:
            raise LayoutError(
                f"{held.name} has {len(held.shape)} axes. Register a view with {MAX_AXES} or fewer."
            )
        first = seen.setdefault(held.name, held)
        if first.shape != held.shape:
            raise LayoutError(
                f"Shards of {held.name} give two shapes, {first.shape} and {held.shape}. "
                "Each must give the shape of the whole canonical tensor."
            )
        if first.dtype != held.dtype:
            raise LayoutError(
                f"Shards of {held.name} have two dtypes, {first.dtype} and {held.dtype}. Hold it in one."
            )
