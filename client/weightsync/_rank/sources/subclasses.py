"""Gets at the plain tensors inside tensor subclasses that have no memory of their own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import is_dtensor, lineage
from weightsync.errors import LayoutError

# These only change how a weight is cast for a matrix product or an all-gather. The attribute has the weight.
_TRAINING_WRAPPERS = {
    "torchao.WeightWithDynamicFloat8CastTensor": "_tensor",
    "torchao.TrainingWeightWrapperBaseTensor": "_data",
    "torchao.Int8MixedPrecisionTrainingLinearWeight": "_data",
    "torchao.BitNetTrainingLinearWeight": "_data",
    "torchao._AffineFakeQuantizedTensor": "original_tensor",
}


def _weight_attribute(cls: type) -> str:
    """Where a training wrapper keeps its weight. It is empty for any other class."""
    return next((attribute for name, attribute in _TRAINING_WRAPPERS.items() if name in lineage(cls)), "")


weight_attribute: Callable[[type], str] = functools.lru_cache(maxsize=4096)(_weight_attribute)


def unwrapped(tensor: Any) -> Any:
    attribute = weight_attribute(type(tensor))
    return getattr(tensor, attribute) if attribute else tensor


def is_opaque(cls: type) -> bool:
    """Whether it answers torch's operators itself, so that its storage need not hold its values."""
    return issubclass(cls, torch.Tensor) and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def open_target(found: Found) -> Found:
    """Lists the tensors inside each subclass that the engine's loader fills, and refuses any other subclass.

    They are audited and offloaded. None has its weight's name, so no trainer's values are written to one.
    It returns `found` itself if there is no subclass.
    """
    if not any(map(is_opaque, set(map(type, found.tensors)))):
        return found
    names, tensors, boxes, loaded = (
        list(found.names),
        list(found.tensors),
        list(found.boxes),
        {**found.loaded},
    )
    for leaf, (name, tensor) in enumerate(zip(found.names, found.tensors, strict=True)):
        local = tensor._local_tensor if is_dtensor(type(tensor)) else tensor  # type: ignore[attr-defined]
        if not is_opaque(type(local)):
            continue
        if leaf not in loaded:
            raise LayoutError(
                f"{name} is of the tensor subclass {type(local).__name__}, which cannot be written in place. "
                "Pass a function that loads the trainer's tensors as load=, or give the engine plain weights."
            )
        for number, (path, inner) in enumerate(_inside(name, local)):
            at = slice(len(names), None) if number else slice(leaf, leaf + 1)
            names[at], tensors[at], loaded[at.start] = [path], [inner], False
            if boxes:
                boxes[at] = [((0,) * inner.ndim, tuple(inner.shape))]
    if names == found.names:
        return found
    return dataclasses.replace(found, names=names, tensors=tensors, boxes=boxes, loaded=loaded)


def _inside(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if not is_opaque(type(tensor)):
        yield name, tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), torch.Tensor):
                yield from _inside(f"{name}.{attribute}", inner)
    else:
        raise LayoutError(
            f"{name} is of the tensor subclass {type(tensor).__name__}, which does not list the tensors "
            "inside it. Pass {} as the target, with the same load=."
        )
