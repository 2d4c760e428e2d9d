"""A GPU's kernel quantises and arranges as the CPU's does, which other tests hold to the references."""

import random

import pytest
import torch

from gpu_rigs import GpuDoubles, on_cpu, real_gpus
from harness import cluster, nudge, same, snapshot, together
from quantized_jobs import blank, floats, scattered, succeeded
from weightsync import Publisher, Subscriber
from weightsync.shard import Arranged

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CONFIGS = [
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    {"quant_method": "mxfp8"},
    {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    },
]


def quantized_on_cpu(state):
    checkpoints = [{} for _ in CONFIGS]
    with cluster(), Publisher(state) as publisher:
        subscribers = [
            Subscriber({}, load=checkpoint.update, quantization=config)
            for checkpoint, config in zip(checkpoints, CONFIGS, strict=True)
        ]
        assert publisher.publish().executor == "cpu"
        succeeded(together(*(subscriber.update for subscriber in subscribers)))
    return checkpoints


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_trainer_on_a_gpu_gives_the_cpus_bits(real, monkeypatch):
    state = floats(0, {"mlp.up_proj.weight": (200, 288), "mlp.gate_proj.weight": (70, 288)}, torch.float32)
    trainer = snapshot(state)
    state["mlp.up_proj.weight"][150, 7] = 3
    wanted = quantized_on_cpu(state)
    gpus = real_gpus() if real else GpuDoubles(monkeypatch, everything=True)
    trainer = gpus.put(trainer)
    engines = [gpus.put(blank(checkpoint)) for checkpoint in wanted]
    with gpus.cluster() as (agent,):
        publishers = [
            Publisher(shards, rank=rank, world_size=2, socket=agent.socket)
            for rank, shards in enumerate(scattered(random.Random(0), trainer, 2))
        ]
        subscribers = [
            Subscriber(engine, quantization=config, socket=agent.socket)
            for engine, config in zip(engines, CONFIGS, strict=True)
        ]
        for mode in "full", "delta":
            published = succeeded(together(*(publisher.publish for publisher in publishers)))[0]
            assert (published.mode, published.executor) == (mode, "cuda")
            for report in succeeded(together(*(subscriber.update for subscriber in subscribers))):
                assert (report.executor, report.verified, report.repaired) == ("cuda", "memory", 0)
            trainer["mlp.up_proj.weight"][150, 7] = 3
    for engine, checkpoint in zip(engines, wanted, strict=True):
        assert same(on_cpu(engine), checkpoint)


def test_an_arranged_shard_on_a_gpu_is_written_and_patched(gpus):
    state = floats(0, {"w": (64, 96)})
    tiles = gpus.put({"tiles": torch.zeros(4, 48, 16, 2, dtype=torch.bfloat16)})["tiles"].permute(0, 2, 1, 3)
    with gpus.cluster() as (agent,):
        publisher, subscriber = (
            Publisher(state, socket=agent.socket),
            Subscriber([Arranged("w", tiles, (0, 0), (64, 96), extent=(64, 96))], socket=agent.socket),
        )
        for mode in "full", "delta":
            nudge(state, 1)
            publisher.publish()
            report = subscriber.update()
            assert (report.mode, report.executor, report.verified, report.repaired) == (
                mode,
                "cuda",
                "memory",
                0,
            )
            assert same({"w": tiles.cpu().reshape(64, 96)}, state)
