"""The entry point that vLLM runs in each of its processes."""

import contextlib
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from weightsync import errors
from weightsync.frameworks import patching

BACKEND = "weightsync"


def register() -> None:
    factory = importlib.import_module("vllm.distributed.weight_transfer.factory").WeightTransferEngineFactory
    if BACKEND not in factory._registry:
        factory.register_engine(BACKEND, "weightsync.frameworks.vllm_backend", "Backend")
        patching.after_import("vllm.v1.engine.core", _attach_to_core)
        patching.after_import("vllm.model_executor.model_loader.base_loader", _attach_to_loader)


def _attach_to_loader(module: ModuleType) -> None:
    # Without a record, a model that vLLM reworks is loaded whole.
    with contextlib.suppress(errors.SpecError):
        patching.wrap("vllm", module, "process_weights_after_loading", _record)


def _record(finalise: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    config = importlib.import_module("vllm.config").get_current_vllm_config_or_none()
    if getattr(getattr(config, "weight_transfer_config", None), "backend", None) != BACKEND:
        return finalise(model, *args, **kwargs)
    with importlib.import_module("weightsync.layouts").recording(model):
        return finalise(model, *args, **kwargs)


def _attach_to_core(module: ModuleType) -> None:
    # Everyone who has the package installed runs this. A driver is told when it first pauses the server.
    with contextlib.suppress(errors.SpecError):
        importlib.import_module("weightsync.frameworks.vllm_core").attach(module)
