"""TRL's GRPO trains, and real vLLM generates from each version."""

import contextlib
import itertools

import datasets
import peft
import pytest
import torch
import trl

import weightsync
import weightsync.frameworks.trl
from harness import background
from restartable import Nodes
from rigs import PROMPT, SPEC, build, save, save_tokenizer
from vllm_servers import serve

STEPS = 3


def low_words(completion_ids, **_):
    return [sum(token < 500 for token in ids) / len(ids) for ids in completion_ids]


def distance(model, generation):
    """Between the model's log-probabilities and the engine's, for tokens that the engine draws."""
    prompt = PROMPT[:8]
    _, (tokens, *_), (theirs, *_), *_ = generation.generate([prompt], None, 1)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    ours = logits.float().log_softmax(-1)[range(len(tokens)), tokens]
    return (ours - torch.tensor(theirs).flatten()).abs().mean().item()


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
        weightsync.frameworks.trl.enable()
        trainer = trl.GRPOTrainer(
            folder,
            low_words,
            trl.GRPOConfig(
                tmp_path / "out",
                use_cpu=True,
                use_vllm=True,
                vllm_mode=mode,
                vllm_server_base_url=url,
                vllm_max_model_length=64,
                max_steps=STEPS,
                learning_rate=1e-2,
                per_device_train_batch_size=4,
                num_generations=4,
                max_completion_length=16,
                report_to="none",
                save_strategy="no",
            ),
            datasets.Dataset.from_dict({"prompt": ["w5 w6 w7", "w8 w9"] * STEPS}),
            peft_config=peft.LoraConfig(r=8, lora_alpha=64, target_modules="all-linear") if lora else None,
        )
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
