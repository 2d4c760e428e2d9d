"""Whatever the shardings, an engine gets the bits that an independent implementation gives."""

import random

import pytest
import torch

from gpu_rigs import GpuDoubles, on_cpu
from quantized_jobs import Sync, blank, floats, scattered
from quantized_references import FORMATS
from ranks import assert_same
from weightsync._rank.quantized import tables


def model(rng, dtype):
    shapes = {
        "attention.q_proj.weight": (32 * rng.randint(5, 6), width := 32 * rng.randint(5, 9)),
        "attention.k_proj.weight": (rng.randint(1, 40), width),
        "mlp.down_proj.weight": (rng.randint(130, 150), rng.randint(130, 200)),
        "mlp.up_proj.weight": (rng.randint(33, 70), 8 * rng.randint(3, 20)),
        "mlp.experts.down_proj": (3, 32 * rng.randint(1, 3), 32 * rng.randint(1, 3)),
        "norm.weight": (40,),
    }
    state = floats(rng.randrange(1000), shapes, dtype)
    # A block of zeros, zeros of the other sign, and a block whose largest size is a power of two times 448.
    weight = state["attention.q_proj.weight"]
    weight[:128, :128], weight[-1, -3:], weight[-1, 0] = 0, -0.0, 1.75
    return state


def expected(name, trainer):
    """The weights that the format cannot hold stay floats."""
    reference, state = FORMATS[name], on_cpu(trainer)
    fitting = {
        key: weight
        for key, weight in state.items()
        if weight.ndim in (2, 2 + reference.stacks)
        and weight.shape[-2 if name == "gpt-oss" else -1] % reference.multiple == 0
    }
    return {key: t.bfloat16() for key, t in state.items() if key not in fitting} | reference.quantize(fitting)


@pytest.mark.parametrize(
    ("executor", "seed"),
    [("cpu", 0), ("torch", 2), ("cuda", 3)],
)
def test_random_shardings_give_the_references_bits_in_every_format(executor, seed, monkeypatch):
    rng = random.Random(seed)
    trainer = model(rng, torch.float32 if seed % 2 else torch.bfloat16)
    monkeypatch.setattr(tables, "chunk_elements", lambda device: 500)
    if executor == "cuda":  # The kernels' source runs on the CPU, behind the driver's double.
        GpuDoubles(monkeypatch, everything=True)
    engines = {name: blank(expected(name, trainer)) for name in FORMATS}
    with Sync() as sync:
        monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch" if executor == "torch" else "native")
        sync.trainer(*scattered(rng, trainer, 3))
        if executor == "cuda":  # Each rank would spend its time on the executor's self-test.
            monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch")
        ranks = [
            rank
            for name, engine in engines.items()
            for rank in sync.engine(
                *scattered(rng, engine, 2, 1, copies=1), quantization=FORMATS[name].config
            )
        ]
        for mode in "full", "delta":
            sync.update(ranks)
            assert (sync.published.mode, sync.published.executor) == (mode, executor)
            for name, engine in engines.items():
                print(name, mode)
                assert_same(engine, expected(name, trainer))
            for tensor in trainer.values():
                tensor.view(-1)[rng.sample(range(tensor.numel()), 5)] *= -1.5
