"""TRL's GRPO trains, and real vLLM generates from each version."""

import contextlib
import itertools

import pytest
from trl_ranks import STEPS, distance, train_sharded, trainer_of

import weightsync
from harness import background
from ranks import Group
from restartable import Nodes
from rigs import SPEC, build, save, save_tokenizer
from vllm_servers import serve


@pytest.mark.parametrize(("mode", "lora"), [("server", False), ("server", True), ("colocate", False)])
def test_grpo_trains_through_an_agent_that_is_killed_in_a_pause(mode, lora, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    folder = save(build("llama", 0), save_tokenizer(tmp_path / "model"))
    with contextlib.ExitStack() as stack:
        nodes = stack.enter_context(Nodes(SPEC | {"lora": {"mode": "Merged" if lora else "None"}}))
        engine = weightsync.VLLMServer if mode == "server" else weightsync.VLLMInProcess
        update, updates = engine.update, itertools.count(1)

        def update_after_a_kill(*arguments):
            if next(updates) == 2:
                nodes.kill(0)
                background(nodes.start, 0, after=1)
            return update(*arguments)

        monkeypatch.setattr(engine, "update", update_after_a_kill)
        url = stack.enter_context(serve(folder)) if mode == "server" else None
        options = {"use_cpu": True, "vllm_mode": mode, "vllm_server_base_url": url}
        trainer = trainer_of(folder, tmp_path / "out", lora=lora, **options)
        trainer.train()
        generation = trainer.vllm_generation
        assert (trainer.state.global_step, next(updates)) == (STEPS, STEPS + 2)
        version = generation.delivery.published.version
        stale = distance(trainer.model, generation)
        generation.sync_weights()
        ((report,),) = generation.delivery.updated.values()
        assert report.version == version + 1
        assert distance(trainer.model, generation) < min(0.05, stale / 3)
        assert distance(build("llama", 0), generation) > 0.3


@pytest.mark.parametrize("lora", [False, True])
def test_grpo_trains_on_two_ranks_of_zero_3_and_of_fsdp1(lora, tmp_path):
    model = build("llama", 0)
    folder = save(model, save_tokenizer(tmp_path / "model"))
    spec = SPEC | {"lora": {"mode": "Merged" if lora else "None"}}
    with weightsync.local(spec) as running, serve(folder) as url:
        for syncs, sharding in enumerate(["zero3", "fsdp1"], start=1):
            with Group(2) as ranks:
                results = ranks.run(train_sharded, sharding, lora, folder, url, running.agents[0].socket)
            for report, stale, fresh, held in results:
                assert report.version == syncs * (STEPS + 1)
                assert fresh < min(0.05, stale / 3)
                assert held < 0.6 * model.num_parameters()
