"""vLLM's official wheel cannot generate without a GPU. Its models, loaders and groups are real here."""

import contextlib
import copy
import os
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import families
import weightsync
from harness import poison
from ranks import Group, assert_same
from rigs import SPEC, build, save, step
from weightsync import Publisher
from weightsync.layouts import discovery, loading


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
    """As FP8 does, which no CPU can run."""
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
    assert_same(families.held(*state["models"]), families.held(*fresh))
    assert addresses(state["models"]) == state["addresses"]


def sleep_and_wake(state):
    from vllm.v1.worker.gpu_worker import Worker

    hook_of(Worker.sleep, state["worker"], level=2)
    for model in state["models"]:
        poison(dict(model.named_parameters()))
    hook_of(Worker.wake_up, state["worker"])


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


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
FAMILY_CASES = {
    "deepseek_v3": ("deepseek_v3", MTP),
    "deepseek_v3_with_no_draft": ("deepseek_v3", {"enable_expert_parallel": True}),
    "deepseek_v3_through_the_loader": ("deepseek_v3", MTP),
    "deepseek_v3_on_dummy_weights": ("deepseek_v3", {"load_format": "dummy"}),
    "glm4_moe": ("glm4_moe", MTP),
    "qwen3_5": ("qwen3_5", MTP),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss_through_the_loader": ("gpt_oss", {}),
    "gpt_oss_through_the_layerwise_loader": ("gpt_oss", {}),
    "qwen3_5_through_the_loader": ("qwen3_5", {}),
    "qwen3_5_through_the_layerwise_loader": ("qwen3_5", MTP),
    "gemma3": ("gemma3", {}),
}


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_a_family_and_its_draft_hold_what_their_own_loader_gives(case, ranks, tmp_path):
    (family, options), forced = FAMILY_CASES[case], "loader" in case
    trainer, mtp = families.build(family, 1), families.mtp_layer(family, 2)
    first = families.publish(families.build(family, 0), mtp, tmp_path / "0")
    expected = "loader-input" if forced else "memory"
    with weightsync.local(SPEC, nodes=2) as cluster:
        ranks.run(set_reload_mode, "layerwise" if "layerwise" in case else "auto")
        ranks.run(start, first, options, cluster.agents[1].socket, forced)
        with Publisher(trainer) as publisher:
            for version, mode in (1, "full"), (2, "delta"):
                step(trainer)
                publisher.publish()
                assert [(r["mode"], r["verified"]) for r in ranks.run(update)] == [(mode, expected)] * 2
                ranks.run(check, folder := families.publish(trainer, mtp, tmp_path / str(version)))
            ranks.run(sleep_and_wake)
            ranks.run(check, folder)
        if mtp:
            mtp = families.mtp_layer(family, 3)
            with Publisher(families.saved(trainer) | mtp) as publisher:
                publisher.publish()
                ranks.run(update)
                ranks.run(check, folder := families.publish(trainer, mtp, tmp_path / "3"))
                ranks.run(sleep_and_wake)
                ranks.run(check, folder)
        if family == "qwen3_5":
            cluster.configure({"default": families.WITHOUT_TOWER})
            with Publisher(families.step_text_only(trainer, folder)) as publisher:
                publisher.publish()
                ranks.run(update)
                ranks.run(sleep_and_wake)
                ranks.run(check, families.publish(trainer, mtp, tmp_path / "4"))
        ranks.run(stop)
