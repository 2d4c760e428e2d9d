"""Lists a module's parameters and persistent buffers under the names they would have with no wrappers."""

import enum
import functools
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from weightsync._rank.sources import deepspeed, fsdp, fsdp1
from weightsync._rank.sources.found import AdaptedLayer, Found
from weightsync._rank.sources.lineage import is_dtensor, lineage
from weightsync.errors import LayoutError

FLAT_STRATEGIES = {"fsdp1": "FullyShardedDataParallel", "zero3": "ZeRO-3"}
# The attribute in which each kind of wrapper keeps what it wraps.
_WRAPPED = {
    "torch.OptimizedModule": "_orig_mod",
    "torch.ActivationWrapper": "_checkpoint_wrapped_module",
    "torch.DistributedDataParallel": "module",
    "torch.DataParallel": "module",
    "torch.FullyShardedDataParallel": "_fsdp_wrapped_module",
    "deepspeed.DeepSpeedEngine": "module",
    "peft.PeftModel": "base_model",
    "peft.PeftMixedModel": "base_model",
    "peft.BaseTuner": "model",
}


class _Role(enum.Enum):
    WRAPPER = enum.auto()
    ADAPTED_LAYER = enum.auto()
    TRAINED_COPY = enum.auto()
    TRAINED_TOKENS = enum.auto()
    SPLIT = enum.auto()


_ROLES = {
    **dict.fromkeys(_WRAPPED, _Role.WRAPPER),
    "peft.BaseTunerLayer": _Role.ADAPTED_LAYER,
    "peft.ModulesToSaveWrapper": _Role.TRAINED_COPY,
    "peft.TrainableTokensWrapper": _Role.TRAINED_TOKENS,
    **dict.fromkeys(deepspeed.SPLIT_LAYERS, _Role.SPLIT),
}


@functools.lru_cache(maxsize=4096)
def _classify(cls: type) -> tuple[_Role | None, str, str, bool]:
    """A class's role, the attribute for it, the strategy that it shows, and whether FSDP2 manages it."""
    bases = lineage(cls)
    known = next((name for name in _ROLES if name in bases), "")
    sharded = "torch.FSDPModule" in bases
    replicated = bases & {"torch.DistributedDataParallel", "torch.DDP", "torch.ReplicateModule"}
    strategy = "ddp" if replicated else "fsdp2" if sharded else ""
    if known == "torch.FullyShardedDataParallel":
        strategy = "fsdp1"
    return _ROLES.get(known), (_WRAPPED | deepspeed.SPLIT_LAYERS).get(known, ""), strategy, sharded


def find_in_module(module: nn.Module, *, writable: bool) -> Found:
    """Also puts FSDP2 modules back in their sharded state."""
    flattened = fsdp1.Flattened()
    if fsdp.is_fragment(module) and not any(is_dtensor(type(each)) for each in module.parameters()):
        flattened.add_enclosing()
    walk = _Walk(flattened, writable)
    walk.visit(module, "")
    if not flattened.first:
        fsdp.check_not_a_fragment(module)
    return walk.finish()


