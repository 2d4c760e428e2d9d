"""vLLM's official wheel cannot generate without a GPU. Its models, loaders and groups are real here."""

import contextlib
import types
from unittest import mock

import pytest
import torch

import weightsync
from harness import poison
from ranks import Group, assert_same
from rigs import SPEC, build, save, step
from weightsync import Publisher
from weightsync.layouts import discovery


def configure(folder, options):
    from vllm.engine.arg_utils import EngineArgs

    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", **options}
    return EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        weight_transfer_config={"backend": "weightsync"},
        **options,
    ).create_engine_config()


def load(config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def start(state, folder, options, socket, through_loader):
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.worker import gpu_worker

    # The wheel lacks the kernel that repacks experts for a CPU, so they stay as Triton takes them on a GPU.
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight
    from vllm import distributed, plugins

    plugins.load_general_plugins()
    config = configure(folder, options)
    rank, parallel = torch.distributed.get_rank(), config.parallel_config
    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()
        distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    model = load(config)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with forcing_the_loader(through_loader):
        backend = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )
    assert_same(model.state_dict(), before)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTSYNC_SOCKET", socket)
        backend.init_transfer_engine(backend.parse_init_info({}))
    state.update(model=model, backend=backend, options=options, worker=gpu_worker.Worker)
    state["addresses"] = [parameter.data_ptr() for parameter in model.parameters()]


def forcing_the_loader(forced):
    """As FP8 does, which no CPU can run."""
    return (
        mock.patch.object(discovery, "_rework", return_value="a test says so")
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
    assert_same(dict(state["model"].named_parameters()), dict(fresh.named_parameters()))
    assert [parameter.data_ptr() for parameter in state["model"].parameters()] == state["addresses"]


def sleep_and_wake(state):
    """The worker's methods are real up to where they would call the GPU's allocator."""
    worker = types.SimpleNamespace(
        weight_transfer_engine=state["backend"], vllm_config=state["backend"].vllm_config
    )
    state["worker"].sleep._weightsync_hook(lambda *_: None, worker, level=2)
    for parameter in state["model"].parameters():
        poison({"": parameter})
    state["worker"].wake_up._weightsync_hook(lambda *_: None, worker)


def stop(state):
    state.pop("backend").shutdown()


def hooked_in_the_core(_):
    from vllm.v1.engine.core import EngineCore

    from vllm import plugins

    plugins.load_general_plugins()
    return hasattr(EngineCore.collective_rpc, "_weightsync_hook")


def test_the_hooks_attach_to_the_engine_core(ranks):
    assert ranks.run(hooked_in_the_core) == [True, True]


@pytest.fixture(scope="module")
def ranks():
    with Group(2) as group:
        yield group


CASES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "expert_parallel": ("qwen3_moe", {"enable_expert_parallel": True}),
    "pipeline": ("qwen3", {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}),
    "dummy_weights": ("llama", {"load_format": "dummy"}),
    "loader": ("qwen3", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_hold_what_their_own_loader_gives(case, ranks, tmp_path):
    (kind, options), proof = CASES[case], "loader-input" if case == "loader" else "memory"
    trainer = build(kind, 1)
    with weightsync.local(SPEC, nodes=2) as cluster:
        ranks.run(
            start, save(build(kind, 0), tmp_path / "0"), options, cluster.agents[1].socket, case == "loader"
        )
        publisher = Publisher(trainer)
        for version, mode in (1, "full"), (2, "delta"):
            step(trainer)
            publisher.publish()
            reports = ranks.run(update)
            assert [(r["version"], r["mode"], r["verified"]) for r in reports] == [(version, mode, proof)] * 2
            ranks.run(check, folder := save(trainer, tmp_path / str(version)))
        ranks.run(sleep_and_wake)
        ranks.run(check, folder)
        ranks.run(stop)
