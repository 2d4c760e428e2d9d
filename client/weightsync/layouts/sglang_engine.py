"""What discovery needs to know of SGLang. None of it depends on the model."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from weightsync._rank.loader import Weights
from weightsync.errors import LayoutError
from weightsync.layouts.discovery import EngineLayout, Gather, alone, discover
from weightsync.layouts.manifest import Manifest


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
    _check_not_quantised(model_config.hf_config, "--quantization fp8 --load-format flash_rl")
    _check_weights_stay(importlib.import_module("sglang.srt.runtime_context"))
    requantises = getattr(model, "flash_rl_initial_load_complete", False)
    if model_config.quantization and not requantises:
        raise LayoutError(
            f"SGLang quantises to {model_config.quantization} only at its first load, and would cast an "
            "update without scales. Start it with --load-format flash_rl."
        )
    loader = importlib.import_module("sglang.srt.model_loader.loader").DefaultModelLoader
    device = next(model.parameters()).device
    derive = getattr(model, "post_load_weights", None)

    def load(weights: Weights) -> None:
        """Without `derive`, and without the quantiser that flash_rl puts in front of it."""
        with contextlib.ExitStack() as stack:
            if derive is not None:
                stack.enter_context(_replaced(model, "post_load_weights", lambda *_, **__: None))
            if requantises:
                plain = functools.partial(type(model).load_weights, model)
                stack.enter_context(_replaced(model, "load_weights", plain))
            model.load_weights(weights)

    def finalise() -> None:
        loader.restore_weights_before_loading(model, device)
        loader.postprocess_weights(model, device)

    manifest = Manifest.read(
        model_config.model_path, model_config.hf_config, loaded=loaded, revision=model_config.revision
    )
    reason = "the engine quantises to fp8" if requantises else ""
    return discover(
        model,
        manifest,
        model_config.dtype,
        load,
        finalise=finalise,
        derive=derive,
        target=target,
        reason=reason,
        asleep=asleep,
        gather=gather,
    )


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


def _check_not_quantised(config: Any, flags: str) -> None:
    if getattr(config, "quantization_config", None):
        raise LayoutError(
            "The engine has a quantization_config, from its checkpoint or from an override such as verl's "
            "rollout.quantization, so its loader expects scales that a trainer does not have. Start it from "
            f"the unquantised checkpoint, with only {flags}."
        )
