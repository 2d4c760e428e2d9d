"""The marks that keep a tensor out of the checker."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from weightsync import errors

_SGLANG_MARK = "_skip_weight_check"
_Marked = TypeVar("_Marked", torch.Tensor, torch.nn.Module)
_marked = WeakIdKeyDictionary()


def skip_check(value: _Marked) -> _Marked:
    """Marks a tensor, or all of a module's, as neither scrambled nor compared, and returns it.

    It is still synced and verified. The mark covers every view of the tensor, as in a state dict or a
    `Shard`, and ends with the tensor: mark a buffer after `to()`, which replaces it.
    """
    if isinstance(value, torch.nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
    elif isinstance(value, torch.Tensor):
        tensors = [value]
    else:
        raise errors.SpecError(f"skip_check takes a tensor or a module, not {type(value).__name__}.")
    for tensor in tensors:
        _marked[tensor] = True
    return value


def marked_tensors(held: Iterable[Any]) -> list[torch.Tensor]:
    """All that `skip_check` has marked, and those of `held`, or their bases, that SGLang has."""
    tensors = list(_marked.keys())
    for tensor in held:
        if getattr(tensor, _SGLANG_MARK, False):
            tensors.append(tensor)
        elif getattr(tensor._base, _SGLANG_MARK, False):
            tensors.append(tensor._base)
    return tensors
