"""Loads a whole model again by vLLM's own reload, and makes up for what that would leave stale."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

from weightsync import errors
from weightsync._rank.loader import Weights
from weightsync._rank.sources.overlap import storage_of
from weightsync.frameworks import patching

_local = threading.local()


def reload_model(
    model: Any, model_config: Any, vllm_config: Any, device: torch.device, weights: Weights
) -> Any:
    lifecycle = hasattr(reload, "start_reload")
    with (
        set_current_vllm_config(vllm_config),
        torch.no_grad(),
        torch.device(device),
        _repacking(model, device),
    ):
        (reload.start_reload if lifecycle else reload.initialize_layerwise_reload)(model)
        # A reload that was left open would mix what it had buffered into the next.
        try:
            loaded = _DirectWrites(model).load(weights)
            kept = _keep_others(model, loaded)
        finally:
            if lifecycle:
                reload.finish_reload(model, model_config, device)
            else:
                reload.finalize_layerwise_reload(model, model_config)
    for key, sample in kept.items():
        if not torch.equal(_sample(model.get_parameter(key)), sample):
            raise errors.LayoutError(
                f"vLLM has reworked {key} a second time, as the update did not have it. Sync it too, or "
                "start vLLM with VLLM_RELOAD_MODE=layerwise."
            )
    return loaded


def _keep_others(model: Any, loaded: set[str] | None) -> dict[str, torch.Tensor]:
    """A direct reload wants every parameter, even an excluded tower, or what a draft shares with the model.

    This tells it that those have been loaded, and returns a sample of each, which it must then leave alone.
    """
    parameters, kept = dict(model.named_parameters(remove_duplicate=False)), {}
    required = vars(model).get("_required_params")
    if required and loaded is not None:
        given = {id(parameters[key]) for key in loaded & parameters.keys()}
        for key in required & parameters.keys():
            if id(parameters[key]) not in given and not getattr(parameters[key], "fill_on_reload", False):
                kept[key] = _sample(parameters[key])
                reload.direct.mark_loaded(model, key)
    return kept


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    step = tensor.numel() // 4096 | 1
    return tensor.data.flatten()[::step].clone(memory_format=torch.contiguous_format).view(torch.uint8)


@contextlib.contextmanager
def _repacking(model: Any, device: torch.device) -> Iterator[None]:
    """Makes a reload renew what vLLM packs for a CPU only at its first load: experts, and a tied head."""
    methods = [getattr(module, "quant_method", None) for module in model.modules() if device.type == "cpu"]
    kernels = [(method, kernel) for method in methods if (kernel := getattr(method, "moe_kernel", None))]
    for method, _ in kernels:
        vars(method)["moe_kernel"] = None
    try:
        yield
    finally:
        for method, kernel in kernels:  # A layer that was given nothing has made no new kernel.
            vars(method)["moe_kernel"] = vars(method)["moe_kernel"] or kernel
        for module in model.modules():
            if hasattr(module, "cpu_linear") and module.weight.numel() > 0:
                module.quant_method.process_weights_after_loading(module)


class _Place(NamedTuple):
    key: str
    layer: nn.Module
    name: str
    meta: Any


class _Writes(list[tuple[Any, Any, Any]]):
    """Operations, with their arguments. Each meta tensor among those is a view of one parameter."""

    def apply(self, parameter: torch.Tensor) -> None:
        def real(value: torch.Tensor) -> torch.Tensor:
            if not value.is_meta:
                return value
            return parameter.data.as_strided(value.shape, value.stride(), value.storage_offset())

        for operation, *arguments in self:
            args, kwargs = _pytree.tree_map_only(torch.Tensor, real, arguments)
            operation(*args, **kwargs)


class _DirectWrites(TorchDispatchMode):
    """A layerwise reload puts parameters on the meta device, and replays the calls of their `weight_loader`.

    A model that writes to one directly, as gpt-oss does, would keep its old values with no error. This turns
    those writes into such calls.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._places = {
            storage_of(tensor): _Place(f"{prefix}.{name}", layer, name, tensor)
            for prefix, layer in model.named_modules()
            for name, tensor in (layer._parameters | layer._buffers).items()
            if tensor is not None and tensor.is_meta and name not in layer._non_persistent_buffers_set
        }
        self._pending: dict[int, _Writes] = {}
        self._undo = contextlib.ExitStack()

    def load(self, weights: Weights) -> Any:
        if not self._places:
            return self._model.load_weights(weights)
        patching.wrap("vllm", layerwise, "get_numel_loaded", _counting)

        def in_turn() -> Weights:
            for pair in weights:
                yield pair
                self._hand_over()

        with self._undo, self:
            result = self._model.load_weights(in_turn())
            self._hand_over()
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_place = func._schema.is_mutable and args and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if (
            in_place
            and not getattr(_local, "counting", False)
            and (at := storage_of(args[0])) in self._places
        ):
            place = self._places[at]
            for each in _pytree.tree_leaves((args, kwargs)):
                meta = isinstance(each, torch.Tensor) and each.is_meta
                if meta and (storage_of(each), each.dtype) != (at, place.meta.dtype):
                    raise _lost(place)
            self._pending.setdefault(at, _Writes()).append((func, args, kwargs))
            return args[0]
        return func(*args, **kwargs)

    def _hand_over(self) -> None:
        """A layer is processed once it is full, so a parameter's writes for one tensor go in one call."""
        while self._pending:
            at, writes = self._pending.popitem()
            _, layer, name, meta = place = self._places[at]
            if getattr(layer, name) is not meta:
                raise _lost(place)
            original = patching.need("vllm", layerwise, "_get_original_loader")(meta)
            if getattr(original, "func", None) is not _load_or_apply:
                self._undo.callback(setattr, meta, "weight_loader", meta.weight_loader)
                meta.weight_loader = functools.partial(_load_or_apply, original)
                meta.weight_loader.__name__ = name
                meta.weight_loader = patching.need("vllm", layerwise, "make_online_process_loader")(
                    layer, name
                )
            meta.weight_loader(meta, writes)


def _load_or_apply(original: Callable[..., Any], param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], _Writes):
        return args[0].apply(param)
    return original(param, *args, **kwargs)


def _counting(count: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM runs a `weight_loader` on the meta device to count what it writes, and will replay it."""
    _local.counting = True
    try:
        return count(*args, **kwargs)
    finally:
        _local.counting = False


def _lost(place: _Place) -> errors.LayoutError:
    return errors.LayoutError(
        f"vLLM's layerwise reload would lose what this model's loader writes to {place.key}. Start vLLM 0.35 "
        "or later with VLLM_RELOAD_MODE=direct."
    )
