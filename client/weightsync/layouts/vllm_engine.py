"""What discovery needs to know of vLLM. None of it depends on the model."""

import importlib
from typing import Any

import torch

from weightsync._rank.loader import Weights
from weightsync.errors import LayoutError
from weightsync.layouts.discovery import EngineLayout, Gather, alone, discover
from weightsync.layouts.manifest import Manifest


def vllm(model: Any, vllm_config: Any, *, gather: Gather = alone, target: Any = None) -> EngineLayout:
    """The layout of a vLLM worker's model, straight after it has been loaded.

    With `target`, which is that model, it is the layout of the draft `model`.
    """
    config, load_config = vllm_config.model_config, vllm_config.load_config
    if target is not None:
        speculation = vllm_config.speculative_config
        config, load_config = speculation.draft_model_config, speculation.draft_load_config or load_config
        for option in "prefill_context_kv_only", "draft_lm_head_quantization":
            if getattr(speculation, option, None):
                raise LayoutError(f"With {option}, vLLM frees or replaces some of the draft's weights.")
    _check_not_quantised(config.hf_config, "--quantization fp8")
    if vllm_config.parallel_config.enable_eplb:
        raise LayoutError("vLLM's expert load balancer moves experts between ranks. Turn off --enable-eplb.")
    loading = importlib.import_module("vllm.model_executor.model_loader.utils")
    configured = importlib.import_module("vllm.config").set_current_vllm_config

    def load(weights: Weights) -> None:
        with configured(vllm_config):
            model.load_weights(weights)

    def finalise() -> None:
        for module in model.modules():
            vars(module).pop("_already_called_process_weights_after_loading", None)
        device = torch.device(vllm_config.device_config.device)
        with configured(vllm_config):
            loading.process_weights_after_loading(model, config, device)
            for module in model.modules():  # vLLM runs these at the first load alone.
                if kernel := getattr(getattr(module, "quant_method", None), "moe_kernel", None):
                    kernel.fused_experts.process_weights_after_loading(module)

    loaded = load_config.load_format != "dummy"
    manifest = Manifest.read(config.model, config.hf_config, loaded=loaded, revision=config.revision)
    reason = f"the engine quantises to {config.quantization}" if config.quantization else ""
    return discover(
        model, manifest, config.dtype, load, finalise=finalise, target=target, reason=reason, gather=gather
    )


def _check_not_quantised(config: Any, flags: str) -> None:
    if getattr(config, "quantization_config", None):
        raise LayoutError(
            "The engine has a quantization_config, from its checkpoint or from an override such as verl's "
            "rollout.quantization, so its loader expects scales that a trainer does not have. Start it from "
            f"the unquantised checkpoint, with only {flags}."
        )
