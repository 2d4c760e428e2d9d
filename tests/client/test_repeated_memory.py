"""Alternate spellings and inner views repeat other shards' memory, which must be saved and marked once."""

import pytest
import torch
from safetensors.torch import load_file

import lora_models
from harness import background, cluster, nudge, poison, retry, same, snapshot
from restartable import Nodes
from test_spellings import EXPERTS, files, moe, vlm, zeros
from weightsync import CheckError, Publisher, Subscriber


def test_the_adamw_detector_marks_fused_and_separate_experts_in_one_publish(tmp_path):
    trainer = moe(1).float()
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-5)
    fused, separate = zeros(moe(2).state_dict()), zeros(files(trainer, tmp_path))
    with cluster(transfer={"detector": "AdamW"}):
        subscribers = [Subscriber(fused), Subscriber(separate)]
        publisher = Publisher(trainer, optimizer=optimizer)
        for mode in "full", "delta", "delta":
            trainer(input_ids=lora_models.PROMPT, labels=lora_models.PROMPT).loss.backward()
            optimizer.step()
            published = publisher.publish(will_serve=True)
            with publisher.serving():
                reports = [subscriber.update() for subscriber in subscribers]
            assert {(report.mode, report.repaired) for report in reports} == {(mode, 0)}
            assert mode == "full" or published.reason == ""
            assert same(fused, trainer.state_dict())
            assert same(separate, files(trainer, tmp_path))


@pytest.mark.parametrize("repeated", ["fused", "view"])
def test_an_unsynced_buffer_over_repeated_memory_is_not_saved_as_well(repeated):
    trainer, engine = moe(1).state_dict(), moe(2)
    experts = engine.model.layers[0].mlp.experts
    memory = experts.gate_up_proj.data
    if repeated == "view":
        experts.register_buffer("inner", memory := memory[:, :5])
    experts.register_buffer("cached", memory, persistent=False)
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}):
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        for _ in range(3):
            nudge(trainer, 1)
            publisher.publish()
            assert subscriber.update().audit.result == "passed"
            assert same(dict(engine.named_parameters()), trainer)
            assert subscriber.offload().tags["weights"] < memory.nbytes
            poison(engine)


def square_experts(seed):
    """Its published down_proj is the live one transposed, under the same name and shape."""
    return vlm("qwen3_vl_moe", seed, EXPERTS | {"moe_intermediate_size": 32})


def test_the_checker_scrambles_saves_and_restores_each_element_once(tmp_path):
    engine = square_experts(1)
    before = snapshot(engine.state_dict())
    with cluster():
        checker = Subscriber(engine).checker
        checker.snapshot()
        checker.reset()
        with pytest.raises(CheckError, match=f"{len(before)} tensors differ"):
            checker.compare()
        checker.save(tmp_path / "snapshot")
        checker.restore()
    assert same(engine.state_dict(), before)
    assert same(load_file(tmp_path / "snapshot"), files(engine, tmp_path))


@pytest.mark.parametrize("killed", [False, True])
def test_excluded_experts_come_back_after_an_offload(killed):
    trainer, engine = square_experts(1), square_experts(2)
    kept = {name: t.clone() for name, t in engine.state_dict().items() if name.endswith("experts.down_proj")}
    with Nodes({"transfer": {"timeout": "20s", "exclude": ["*.experts.down_proj"]}}) as nodes:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        subscriber.offload()
        poison(engine)
        if killed:
            nodes.kill(0)
            nodes.start(0)
        waking = background(subscriber.update, 1)
        retry(publisher.publish)
        waking.result()
    assert same(engine.state_dict(), trainer.state_dict() | kept)


def test_an_offload_saves_no_experts_that_the_loader_rewrites():
    trainer, engine = square_experts(1), square_experts(2)
    with cluster():
        subscriber = Subscriber(engine, load=lambda pairs: engine.load_state_dict(dict(pairs)))
        Publisher(trainer.state_dict()).publish()
        subscriber.update()
        assert subscriber.offload().tags["weights"] < 1000
        poison(engine)
        subscriber.update()
    assert same(engine.state_dict(), trainer.state_dict())


def test_padding_beside_a_tensor_with_an_inner_view_comes_back():
    memory, trainer = torch.arange(12.0), {"weight": torch.ones(8)}
    engine = {"weight": memory[:8], "half": memory[:4]}  # Together they are as large as their storage.
    with cluster():
        subscriber = Subscriber(engine)
        subscriber.offload()
        poison(engine)
        Publisher(trainer).publish()
        subscriber.update()
    assert memory.tolist() == [1] * 8 + [8, 9, 10, 11]
