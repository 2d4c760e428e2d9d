"""What trainers and engines do with their GPU tensors, through the public API.

It imports only torch, which is all that a host of scripts/gpu-check is sure to have. On the doubles the
tensors are the CPU's, so streams and graphs are put to the test only on a real GPU.
"""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpu_rigs import on_cpu
from harness import nudge, overwrite, same, size, weights
from weightsync import Publisher, Subscriber

WIDTH = 515
BUSY_CYCLES = 500_000_000  # About a quarter of a second.


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 700), nn.Tanh(), nn.Linear(700, 131)).to(dtype)


def place(gpus, module):
    parameters = dict(module.named_parameters())
    for name, tensor in gpus.put({name: p.detach() for name, p in parameters.items()}).items():
        parameters[name].data = tensor
    return module


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, WIDTH, device=next(model.parameters()).device)).square().mean().backward()
    optimizer.step()


@contextlib.contextmanager
def syncing(gpus, trainer, engine, transfer=None, optimizer=None, load=None, **spec):
    """Yields a function that makes the plug-ins' calls between two nodes, and returns the engine's report."""

    def sync(before_update=lambda: None):
        published = publisher.publish(will_serve=True)
        publisher.wait(published.version, staged=True)
        with publisher.serving():
            before_update()
            updated = subscriber.update(published.version)
        # A repair would hide a fault.
        assert (updated.verified, updated.repaired) == ("loader-input" if load else "memory", 0)
        if not spec and not load:
            assert (published.executor, updated.executor) == ("cuda", "cuda"), (published, updated)
        return updated

    with (
        gpus.cluster(2, transfer={"transport": "Host", **(transfer or {})}, **spec) as agents,
        Publisher(trainer, optimizer=optimizer, socket=agents[0].socket) as publisher,
        Subscriber(engine, load=load, socket=agents[1].socket) as subscriber,
    ):
        yield sync


def equal(engine, trainer):
    return same(on_cpu(engine), on_cpu(trainer))


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_the_adamw_detector_misses_no_change(gpus, kind):
    trainer, engine = place(gpus, network(1)), place(gpus, network(0, torch.bfloat16))
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-6, **{kind: True})
    with syncing(gpus, trainer, engine, {"detector": "AdamW"}, optimizer) as sync:
        for mode in "full", "delta", "delta":
            train(trainer, optimizer)
            report = sync()
            assert report.mode == mode
            assert equal(engine.state_dict(), trainer.state_dict())
        assert 0 < report.wire_bytes < size(engine.state_dict()) / 2


# The client knows PEFT's layers by these names.
_Tuner = type("BaseTunerLayer", (nn.Module,), {"__module__": "peft.tuners.tuners_utils"})
_Lora = type("LoraLayer", (_Tuner,), {"__module__": "peft.tuners.lora.layer"})


class PeftLinearDouble(_Lora):
    """Has what the client reads of PEFT's adapted Linear. The tests of LoRA on the CPU use the real one."""

    active_adapters, merged_adapters, disable_adapters = ("default",), (), False

    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(WIDTH, 700, bias=False).requires_grad_(False)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(WIDTH, 4, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(4, 700, bias=False)})
        self.scaling, self.use_dora = {"default": 2.0}, {}

    def get_base_layer(self):
        return self.base_layer


PeftLinearDouble.__module__, PeftLinearDouble.__name__ = "peft.tuners.lora.layer", "Linear"


@torch.no_grad()
def draw_eighths(parameter, seed):
    """Their products and sums are exact, so any way to merge them gives the same bits."""
    parameter.copy_(torch.randint(-8, 9, parameter.shape, generator=torch.Generator().manual_seed(seed)) / 8)


def test_merged_lora_gives_the_engine_w_plus_sba(gpus):
    trainer = place(gpus, nn.ModuleDict({"proj": PeftLinearDouble()}))
    engine = gpus.put({"proj.weight": torch.zeros(700, WIDTH, dtype=torch.bfloat16)})
    w, a, b = trainer.parameters()
    for seed, parameter in enumerate((w, a, b)):
        draw_eighths(parameter, seed)
    with syncing(gpus, trainer, engine, lora={"mode": "Merged"}) as sync:
        for mode in "full", "delta":
            draw_eighths(b[:20], len(mode))
            assert sync().mode == mode
            assert torch.equal(engine["proj.weight"].cpu(), (w.cpu() + 2 * b.cpu() @ a.cpu()).bfloat16())


