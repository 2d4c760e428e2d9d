"""What discovery needs to know of vLLM. None of it depends on the model."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightsync._rank.loader import Weights
from weightsync.errors import LayoutError
from weightsync.layouts.discovery import EngineLayout, Gather, alone, discover
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.replay import Finaliser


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
    if vllm_config.parallel_config.enable_eplb:
        raise LayoutError("vLLM's expert load balancer moves experts between ranks. Turn off --enable-eplb.")
    finalising = _Finalising(model, config, vllm_config)

    def load(weights: Weights) -> None:
        with finalising.configured():
            model.load_weights(weights)

    loaded = load_config.load_format != "dummy"
    manifest = Manifest.read(config.model, config.hf_config, loaded=loaded, revision=config.revision)
    if manifest.quantization and manifest.quantization.get("quant_method") == "gpt_oss_mxfp4":
        manifest.quantization["quant_method"] = "mxfp4"  # as the checkpoint has it
    by_itself = config.quantization and manifest.quantization is None
    return discover(
        model,
        manifest,
        config.dtype,
        load,
        finalisers=finalising.finalisers(),
        finalise=finalising.rest,
        target=target,
        reason=f"the engine quantises to {config.quantization}" if by_itself else "",
        gather=gather,
    )


def _import(name: str) -> Any:
    return importlib.import_module(f"vllm.{name}")


class _Finalising:
    """vLLM's `process_weights_after_loading`, in its parts."""

    def __init__(self, model: Any, model_config: Any, vllm_config: Any) -> None:
        self._model, self._dtype, self._config = model, model_config.dtype, vllm_config
        self._device = torch.device(vllm_config.device_config.device)
        self._loading = _import("model_executor.model_loader.utils")
        self._method = _import("model_executor.layers.quantization.base_config").QuantizeMethodBase
        self._is_attention = _import("model_executor.layers.attention").is_deferred_attention_layer
        # From 0.35 it runs every module's own hook, and those take no dtype.
        self._run_hooks = getattr(self._loading, "finalize_model_weights", None)
        self._latent = [
            each for each in model.modules() if self._is_attention(each) and hasattr(each, "kv_b_proj")
        ]

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        default_dtype = _import("utils.torch_utils").set_default_torch_dtype
        with _import("config").set_current_vllm_config(self._config), default_dtype(self._dtype):
            yield

    def finalisers(self) -> list[Finaliser]:
        """Latent attention is finalised with the projection that it takes its weights from."""
        units = [(getattr(each.kv_b_proj, "base_layer", each.kv_b_proj), each) for each in self._latent]
        taken = {module for unit in units for module in unit}
        for module in self._model.modules():
            own = (module._modules | vars(module)).get("quant_method")  # An adapter's wrapper has none.
            if isinstance(own, self._method) and module not in taken and not self._is_attention(module):
                units.append((module,))  # type: ignore[arg-type]
        return [Finaliser(modules, functools.partial(self._finalise, modules)) for modules in units]

    def _finalise(self, modules: Sequence[Any]) -> None:
        with self.configured():
            for module in modules:
                if isinstance(method := getattr(module, "quant_method", None), self._method):
                    vars(module).pop("_already_called_process_weights_after_loading", None)
                    # Only a model with no record has a kernel here. vLLM sets it up at the first load alone.
                    kernel = getattr(method, "moe_kernel", None)
                    with self._loading.device_loading_context(module, self._device):
                        method.process_weights_after_loading(module)
                        if kernel:
                            kernel.fused_experts.process_weights_after_loading(module)
                if self._is_attention(module):
                    self._finalise_attention(module)

    def _finalise_attention(self, module: Any) -> None:
        with self._loading.device_loading_context(module, self._device):
            module.process_weights_after_loading(*() if self._run_hooks else (self._dtype,))

    def rest(self) -> None:
        """The hooks of the model and its modules, apart from latent attention's."""
        with self.configured(), contextlib.ExitStack() as stack:
            for module in self._latent:
                vars(module)["process_weights_after_loading"] = lambda *_: None
                stack.callback(vars(module).pop, "process_weights_after_loading")
            if self._run_hooks:
                return self._run_hooks(self._model, self._device)  # type: ignore[no-any-return]
            for module in filter(self._is_attention, self._model.modules()):
                self._finalise_attention(module)
            getattr(self._model, "process_weights_after_loading", lambda: None)()
