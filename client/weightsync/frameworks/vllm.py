"""The entry point that vLLM runs in each of its processes."""

import importlib

BACKEND = "weightsync"


def register() -> None:
    factory = importlib.import_module("vllm.distributed.weight_transfer.factory").WeightTransferEngineFactory
    if BACKEND not in factory._registry:
        factory.register_engine(BACKEND, "weightsync.frameworks.vllm_backend", "Backend")
