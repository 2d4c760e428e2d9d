"""The entry point that vLLM runs in each of its processes."""

import contextlib
import importlib
from types import ModuleType

from weightsync import errors
from weightsync.frameworks import patching

BACKEND = "weightsync"


def register() -> None:
    factory = importlib.import_module("vllm.distributed.weight_transfer.factory").WeightTransferEngineFactory
    if BACKEND not in factory._registry:
        factory.register_engine(BACKEND, "weightsync.frameworks.vllm_backend", "Backend")
        patching.after_import("vllm.v1.engine.core", _attach_to_core)


def _attach_to_core(module: ModuleType) -> None:
    # Everyone who has the package installed runs this. A driver is told when it first pauses the server.
    with contextlib.suppress(errors.SpecError):
        importlib.import_module("weightsync.frameworks.vllm_core").attach(module)
