"""Finds what a rank holds of the parameters that FullyShardedDataParallel has flattened.

The modules themselves show slices, stale views or nothing, by the options and by what ran last. So the
parameters are read from each wrapper's handle. Nothing is gathered, and no state of FSDP's is changed.
"""

import gc
import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from weightsync._rank.sources.flat_slice import FlatSlice
from weightsync.errors import LayoutError

MARK = "_fsdp_flattened"
"""An attribute of a flat parameter, and of the original parameters that `use_orig_params` keeps."""
_FLAT = -1  # in place of an index, for the flat parameter itself


class Flattened:
    """The flattened parameters of the wrappers that one scan has met."""

    def __init__(self) -> None:
        self.first = ""
        """The name of the first that was listed."""
        # By id, as modules and tensors may compare in their own way.
        self._by_module: dict[int, dict[str, tuple[Any, int]]] = defaultdict(dict)
        self._by_parameter: dict[int, tuple[Any, int]] = {}
        self._listed: dict[tuple[Any, int], Any] = {}  # Tied names get one object, as in a plain module.

    def add(self, handle: Any) -> None:
        flat = handle.flat_param
        for index, info in enumerate(flat._param_infos):
            self._by_module[id(info.module)][info.param_name] = handle, index
        for tied in flat._shared_param_infos:
            owner = self._by_module[id(tied.prim_module)][tied.prim_param_name]
            self._by_module[id(tied.module)][tied.param_name] = owner
        self._by_parameter[id(flat)] = handle, _FLAT
        for index, parameter in enumerate(flat._params or ()):
            self._by_parameter[id(parameter)] = handle, index

    def add_enclosing(self) -> None:
        """A trainer may keep only a module that was wrapped, and nothing leads from it to its wrapper."""
        cls = importlib.import_module("torch.distributed.fsdp._flat_param").FlatParamHandle
        for each in gc.get_referrers(cls):
            if type(each) is cls and hasattr(getattr(each, "flat_param", None), "_shard_param_infos"):
                self.add(each)

    def parameters(self, module: nn.Module, prefix: str) -> Iterable[tuple[str, Any]]:
        """The module's own parameters by key, with a `FlatSlice` for each that is sharded."""
        for key, parameter in module._parameters.items():
            if hasattr(parameter, MARK) and not self._knows(module, key, parameter):
                self.add_enclosing()
                if not self._knows(module, key, parameter):
                    raise LayoutError(
                        f"{prefix}{key} was flattened by a FullyShardedDataParallel around the module given. "
                        "Pass that wrapper."
                    )
        return self._entries(module, prefix) if self._by_parameter else module._parameters.items()

    def _entries(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
        own = self._by_module.get(id(module), {})
        for key, parameter in (dict.fromkeys(own) | module._parameters).items():
            # One that is not the module's own is tied to a parameter of another wrapper.
            if (place := own.get(key) or self._by_parameter.get(id(parameter))) is None:
                yield key, parameter
            elif place[1] != _FLAT:
                self.first = self.first or prefix + key
                if place not in self._listed:
                    self._listed[place] = _entry(prefix + key, *place)
                yield key, self._listed[place]

    def _knows(self, module: nn.Module, key: str, parameter: object) -> bool:
        return id(parameter) in self._by_parameter or key in self._by_module.get(id(module), ())


def _entry(name: str, handle: Any, index: int) -> Any:
    flat = handle.flat_param
    if flat._param_extensions[index] is not None:
        raise LayoutError(
            f"{name} is tensor-parallel inside FullyShardedDataParallel. Shard the model with "
            "torch.distributed.fsdp.fully_shard instead."
        )

    shape, strides, place = flat._shapes[index], flat._strides[index], flat._shard_param_infos[index]
    original = _original(flat, index)
    requires_grad = (flat if original is None else original).requires_grad
    summoned = handle._training_state.name == "SUMMON_FULL_PARAMS"
    # In summon_full_params the caller may edit the whole parameter, and publish it from one rank alone.
    whole = not handle.uses_sharded_strategy or (summoned and flat.shape == flat._unpadded_unsharded_size)
    if whole and original is not None:
        return original
    if whole:
        memory = flat.detach() if summoned else _shard(flat)
        start = int(memory.storage_offset()) + sum(flat._numels[:index])
        return memory.as_strided(shape, strides, start).requires_grad_(requires_grad)

    count, start = (place.numel_in_shard, place.offset_in_shard) if place.in_shard else (0, 0)
    # What is assigned to an original parameter reaches the flat one only at the next forward pass.
    local = _shard(flat)[start : start + count] if original is None else original.detach()
    if local.shape != (count,) or not local.is_contiguous():
        raise LayoutError(
            f"{name} has shape {tuple(local.shape)}, where FullyShardedDataParallel keeps {count} of its "
            "elements on this rank. Change it inside summon_full_params, and publish between steps."
        )
    first = place.intra_param_start_idx if place.in_shard else 0
    entry = FlatSlice(shape, strides, requires_grad, local, first, handle.process_group, handle.device)
    if summoned:
        entry.cannot_gather = (
            f"{name} cannot be merged inside summon_full_params(rank0_only=True), as the first rank takes no "
            "part in the exchange. Publish outside it."
        )
    return entry


def _original(flat: Any, index: int) -> torch.Tensor | None:
    """Under `use_orig_params`, the parameter that is stepped. A forward may leave a view in its place."""
    if flat._params is None:
        return None
    info = flat._param_infos[index]
    present = info.module._parameters.get(info.param_name)
    original: torch.Tensor = present if isinstance(present, nn.Parameter) else flat._params[index]
    return original


def _shard(flat: Any) -> torch.Tensor:
    """A prefetch leaves the flat parameter gathered, or in the dtype of the forward pass."""
    kept: torch.Tensor = getattr(flat, "_local_shard", flat)
    return (flat if (flat.shape, flat.dtype) == (kept.shape, kept.dtype) else kept).detach()
