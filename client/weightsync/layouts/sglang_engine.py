"""What discovery needs to know of SGLang."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.loader import Weights
from weightsync.errors import LayoutError
from weightsync.layouts.discovery import EngineLayout, Gather, alone, discover
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.record import is_recorded
from weightsync.layouts.replay import Finaliser

NO_RELOAD = "SGLang cannot load a quantised model whole a second time."
# FlashInfer's permutations, which SGLang keeps among the weights. A release leaves rubbish there.
_INDEX_CACHES = (
    ("quantization.mxfp4", "_flashinfer_mxfp4_permute_indices_cache"),
    ("quantization.mxfp4", "_flashinfer_mxfp4_permute_indices_device_cache"),
    ("moe.moe_runner.flashinfer_trtllm", "_flashinfer_trtllm_shuffle_row_indices_cache_mxfp8"),
)


def sglang(
    model: Any,
    model_config: Any,
    *,
    loaded: bool = True,
    asleep: bool = False,
    gather: Gather = alone,
    target: Any = None,
) -> EngineLayout:
    """The layout of an SGLang rank's model. `loaded` says whether it still holds its checkpoint.

    For a draft model, `target` is the model that it drafts for.
    """
    _check_weights_stay(importlib.import_module("sglang.srt.runtime_context"))
    if any(getattr(module, "mega_shared_l1_weights", None) is not None for module in model.modules()):
        raise LayoutError(
            "SGLang keeps fused copies of the shared experts, which an update would not reach. Start it with "
            "SGLANG_OPT_DEEPGEMM_MEGA_MOE_FUSE_SHARED_EXPERTS=0."
        )
    requantises = _has_flash_rl(model)
    if not can_reload(model, model_config) and not is_recorded(model):
        raise LayoutError(
            f"The plug-in did not see SGLang prepare its {model_config.quantization} weights, so it cannot "
            "do that again. Start SGLang with --load-format auto or dummy."
        )
    latent = {} if requantises else _latent_layers(model)
    derive = getattr(model, "post_load_weights", None)
    derivers = {each.deriver for each in latent.values()} | ({model} if derive else set())

    def load(weights: Weights) -> None:
        """Without `post_load_weights`, and without the quantiser that flash_rl puts in front of it."""
        with contextlib.ExitStack() as stack:
            for deriver in derivers:
                stack.enter_context(_replaced(deriver, "post_load_weights", lambda *_, **__: None))
            if requantises:
                plain = functools.partial(type(model).load_weights, model)
                stack.enter_context(_replaced(model, "load_weights", plain))
            load_weights(model, weights)

    def finalise() -> None:
        loader, device = _loader().DefaultModelLoader, next(model.parameters()).device
        loader.restore_weights_before_loading(model, device)
        loader.postprocess_weights(model, device)

    manifest = Manifest.read(
        model_config.model_path, model_config.hf_config, loaded=loaded, revision=model_config.revision
    )
    with _unwrapped(model):
        layout = discover(
            model,
            manifest,
            model_config.dtype,
            load,
            finalisers=_finalisers(model, model_config.dtype, latent) if is_recorded(model) else (),
            finalise=None if is_recorded(model) else finalise,
            derive=None if latent else derive,
            target=target,
            reason="the engine quantises to fp8" if requantises else "",
            asleep=asleep,
            gather=gather,
        )
    if layout.reason and not can_reload(model, model_config):
        raise LayoutError(f"{NO_RELOAD} It would have to, as {layout.reason}.")
    return layout


def can_reload(model: Any, model_config: Any) -> bool:
    """Whether SGLang's own loader can take all the weights again. It would skip or repeat their repacking."""
    return not model_config.quantization or _has_flash_rl(model)


def load_weights(model: Any, weights: Weights) -> None:
    """As SGLang's loader calls the model's own."""
    config = getattr(model, "quant_config", None)
    if config is not None and config.get_name() == "mxfp8":
        weights = ((name + "_inv" * name.endswith(".weight_scale"), tensor) for name, tensor in weights)
    with _unwrapped(model):
        model.load_weights(weights)