def test_an_adapter_moves_without_its_frozen_weights(gpus):
    def adapted(seed):
        torch.manual_seed(seed)
        factors = {"lora_A": nn.Linear(WIDTH, 4, bias=False), "lora_B": nn.Linear(4, 700, bias=False)}
        return place(gpus, nn.ModuleDict({"frozen": nn.Linear(WIDTH, 700).requires_grad_(False), **factors}))

    trainer, engine = adapted(1), adapted(0)
    with syncing(gpus, trainer, engine, lora={"mode": "Adapter"}) as sync:
        assert sync().wire_bytes >= size(trainer.state_dict())
        draw_eighths(trainer.lora_B.weight, 2)
        report = sync()
        assert equal(engine.state_dict(), trainer.state_dict())
        assert (report.executor, 0 < report.wire_bytes < trainer.frozen.weight.nbytes / 10) == ("cuda", True)


def test_a_loader_gets_whole_tensors_from_deltas(gpus):
    trainer, engine = gpus.put(weights(1)), gpus.put(weights(0))
    with syncing(gpus, trainer, engine, load=lambda pairs: overwrite(engine, dict(pairs))) as sync:
        for seed, mode in enumerate(["full", "delta"]):
            nudge(trainer, seed)
            assert sync().mode == mode
            assert equal(engine, trainer)


@pytest.fixture
def lone_rank(monkeypatch):
    """A group of one sends nothing, so gloo serves for CUDA tensors too."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_an_fsdp2_trainer(gpus, lone_rank):
    from torch.distributed.fsdp import fully_shard  # It is slow to import.

    trainer, engine = place(gpus, network(1)), place(gpus, network(0, torch.bfloat16))
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, engine[0].weight.device.type)
    for module in trainer[0], trainer[2], trainer:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-6)

    def shards():
        return {name: parameter.detach().to_local() for name, parameter in trainer.named_parameters()}

    gpus.put(shards())  # FSDP2 has made new tensors, which the doubles must be told of.
    with syncing(gpus, trainer, engine) as sync:
        for mode in "full", "delta":
            train(trainer, optimizer)
            assert sync().mode == mode
            assert equal(engine.state_dict(), shards())


def test_an_engine_that_was_made_in_inference_mode(gpus):
    trainer = gpus.put(weights(1))
    with torch.inference_mode():
        engine = gpus.put(weights(0))
    assert engine["big"].is_inference()
    with syncing(gpus, trainer, engine) as sync:
        for seed, inside in enumerate([False, True, False]):
            nudge(trainer, seed)
            with torch.inference_mode(inside):
                sync()
            assert equal(engine, trainer)


def captured(compute, device):
    """A function that replays `compute` on the memory that it has used now."""
    if device.type != "cuda":
        return compute
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        compute()  # Kernels are loaded at their first launch.
    with torch.cuda.graph(graph, stream=side):
        output = compute()

    def replay():
        graph.replay()
        return output

    return replay


def test_a_captured_graph_computes_with_the_new_weights(gpus):
    """It is captured while both ranks are joined, as an engine's is, so they must leave the driver alone."""
    trainer, engine = gpus.put(weights(1)), gpus.put(weights(0))
    weight = engine["big"]
    with syncing(gpus, trainer, engine) as sync:
        replay = captured(lambda: weight * 2, weight.device)
        for seed, mode in enumerate(["full", "delta"]):
            nudge(trainer, seed)
            assert sync().mode == mode
            assert torch.equal(replay(), trainer["big"] * 2)


def keep_busy(device):
    """Whatever is queued next on the current stream has not begun when the host goes on."""
    if device.type == "cuda":
        torch.cuda._sleep(BUSY_CYCLES)


@pytest.mark.parametrize("stream", ["default", "own"])
def test_work_that_is_queued_on_the_current_stream_comes_first(gpus, stream):
    trainer, engine = gpus.put(weights(1)), gpus.put(weights(0))
    device = engine["big"].device
    # Made beforehand, as a copy from the host or an allocation may wait for the stream.
    versions = [weights(1), weights(1), weights(1)]
    for seed, version in enumerate(versions):
        nudge(version, seed)
    steps = [version["big"].to(device) for version in [weights(0), *versions]]
    read = torch.empty_like(engine["big"])

    def generate():
        keep_busy(device)
        read.copy_(engine["big"])

    accelerator = torch.get_device_module(device)
    accelerator.synchronize(device)
    current = accelerator.stream(accelerator.Stream()) if stream == "own" else contextlib.nullcontext()
    with syncing(gpus, trainer, engine) as sync, current:
        for old, new in itertools.pairwise(steps):
            keep_busy(device)
            trainer["big"].copy_(new)
            sync(before_update=generate)
            assert torch.equal(engine["big"], new), (
                "publish read the weights before the step had written them"
            )
            assert torch.equal(read, old), "update wrote the weights before the engine had read them"
