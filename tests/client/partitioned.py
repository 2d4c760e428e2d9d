"""What the tests of FSDP1 and of DeepSpeed share: two trainer processes, and an engine in the test's own."""

import contextlib
import types

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import weightsync
from harness import cluster, same
from lora_models import PROMPT, adapt, base, logits

# Odd sizes, so that the ranks' slices need padding and end inside a row.
SIZES = {"hidden_size": 18, "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 51}
SIZES |= {"intermediate_size": 23, "initializer_range": 0.2}
MODELS = {
    "dense": {},
    "four_bit": {"intermediate_size": 64},
    "tied": {"tie_word_embeddings": True, "attention_bias": True},
    "experts": {"kind": "mixtral", "num_local_experts": 3, "experts_implementation": "eager"},
}
ADAPTER = {"r": 3, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["norm"]}


def model_of(kind="dense", seed=0, adapter=None, quantised=True, **options):
    model = base(seed=seed, **SIZES | MODELS[kind] | options)
    if kind == "four_bit" and quantised:
        _quantise(model)
    model.model.register_buffer("steps", torch.full((3,), float(seed)))
    return model if adapter is None else adapt(model, **ADAPTER | adapter)


def _quantise(model):
    """As QLoRA is set up for sharding: the packed weights are stored in the other parameters' dtype."""
    import bitsandbytes

    options = {"quant_type": "nf4", "compute_dtype": torch.float32, "quant_storage": torch.float32}
    for block in model.model.layers:
        layer = bitsandbytes.nn.Linear4bit(*reversed(block.mlp.down_proj.weight.shape), False, **options)
        layer.support_avx512bf16_for_cpu = False  # Such a CPU would repack the weight in a forward pass.
        layer.load_state_dict(block.mlp.down_proj.state_dict())
        block.mlp.down_proj = layer.to("cpu").requires_grad_(False)
    model.is_loaded_in_4bit = True


class Collectives(TorchDispatchMode):
    """Notes the name of each collective, and the bytes of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        if "c10d" in function.namespace:
            sizes = [each.nbytes for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            self.seen.append((function.__name__, max(sizes, default=0)))
        return function(*arguments, **options or {})


@contextlib.contextmanager
def job(trainers, engine, build, *arguments, subscriber=None, **spec):
    """`build` gives a rank's `model`, its `step(loss)`, and perhaps another `source` and an `optimizer`.

    It yields a function that syncs one version, and gives the engine's report with the ranks' collectives.
    """
    with (
        cluster(2, **spec) as running,
        weightsync.Subscriber(engine, socket=running.agents[1].socket, **subscriber or {}) as receiver,
    ):

        def sync(publishing=publish):
            published = trainers.run(publishing)
            report = receiver.update()
            assert {(one.version, 0) for one, _ in published} == {(report.version, report.repaired)}
            return report, [collective for _, seen in published for collective in seen]

        trainers.run(join, [agent.socket for agent in running.agents], build, arguments)
        try:
            yield sync
        finally:
            trainers.run(leave)


def join(state, sockets, build, arguments):
    rank = state["rank"] = types.SimpleNamespace(**{"optimizer": None} | build(*arguments))
    source = getattr(rank, "source", rank.model)
    rank.publisher = weightsync.Publisher(source, optimizer=rank.optimizer, socket=sockets[dist.get_rank()])


def leave(state):
    state.pop("rank").publisher.close()


def publish(state):
    with Collectives() as collectives:
        report = state["rank"].publisher.publish()
    return report, collectives.seen


def loss(state):
    tokens = PROMPT + dist.get_rank()
    return state["rank"].model(input_ids=tokens, labels=tokens).loss


def train(state):
    state["rank"].step(loss(state))
    for name, buffer in state["rank"].model.named_buffers():
        if name.endswith("steps"):
            buffer.add_(1)


def forward(state):
    with Collectives() as collectives:
        return logits(state["rank"].model), collectives.seen


def on_one_thread(engine):
    """Its logits, computed as a trainer's rank computes them. More threads change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return logits(engine)
    finally:
        torch.set_num_threads(threads)


def assert_follows(trainers, engine, sync, *, exchanged=0, tolerance=0.0, sharded=True):
    """A full update and two deltas, each straight after a step, give the engine the trainer's logits.

    No collective runs in a publish, but for sums of up to `exchanged` bytes.
    """
    for mode in "full", "delta", "delta":
        stale = logits(engine)
        trainers.run(train)
        report, collectives = sync()
        assert (report.mode, report.verified) == (mode, "memory")
        assert [each for each in collectives if "allreduce" not in each[0] or each[1] > exchanged] == []
        for theirs, seen in trainers.run(forward):
            torch.testing.assert_close(on_one_thread(engine), theirs, rtol=0, atol=tolerance)
            assert (stale - theirs).abs().max() > max(0.01, 2 * tolerance)
            assert sharded == any("gather" in name for name, _ in seen)
    return report


def assert_tied_reaches_the_base_model(trainers, build, *arguments):
    """The engine's names lack the prefix, which only a trainer whose head is tied may drop."""
    engine = model_of("tied", seed=1).model.state_dict()
    with job(trainers, engine, build, "tied", None, *arguments) as sync:
        sync()
    assert same(engine, model_of("tied").model.state_dict())


FACTOR_BYTES = 4 * 3 * 64  # of the largest factor
# By name: the sync's lora.mode, the trainer's model, and its adapter's options.
LORA = {
    "none": ("None", "dense", {}),
    "adapter": ("Adapter", "dense", {}),
    "merged": ("Merged", "dense", {}),
    "merged_dora": ("Merged", "dense", {"use_dora": True}),
    "adapter_four_bit": ("Adapter", "four_bit", {}),
    "merged_four_bit": ("Merged", "four_bit", {}),
}


def assert_lora_follows(trainers, case, build, *arguments):
    """`build` gets the model's kind and the adapter's options first. Only a merge exchanges factors."""
    mode, kind, adapter = LORA[case]
    if merged := mode == "Merged":
        engine = model_of(kind, seed=1, quantised=False)
    else:
        engine = model_of(kind, seed=1, adapter=adapter)
    with job(trainers, engine, build, kind, adapter, *arguments, lora={"mode": mode}) as sync:
        assert_follows(trainers, engine, sync, exchanged=merged * FACTOR_BYTES, tolerance=merged * 1e-4)


def assert_experts_merge(trainers, build, *arguments):
    """With no step, as PEFT cannot train target_parameters under FSDP1 or ZeRO-3."""
    adapter = {"target_modules": [], "target_parameters": ["gate_up_proj"], "init_lora_weights": False}
    engine = model_of("experts", seed=1)
    with job(trainers, engine, build, "experts", adapter, *arguments, lora={"mode": "Merged"}) as sync:
        sync()
    torch.testing.assert_close(logits(engine), logits(model_of("experts", adapter=adapter)))
    assert not torch.allclose(logits(engine), logits(model_of("experts")), atol=0.01)
