"""What each of two ranks does with vLLM's real models, loaders and groups."""

import contextlib
import copy
import os
import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import families
from harness import poison
from ranks import assert_same
from weightsync.layouts import discovery, loading

# Dummy weights randomise these too. The KV cache is not quantised, and nor are activations.
IN_NO_CHECKPOINT = re.compile(r".*(\.attn\..*_(scale|zero_point).*|_input_global_scale)")


def configure(folder, options):
    from vllm.engine.arg_utils import EngineArgs

    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", **copy.deepcopy(options)}
    return EngineArgs(
        model=folder,
        skip_tokenizer_init=not Path(folder, "tokenizer.json").exists(),
        enforce_eager=True,
        weight_transfer_config={"backend": "weightsync"},
        **options,
    ).create_engine_config()


def load(config):
    """The model, and its draft if it has one."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        return [model, load_eagle_model(model, config)] if config.speculative_config else [model]


def start(state, folder, options, socket, through_loader):
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.worker import gpu_worker

    # The wheel lacks the kernel that repacks experts for a CPU, so they stay as Triton takes them on a GPU.
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight
    torch.cpu._is_avx512_bf16_supported = lambda: False  # Nor does it pack a convolution.
    from vllm import distributed, plugins

    plugins.load_general_plugins()
    config = configure(folder, options)
    rank, parallel = torch.distributed.get_rank(), config.parallel_config
    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()
        distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    models = load(config)
    before = {key: tensor.clone() for key, tensor in families.held(*models).items()}
    worker = types.SimpleNamespace(vllm_config=config, model_runner=None, get_draft_model=lambda: models[1])
    with forcing_the_loader(through_loader):
        backend = worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), models[0]
        )
        hook_of(gpu_worker.Worker.compile_or_warm_up_model, worker)
    assert_same(families.held(*models), before)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTSYNC_SOCKET", socket)
        backend.init_transfer_engine(backend.parse_init_info({}))
    state.update(models=models, backend=backend, options=options, worker=worker)
    state["addresses"] = addresses(models)


def set_reload_mode(_, mode):
    os.environ["VLLM_RELOAD_MODE"] = mode


def hook_of(method, worker, **options):
    """The worker's methods are real up to where they would need a GPU."""
    method._weightsync_hook(lambda *_: None, worker, **options)


def addresses(models):
    return {key: tensor.data_ptr() for key, tensor in families.held(*models).items()}


def forcing_the_loader(forced):
    """As `--quantization fp8` does, which no CPU can run."""
    return (
        mock.patch.object(discovery, "_follow", side_effect=loading.NotFollowed("a test says so"))
        if forced
        else contextlib.nullcontext()
    )


def update(state):
    backend = state["backend"]
    backend.start_weight_update()
    backend.update_weights({})
    backend.finish_weight_update()
    return backend.receiver.state()["report"]


def check(state, folder):
    fresh = load(configure(folder, state["options"] | {"load_format": "auto"}))
    held, expected = families.held(*state["models"]), families.held(*fresh)
    if state["options"].get("load_format") == "dummy":
        expected |= {key: held[key] for key in held if IN_NO_CHECKPOINT.fullmatch(key)}
    assert_same(held, expected)
    assert addresses(state["models"]) == state["addresses"]


def sleep_and_wake(state):
    from vllm.v1.worker.gpu_worker import Worker

    hook_of(Worker.sleep, state["worker"], level=2)
    for model in state["models"]:
        poison(dict(model.named_parameters()))
    hook_of(Worker.wake_up, state["worker"])


def stop(state):
    state.pop("backend").shutdown()
