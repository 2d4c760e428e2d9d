"""Whatever the shardings, an engine gets the bits that an independent implementation gives."""

import random

import pytest
import torch

from gpu_rigs import GpuDoubles, on_cpu, real_gpus
from quantized_jobs import Sync, blank, floats, scattered
from quantized_references import FORMATS
from ranks import assert_same
from weightsync._rank.quantized import tables


def model(rng, name, dtype):
    reference = FORMATS[name]
    columns = [
        reference.multiple * rng.randint(70 // reference.multiple, 300 // reference.multiple) for _ in "abc"
    ]
    shapes = {
        "attention.q_proj.weight": (rng.randint(130, 200), columns[0]),
        "attention.k_proj.weight": (rng.randint(1, 40), columns[0]),
        "mlp.down_proj.weight": (rng.randint(33, 70), columns[1]),
        "norm.weight": (40,),
        "lm_head.weight": (9, 33),
    }
    if reference.stacks:
        shapes["mlp.experts.down_proj"] = (3, rng.randint(20, 50), columns[2])
    if name == "gpt-oss":
        shapes = {key: (*shape[:-2], *shape[:-3:-1]) for key, shape in shapes.items()}
    state = floats(rng.randrange(1000), shapes, dtype)
    # A block of zeros, zeros of the other sign, and a block whose largest size is a power of two times 448.
    weight = state["attention.q_proj.weight"]
    weight[:128, :128], weight[-1, -3:], weight[-1, 0] = 0, -0.0, 1.75
    return state


@pytest.mark.parametrize("executor", ["cpu", "torch", "cuda", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FORMATS)
def test_random_shardings_give_the_references_bits(name, executor, monkeypatch):
    rng, reference = random.Random(name + executor), FORMATS[name]
    monkeypatch.setattr(tables, "chunk_elements", lambda device: 500)
    if executor == "torch":
        monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch")
    if executor == "cuda":  # The kernels' source runs on the CPU, behind the driver's double.
        GpuDoubles(monkeypatch, everything=True)
    trainer = model(rng, name, rng.choice([torch.bfloat16, torch.float32]))
    engine = blank(reference.quantize(trainer))
    if executor == "gpu":
        trainer, executor = real_gpus().put(trainer), "cuda"
    with Sync() as sync:
        sync.trainer(*scattered(rng, trainer, 3))
        ranks = sync.engine(*scattered(rng, engine, 2, depth=1, copies=1), quantization=reference.config)
        assert sync.update(ranks).mode == "full"
        assert sync.published.executor == executor
        assert_same(engine, reference.quantize(on_cpu(trainer)))
        for tensor in trainer.values():
            tensor.view(-1)[rng.sample(range(tensor.numel()), 5)] *= -1.5
        sync.update(ranks)
        assert "delta" in {report.mode for report in sync.reports}
        assert_same(engine, reference.quantize(on_cpu(trainer)))