@contextlib.contextmanager
def _unwrapped(model: nn.Module) -> Iterator[None]:
    """Takes quantised layers out of their adapters' wrappers, which hide their scales from the loader."""
    wrapped = [
        (parent._modules, name, child)
        for parent in (() if _has_flash_rl(model) else model.modules())
        for name, child in parent.named_children()
        if _is_quantized(getattr(child, "base_layer", None))
    ]
    try:
        for children, name, wrapper in wrapped:
            children[name] = wrapper._modules["base_layer"]
        yield
    finally:
        for children, name, wrapper in wrapped:
            children[name] = wrapper


def _is_quantized(module: Any) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def _has_flash_rl(model: Any) -> bool:
    return bool(getattr(model, "flash_rl_initial_load_complete", False))


def _loader() -> Any:
    return importlib.import_module("sglang.srt.model_loader.loader")


class _Latent(NamedTuple):
    """An attention layer that keeps copies of its `kv_b_proj`, made before that is finalised."""

    projection: Any
    deriver: Any  # the model whose `post_load_weights` makes them
    name: str  # of the weight, in that model


def _latent_layers(model: nn.Module) -> dict[nn.Module, _Latent]:
    """All of them, if some are quantised and `post_load_weights` can do one at a time. Otherwise none."""
    layers = {}
    for deriver in model.modules():  # The innermost comes last, and counts.
        derive = getattr(deriver, "post_load_weights", None)
        if derive is None or "weight_names" not in inspect.signature(derive).parameters:
            continue
        for key, attention in deriver.named_modules():
            projection = getattr(attention, "kv_b_proj", None)
            projection = getattr(projection, "base_layer", projection)  # Inside an adapter's wrapper.
            if hasattr(projection, "quant_method"):
                layers[attention] = _Latent(projection, deriver, f"{key}.kv_b_proj.weight")
    return layers if any(_is_quantized(each.projection) for each in layers.values()) else {}


def _finalisers(model: nn.Module, dtype: torch.dtype, latent: Mapping[nn.Module, _Latent]) -> list[Finaliser]:
    loader, device = _loader(), next(model.parameters()).device
    methods = dict(loader._modules_with_quant_method(model))

    def run(modules: Sequence[Any], layer: _Latent | None = None) -> None:
        for owner, cache in _INDEX_CACHES:
            getattr(sys.modules.get(f"sglang.srt.layers.{owner}"), cache, {}).clear()
        with loader.set_default_torch_dtype(dtype):
            if layer is not None:
                layer.deriver.post_load_weights(weight_names=[layer.name])
            for module in filter(methods.__contains__, modules):
                with loader.device_loading_context(module, device):
                    module.quant_method.process_weights_after_loading(module)

    joint = [
        Finaliser([layer.projection, attention], functools.partial(run, [attention, layer.projection], layer))
        for attention, layer in latent.items()
    ]
    taken = {module for finaliser in joint for module in finaliser.modules}
    return joint + [
        Finaliser([each], functools.partial(run, [each])) for each in methods if each not in taken
    ]


@contextlib.contextmanager
def _replaced(model: Any, method: str, function: Callable[..., object]) -> Iterator[None]:
    own = vars(model).get(method)
    vars(model)[method] = function
    try:
        yield
    finally:
        del vars(model)[method]
        if own is not None:
            vars(model)[method] = own


def _check_weights_stay(context: Any) -> None:
    """Experts that are placed or duplicated once, at the start, are followed like any other tensor."""
    moe = context.get_exec().moe
    moving = {
        "--enable-eplb": moe.enable_eplb,
        "--elastic-ep-backend": moe.elastic_ep_backend,
        "--enable-elastic-expert-backup": moe.enable_elastic_expert_backup,
        "--enable-paged-experts": moe.enable_paged_experts,
        "--kt-weight-path": moe.kt_weight_path,
        "--dwdp-size": context.get_parallel().dwdp_size > 1,
        "--offload-group-size": context.get_exec().offload.offload_group_size > 0,
    }
    if flag := next((flag for flag, value in moving.items() if value), None):
        raise LayoutError(
            f"With {flag}, SGLang moves weights while it runs, or keeps copies that an update would not "
            "reach. Start it without that."
        )