class _Walk:
    def __init__(self, flattened: fsdp1.Flattened, writable: bool) -> None:
        self.found = Found()
        self._writable = writable
        self._flattened = flattened

    def finish(self) -> Found:
        found, name = self.found, self._flattened.first
        if name:
            found.strategy = "fsdp1"
        elif "deepspeed" in sys.modules:
            leaves = [leaf for leaf, each in enumerate(found.tensors) if deepspeed.is_partitioned(each)]
            if leaves:
                found.strategy, name = "zero3", found.names[leaves[0]]
            entries = deepspeed.entries([found.tensors[leaf] for leaf in leaves])
            for leaf, entry in zip(leaves, entries, strict=True):
                found.tensors[leaf] = entry
        if name and self._writable:
            raise LayoutError(
                f"{name} is flattened by {FLAT_STRATEGIES[found.strategy]}, which only a trainer may use: "
                "the engine would go on with gathered copies of the old weights. Shard the engine with "
                "torch.distributed.fsdp.fully_shard, or pass {} as the target and a loader as load=."
            )
        return found

    def visit(self, module: Any, prefix: str, nesting: str = "") -> None:
        """`nesting` tells apart the adapters of PEFT layers that wrap one another, as PEFT's files do."""
        found = self.found
        role, wrapped, strategy, sharded = _classify(module.__class__)
        if strategy and found.strategy != "fsdp2":
            found.strategy = strategy
        if sharded:
            fsdp.reshard(module, writable=self._writable)
            found.sharded.append(module)
        elif strategy == "fsdp1" and module._handle is not None:
            self._flattened.add(module._handle)
        if role is _Role.SPLIT and not self._writable:
            deepspeed.check_not_split(prefix[:-1] or "The module", module, wrapped)

        if role is None or role is _Role.SPLIT:
            found.modules.append(module)
            found.prefixes.append(prefix)
            self._add_own(module, prefix)
            for key, child in module._modules.items():
                if child is not None:
                    self.visit(child, f"{prefix}{key}.")
        elif role is _Role.WRAPPER:
            self.visit(module._modules[wrapped], prefix, nesting)
            self._add_adapters(module, prefix, wrapped)
        elif role is _Role.ADAPTED_LAYER:
            first = len(found.names)
            self.visit(module._modules["base_layer"], prefix, nesting + "base_layer.")
            found.adapted.append(AdaptedLayer(prefix, module, range(first, len(found.names))))
            self._add_adapters(module, prefix + nesting, "base_layer")
        elif role is _Role.TRAINED_TOKENS:
            self.visit(module.token_adapter, prefix, nesting + "token_adapter.")
        else:
            self._add_trained_copy(module, prefix)

    def _add_own(self, module: nn.Module, prefix: str) -> None:
        found = self.found
        for key, parameter in self._flattened.parameters(module, prefix):
            if parameter is not None:
                found.names.append(prefix + key)
                found.tensors.append(parameter)
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                found.buffers.add(len(found.names))
                found.names.append(prefix + key)
                found.tensors.append(buffer)

    def _add_trained_copy(self, module: Any, prefix: str) -> None:
        """The copy that the model computes with takes the place of the frozen original."""
        copies = module.modules_to_save
        self.found.asked_for_adapters.append(module)
        active = next((name for name in module.active_adapters if name in copies), None)
        begin = len(self.found.names)
        self.visit(module.original_module if active is None else copies[active], prefix)
        first = len(self.found.names)
        if active is not None:
            self.found.trained_copies.update(range(begin, first))
        for name, copy in copies.items():
            if name != active:
                self.visit(copy, f"{prefix}modules_to_save.{name}.")
        self.found.adapters.update(range(first, len(self.found.names)))

    def _add_adapters(self, module: Any, prefix: str, wrapped: str) -> None:
        """Adds whatever a wrapper holds beside the module that it wraps."""
        found, first = self.found, len(self.found.names)
        self._add_own(module, prefix)
        for key, child in module._modules.items():
            # Prompt tuning keeps a second reference to the base model's embedding.
            if child is None or key in (wrapped, "word_embeddings"):
                continue
            begin = len(found.names)
            self.visit(child, f"{prefix}{key}.")
            if len(found.names) > begin:
                active = getattr(module, "active_adapters", None)
                if active is not None:
                    found.asked_for_adapters.append(module)
                found.names[begin:] = [
                    _saved_name(name, prefix + key, active or ()) for name in found.names[begin:]
                ]
        found.adapters.update(range(first, len(found.names)))


def _saved_name(name: str, holder: str, active: Sequence[str]) -> str:
    """Leaves out the adapter's name, as PEFT's files do, if it is the only active one."""
    adapter, dot, rest = name[len(holder) + 1 :].partition(".")
    if list(active) != [adapter]:
        return name
    return holder if holder.endswith("lora_magnitude_vector") else holder + dot + rest
