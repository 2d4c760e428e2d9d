"""SGLang's real model runner and our plug-in's receiver, on the ranks of a `Group`, with no server."""

import contextlib
import os
import sys
import types

import torch

import families
from harness import poison
from ranks import assert_same
from sglang_servers import ON_CPU


def prepare(state, port):
    sys.path.insert(0, ON_CPU["PYTHONPATH"])
    os.environ.update(ON_CPU)
    import sgl_kernel  # noqa: F401
    from sglang.srt.plugins import load_plugins

    load_plugins()
    state.update(port=port, stack=contextlib.ExitStack())


def load(state, folder, options):
    from sglang.benchmark import one_batch
    from sglang.srt import runtime_context as context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

    options = {"tp_size": 2, "device": "cpu", "attention_backend": "torch_native", **options}
    arguments = ServerArgs(model_path=folder, skip_tokenizer_init=True, **options)
    ranks = context.SpawnRanks(world_rank=torch.distributed.get_rank(), gpu_id=0)
    one_batch.destroy_model_parallel()
    context.reset_context()
    context.publish(arguments, role="scheduler", ranks=ranks)
    one_batch._init_process_global_configs()
    config = ModelConfig.from_server_args(arguments)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=state["port"])
    bootstrap.init_layer_runtime(model_config=config)
    return ModelRunner(
        model_config=config, mem_fraction_static=0.5, gpu_id=0, nccl_port=state["port"], server_args=arguments
    )


def start(state, folder, gpu, options):
    import gpu_double

    stop(state)
    state["stack"].enter_context(gpu_double.on(gpu))
    state["runner"] = load(state, folder, options)
    state["addresses"] = addresses(state["runner"].model)


def join(state, socket, released=False):
    from weightsync.frameworks import sglang
    from weightsync.frameworks.receiver import Settings

    sglang._Rank.released = released
    if released:
        discard(state["runner"].model)
    before = {key: tensor.clone() for key, tensor in families.held(state["runner"].model).items()}
    manager = types.SimpleNamespace(
        tp_worker=types.SimpleNamespace(model_runner=state["runner"]),
        tp_cpu_group=torch.distributed.group.WORLD,
        offload_tags={"weights"} if released else set(),
        draft_worker=None,
    )
    os.environ["WEIGHTSYNC_SOCKET"] = socket
    state["receiver"] = receiver = sglang._make_receiver(manager)
    state["stack"].callback(receiver.close)
    receiver.join(Settings())
    assert_same(families.held(state["runner"].model), before)
    receiver.wake(weights=True, generating=False)


def update(state):
    return state["receiver"].update()


def discard(model):
    """As a release does on a GPU. SGLang saves the buffers, and makes adapters' wrappers in other memory."""
    wrappers = (module for module in model.modules() if "base_layer" in module._modules)
    spared = [*model.buffers(), *(value for wrapper in wrappers for value in vars(wrapper).values())]
    kept = {each.data_ptr() for each in spared if isinstance(each, torch.Tensor)}
    poison({key: tensor for key, tensor in families.held(model).items() if tensor.data_ptr() not in kept})


def sleep_and_wake(state):
    state["receiver"].sleep(discard=True)
    discard(state["runner"].model)
    assert state["receiver"].wake(weights=True, generating=True)


def stop(state):
    state["stack"].close()


def addresses(model):
    return {key: tensor.data_ptr() for key, tensor in families.held(model).items()}


def check(state, folder, options):
    """The model holds what a fresh load of `folder` gives, where its tensors have always been."""
    assert_same(families.held(state["runner"].model), families.held(load(state, folder, options).model))
    assert addresses(state["runner"].model) == state["addresses"]
