"""Trainers and engines in processes of their own, with ranks taken from torch.distributed."""

import itertools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import weightsync
from ranks import SPEC, Group, assert_same
from weightsync._rank.views import Resolver

PROMPT = torch.tensor([[1, 5, 9, 2, 7, 3]])


@pytest.fixture(scope="module")
def groups():
    with Group(2) as trainers, Group(2) as engines:
        yield trainers, engines


@pytest.fixture
def sockets(groups):
    """The trainers' agent and the engines'."""
    with weightsync.local(SPEC, nodes=2) as cluster:
        yield [agent.socket for agent in cluster.agents]
        for group in groups:
            group.run(leave)


def leave(state):
    if "client" in state:
        state["client"].close()
    state.clear()


def publish(state):
    return state["client"].publish().version


def update(state):
    report = state["client"].update()
    return report.version, report.verified


def sync(trainers, engines):
    (version,) = set(trainers.run(publish))
    assert engines.run(update) == [(version, "memory")] * 2


def gathered(state):
    source = state["source"]
    tensors = source.state_dict() if isinstance(source, nn.Module) else source
    return {
        name: tensor.full_tensor() if isinstance(tensor, dt.DTensor) else tensor
        for name, tensor in tensors.items()
    }


def join(state, source, side, socket):
    options = {"replica": "engine"} if side == "engine" else {}
    client = weightsync.Subscriber if side == "engine" else weightsync.Publisher
    state.update(source=source, client=client(source, socket=socket, **options))


def join_with_placements(state, side, socket):
    mesh = init_device_mesh("cpu", (2,))
    choices = [dt.Replicate(), dt.Shard(0), dt.Shard(1), _StridedShard(0, split_factor=2)]
    source = {}
    for shape, (ours, theirs) in itertools.product([(12, 5), (4, 1)], itertools.product(choices, repeat=2)):
        placement = ours if side == "trainer" else theirs
        source[f"{shape} {ours!r} to {theirs!r}"] = dt.distribute_tensor(
            torch.zeros(shape), mesh, [placement]
        )
    join(state, source, side, socket)


def fill(state, seed):
    torch.manual_seed(seed)
    for tensor in state["source"].values():
        tensor.copy_(dt.distribute_tensor(torch.randn(tensor.shape), tensor.device_mesh, tensor.placements))


def test_every_pair_of_placements_equals_full_tensor(groups, sockets):
    trainers, engines = groups
    engines.run(join_with_placements, "engine", sockets[1])
    trainers.run(join_with_placements, "trainer", sockets[0])
    for seed in 1, 2, 1:
        trainers.run(fill, seed)
        sync(trainers, engines)
        expected = trainers.run(gathered)[0]
        for held in engines.run(gathered):
            assert_same(held, expected)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))


def join_under_ddp(state, socket):
    inner = network()
    join(state, DistributedDataParallel(inner), "trainer", socket)
    assert Resolver(state["source"], writable=False).resolve().strategy == "ddp"
    state.update(inner=inner, optimizer=torch.optim.AdamW(inner.parameters()))


def join_under_fsdp2(state, socket, form):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    join(state, model if form == "module" else model.state_dict(), "engine", socket)
    state["source"] = model


def regress(state):
    state["source"](torch.randn(5, 4) + dist.get_rank()).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    with torch.no_grad():
        return state["inner"].state_dict(), state["inner"](torch.ones(1, 4))


def infer(state):
    with torch.no_grad():
        return state["source"](torch.ones(1, 4))


@pytest.mark.parametrize("form", ["module", "state dict"])
def test_ddp_feeds_an_fsdp2_engine_that_has_already_run(groups, sockets, form):
    trainers, engines = groups
    engines.run(join_under_fsdp2, sockets[1], form)
    trainers.run(join_under_ddp, sockets[0])
    for _ in range(3):
        weights, output = trainers.run(regress)[0]
        engines.run(infer)
        sync(trainers, engines)
        assert all(torch.equal(result, output) for result in engines.run(infer))
        assert_same(engines.run(gathered)[0], weights)


def names_under_every_order(_):
    wrappers = [
        lambda module: torch.compile(module, backend="eager"),
        checkpoint_wrapper,
        DistributedDataParallel,
        lambda module: peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["proj"])),
    ]
    names = set()
    for order in itertools.permutations(wrappers):
        model = nn.ModuleDict({"module": nn.ModuleDict({"proj": nn.Linear(2, 2, bias=False)})})
        for wrap in order:
            model = wrap(model)
        names.add(tuple(info.name for info in Resolver(model, writable=False).resolve().infos))
    return names


def test_compile_checkpointing_ddp_and_peft_sync_in_any_order(groups):
    expected = ("module.proj.weight", "module.proj.lora_A.weight", "module.proj.lora_B.weight")
    assert groups[0].run(names_under_every_order) == [{expected}] * 2


def tensor_parallel(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, distributed_config=DistributedConfig(tp_size=2)
    )


def join_tensor_parallel(state, folder, socket):
    model = tensor_parallel(folder)
    assert model.model.layers[0].self_attn.q_proj.weight.placements == (dt.Shard(0),)
    join(state, model, "engine", socket)


def join_fully_sharded(state, folder, socket):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    for module in *model.model.layers, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    state["optimizer"] = torch.optim.AdamW(model.parameters(), lr=1e-2)
    join(state, model, "trainer", socket)


def train(state):
    tokens = PROMPT + dist.get_rank()
    state["source"](tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    with torch.no_grad():
        state["source"](tokens)  # leaves the root's parameters gathered, as scoring rollouts does


def compare_with_fresh_load(state, folder):
    def local(model):
        return {
            name: tensor.to_local() if isinstance(tensor, dt.DTensor) else tensor
            for name, tensor in model.state_dict().items()
        }

    engine, fresh = state["source"], tensor_parallel(folder)
    assert_same(local(engine), local(fresh))
    with torch.no_grad():
        logits = engine(PROMPT).logits
        assert torch.equal(logits, fresh(PROMPT).logits)
    return logits


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 3})],
    ids=["llama", "mixtral"],
)
def test_fsdp2_feeds_a_tensor_parallel_transformers_engine(groups, sockets, kind, options, tmp_path):
    trainers, engines = groups
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, vocab_size=50, **sizes, **options)
    for side in "engine", "trainer":
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(tmp_path / side)
    engines.run(join_tensor_parallel, tmp_path / "engine", sockets[1])
    trainers.run(join_fully_sharded, tmp_path / "trainer", sockets[0])

    seen = []
    for step in range(3):
        trainers.run(train)
        sync(trainers, engines)
        model.load_state_dict(trainers.run(gathered)[0])
        model.save_pretrained(tmp_path / str(step))
        logits = engines.run(compare_with_fresh_load, tmp_path / str(step))[0]
        assert not any(torch.equal(logits, earlier) for earlier in seen)
        seen.append(logits)
