"""`weightsync plan`, against what real agents then hold and send."""

import json
import re
import time
from dataclasses import dataclass, field
from functools import partial

import pytest
import safetensors.torch
import torch

import weightsync
from harness import MIB, background, bits, held, metric, size, status, together
from quantized_references import FORMATS
from weightsync import Publisher, Shard, Subscriber

LAYERS = {"self_attn.q_proj": 0, "self_attn.o_proj": 1, "mlp.up_proj": 0, "mlp.down_proj": 1}
"""With the axis that tensor parallelism cuts."""
CHANGED = 0.015


def model(layers, width, seed):
    generator = torch.Generator().manual_seed(seed)
    tile = (0.02 * torch.randn(width, width, generator=generator)).bfloat16()
    names = [f"model.layers.{layer}.{part}.weight" for layer in range(layers) for part in LAYERS]
    return {name: tile.roll(number, 0) for number, name in enumerate(names)}


def factors(base, rank=16):
    width = len(next(iter(base.values())))
    shapes = {"A": (rank, width), "B": (width, rank)}
    return {
        name.replace(".weight", f".lora_{which}.weight"): torch.randn(shape).bfloat16()
        for name in base
        for which, shape in shapes.items()
    }


def shards(state, rank, ranks, engine):
    found = []
    for name, tensor in state.items():
        axis = LAYERS[re.search(r"\d\.(\w+\.\w+)", name)[1]] if engine else 0
        whole = engine and ".lora_" in name
        offset = [0, 0]
        offset[axis] = 0 if whole else rank * tensor.shape[axis] // ranks
        found.append(Shard(name, tensor if whole else tensor.chunk(ranks, axis)[rank], offset, tensor.shape))
    return found


def quantized_shards(state, rank, reference):
    """One of two engine ranks. The reference's own package says what stands for a weight."""
    found, forms = [], reference.outputs(weight := next(iter(state.values())), [weight])
    for shard in shards(state, rank, 2, engine=True):
        axis = LAYERS[re.search(r"\d\.(\w+\.\w+)", shard.name)[1]]
        for suffix, form in forms.items():
            part, offset = form, [0] * form.ndim
            if form.ndim == 2 and form.shape[axis] > 1:
                part = form.chunk(2, axis)[rank]
                offset[axis] = rank * part.shape[axis]
            found.append(
                Shard(shard.name + suffix, torch.zeros(part.shape, dtype=part.dtype), offset, form.shape)
            )
    return found


@dataclass
class Case:
    spec: dict = field(default_factory=dict)
    replicas: int = 1
    flags: tuple = ()
    per_node: int = 2
    quantization: str | None = None


FULL, ADAMW = {"transfer": {"mode": "Full"}}, {"transfer": {"detector": "AdamW"}}
CASES = {
    "delta": Case(),
    "delta, relayed": Case(replicas=2),
    "delta, audited": Case({"checker": {"audit": "Periodic", "auditEvery": 1}}),
    "delta, offloaded": Case(flags=("--offload",)),
    "delta, colocated": Case(replicas=2, flags=("--colocated", "--offload"), per_node=4),
    "full": Case(FULL),
    "full, streamed": Case(FULL, flags=("--waiting",)),
    "full, streamed and relayed": Case(FULL, replicas=2, flags=("--waiting",)),
    "full, colocated": Case(FULL, flags=("--colocated", "--offload")),
    "adamw": Case(ADAMW),
    "adapter": Case({"lora": {"mode": "Adapter"}}),
    "fp8": Case(quantization="fp8"),
}
NAMED = {"fp8": "fp8 block", "fp8-channel": "ct fp8 channel"} | {
    name: name for name in ("mxfp8", "int4", "mxfp4", "nvfp4")
}
"""The reference for each of plan's short names."""
MORE_CASES = {
    f"{name}, {way}": Case(spec, quantization=name)
    for name in NAMED
    for way, spec in {"delta": {}, "adamw": ADAMW, "full": FULL}.items()
} | {"int4, offloaded": Case(flags=("--offload",), quantization="int4")}


def forecast(case, trained, command, folder):
    base = {name: tensor for name, tensor in trained.items() if ".lora_" not in name}
    safetensors.torch.save_file(base, folder / "model.safetensors")
    if adapter := {name: tensor for name, tensor in trained.items() if name not in base}:
        safetensors.torch.save_file(adapter, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 16}))
    resource = {"apiVersion": "weightsync.io/v1alpha1", "kind": "WeightSync", "metadata": {"name": "a"}}
    (folder / "job.json").write_text(json.dumps(resource | {"spec": case.spec}))
    code, plan, errors = command(
        *("plan", folder, "-f", folder / "job.json", "--json", *(["--base", folder] if adapter else [])),
        *(
            "--trainer-ranks",
            2,
            "--engine-tp",
            2,
            "--replicas",
            case.replicas,
            "--ranks-per-node",
            case.per_node,
        ),
        *case.flags,
        *(["--quantization", case.quantization] if case.quantization else []),
    )
    assert code == 0, errors
    return plan


def run(case, trained, agents):
    """Three versions, to engines that start with other weights. Yields after each."""
    adamw = case.spec == ADAMW or case.quantization  # Codes follow how far the floats move.
    reference = case.quantization and FORMATS[NAMED[case.quantization]]
    moving = {name: tensor for name, tensor in trained.items() if ".lora_" in name} or trained
    owned = [shards(trained, rank, 2, engine=False) for rank in range(2)]
    optimizers = [None, None]
    if adamw:  # fp32 masters, and the learning rate that changes about as many elements
        owned = [
            [
                Shard(
                    s.name,
                    torch.nn.Parameter(s.tensor.float() * (1 + torch.rand(s.tensor.shape) / 128)),
                    s.offset,
                    s.shape,
                )
                for s in own
            ]
            for own in owned
        ]
        optimizers = [torch.optim.AdamW([s.tensor for s in own], lr=3.1e-7, fused=True) for own in owned]
    trainers = [
        Publisher(own, optimizer=optimizer, rank=rank, world_size=2, socket=agents[0].socket)
        for rank, (own, optimizer) in enumerate(zip(owned, optimizers, strict=True))
    ]
    engines = []
    for place in range(2 * case.replicas):
        own = [
            Shard(s.name, torch.zeros(s.tensor.shape, dtype=torch.bfloat16), s.offset, s.shape)
            for s in shards(trained, place % 2, 2, engine=True)
        ]
        own = quantized_shards(trained, place % 2, reference) if reference else own
        agent = agents[place // case.per_node + ("--colocated" not in case.flags)]
        engines.append(
            Subscriber(
                own,
                replica=str(place // 2),
                rank=place % 2,
                world_size=2,
                socket=agent.socket,
                quantization=reference and reference.config,
            )
        )

    for version in 1, 2, 3:
        if "--waiting" in case.flags:
            updates = [background(engine.update, version) for engine in engines]
            time.sleep(0.5)  # No state tells a current replica that waits from one that does not.
        assert [report.version for report in together(*(each.publish for each in trainers))] == [version] * 2
        if "--waiting" not in case.flags:
            together(*(partial(each.wait, version, staged=True) for each in trainers))
            updates = [background(engine.update, version) for engine in engines]
        assert {update.result().verified for update in updates} == {"memory"}
        for engine in engines if "--offload" in case.flags else ():
            engine.offload()
        yield
        for optimizer in optimizers if adamw else ():
            parameters = optimizer.param_groups[0]["params"]
            for parameter in parameters:  # One gradient throughout makes all steps equally long.
                parameter.grad = torch.randn_like(parameter) if version == 1 else parameter.grad
            before = parameters[0].detach().bfloat16()
            optimizer.step()
            assert (before != parameters[0].bfloat16()).float().mean() == pytest.approx(CHANGED, rel=0.1)
        if not adamw:
            for tensor in moving.values():
                draw = torch.rand(tensor.shape)
                bits(tensor).add_((draw < CHANGED / 2).short() - (draw > 1 - CHANGED / 2).short())


def compare(name, layers, width, command, folder):
    """For each node: the plan's figures, the ledger's peak, and how much the process grew."""
    case, trained = (CASES | MORE_CASES)[name], model(layers, width, 1)
    trained |= factors(trained) if name == "adapter" else {}
    plan = forecast(case, trained, command, folder)
    assert case.quantization or plan["bytes"] == size(trained)
    with weightsync.local(case.spec, nodes=len(plan["nodes"])) as cluster:
        agents = cluster.agents
        idle = [status(agent, "VmRSS") for agent in agents]
        received, buffers = [], [0] * len(agents)
        for _ in run(case, trained, agents):
            received.append([metric(agent, "transfer_bytes_total", direction="received") for agent in agents])
            tables = [held(agent, "plan") for agent in agents]
            buffers = [
                max(most, held(agent, "transport")) for most, agent in zip(buffers, agents, strict=True)
            ]
        for number, (node, agent) in enumerate(zip(plan["nodes"], agents, strict=True)):
            first, later = (
                sum(link[key] for link in plan["links"] if link["to"] == node["name"])
                for key in ("first_bytes", "later_bytes")
            )
            if "audited" not in name:  # An audit fetches every piece again.
                assert received[0][number] == pytest.approx(first, rel=0.01)
                later /= 2 if name == "adapter" else 1  # The plan counts factors once for each rank.
                whole = 0.06 if case.quantization else 0.01  # Pieces of scales may not change at all.
                assert received[2][number] - received[1][number] == pytest.approx(
                    later, rel=whole if "full" in name else 0.25
                )
            # The forecast leaves out the indexes of caches, which come and go.
            assert tables[number] == pytest.approx(node["tags"]["plan"], rel=0.15, abs=16 << 10)
            node["buffers"] = buffers[number]
            yield node, metric(agent, "host_memory_peak_bytes"), (status(agent, "VmHWM") - idle[number]) << 10


@pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.long) for name in MORE_CASES)]
)
def test_the_peak_is_within_a_tenth_of_the_ledgers(name, command, tmp_path):
    nodes = list(compare(name, 8, 1024, command, tmp_path))
    assert_near(nodes)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_the_peak_of_a_larger_model_is_also_what_the_processes_take(name, command, tmp_path, record_property):
    nodes = list(compare(name, 32, 2048, command, tmp_path))
    record_property(
        "MiB",
        [
            (node["name"], node["peak_bytes"] // MIB, int(peak) // MIB, grown // MIB)
            for node, peak, grown in nodes
        ],
    )
    assert_near(nodes)
    for node, peak, grown in nodes:
        assert grown < 1.1 * max(node["peak_bytes"], peak) + 64 * MIB


def assert_near(nodes):
    """With no limit, a relay holds whatever lies between its readers, which may be all its share."""
    relayed = sum(node["engine_ranks"] > 0 for node, _, _ in nodes) > 1
    for node, peak, _ in nodes:
        assert peak <= node["most_bytes"]
        if relayed and node["engine_ranks"]:
            assert peak >= node["peak_bytes"] - node["tags"]["staging"]
        else:
            # The transport's buffers are a cache, which only `most_bytes` counts.
            assert node["peak_bytes"] == pytest.approx(peak - node["buffers"], rel=0.1)


def test_relays_need_no_more_than_the_forecast(command, tmp_path):
    case, trained = Case(FULL | {"hostMemory": {"limit": "16Mi"}}, 3, ("--waiting",)), model(8, 1024, 1)
    plan = forecast(case, trained, command, tmp_path)
    assert plan["nodes"][1]["tags"]["staging"] == plan["relay_window_bytes"] < size(trained) / 16
    with weightsync.local(case.spec, nodes=4) as cluster:
        sent = [
            metric(cluster.agents[0], "transfer_bytes_total", direction="sent")
            for _ in run(case, trained, cluster.agents)
        ]
    assert sent == pytest.approx(
        [version * plan["links"][0]["first_bytes"] for version in (1, 2, 3)], rel=0.01
    )


def write_sparse(folder, shapes):
    """A real file whose data take no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * torch.Size(shape).numel()],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return end


@pytest.fixture
def moe(tmp_path):
    shapes = {"model.embed_tokens.weight": [1024, 512], "lm_head.weight": [1024, 512]}
    for layer in range(4):
        shapes[f"model.layers.{layer}.self_attn.k_proj.weight"] = [128, 512]
        shapes[f"model.layers.{layer}.mlp.gate.weight"] = [8, 512]
        shapes |= {
            f"model.layers.{layer}.mlp.experts.{each}.up_proj.weight": [1024, 512] for each in range(8)
        }
    (tmp_path / "config.json").write_text('{"num_key_value_heads": 2}')
    return write_sparse(tmp_path, shapes)


def test_stages_experts_and_repeated_heads_decide_the_links(moe, command, tmp_path):
    sizes = "--trainer-pp 2 --trainer-ep 4 --trainer-tp 2 --ranks-per-node 4 "
    sizes += "--engine-tp 4 --engine-ep 4 --replicas 3"
    code, plan, _ = command("plan", tmp_path, "--json", "--mode", "full", *sizes.split())
    assert code == 0
    # Each stage's node has half of the model. Each of four ranks has every router, and one of two KV heads.
    repeated = 4 * (3 * 8 * 512 + 128 * 512) * 2
    half, share = (moe + repeated) // 2, moe + repeated
    assert {(link["from"], link["to"]): link["later_bytes"] for link in plan["links"]} == {
        ("trainer-0", "rollout-0"): half,
        ("trainer-1", "rollout-0"): half,
        ("rollout-0", "rollout-1"): share,
        ("rollout-1", "rollout-2"): share,
    }
    assert [node["tags"]["staging"] for node in plan["nodes"]] == pytest.approx(
        [moe // 2] * 2 + [1.05 * share] * 3, rel=1e-6
    )
    text = command("plan", tmp_path, *sizes.split())[1]
    assert "rollout-0 to rollout-2" in text
    assert re.search(r"sender +rollout-0 +35.1 MiB", text), text


@pytest.mark.parametrize("heads", [2.0, "2", 2.5, "two", 0, True, [2]])
def test_a_count_in_the_configuration_is_read_or_refused(heads, moe, command, tmp_path):
    expected = command("plan", tmp_path, "--json", "--engine-tp", 4)[1]
    (tmp_path / "config.json").write_text(json.dumps({"num_key_value_heads": heads}))
    code, plan, errors = command("plan", tmp_path, "--json", "--engine-tp", 4)
    if heads in (2, "2"):
        assert plan == expected
    else:
        assert (code, "for num_key_value_heads" in errors) == (2, True)


def test_a_file_may_be_larger_than_memory(command, tmp_path):
    total = write_sparse(tmp_path, {f"layers.{layer}.w": [1 << 16, 1 << 15] for layer in range(128)})
    assert command("plan", tmp_path, "--json")[1]["bytes"] == total == 512 << 30


def test_a_relay_needs_a_window_and_slow_replicas_add_caches(command, tmp_path):
    total = write_sparse(tmp_path, {f"layers.{layer}.w": [1 << 14, 1 << 13] for layer in range(16)})
    arguments = "plan", tmp_path, "--replicas", 3, "--ranks-per-node", 1, "--changed", 0.01
    trainer, *relays = command(*arguments, "--json")[1]["nodes"]
    assert [relay["tags"]["staging"] for relay in relays] == [32 * MIB] * 3
    assert [relay["most_bytes"] for relay in relays] == pytest.approx([2 * 1.05 * total] * 3, rel=0.02)
    # The store, a quarter of it in deltas, the last commit, and a version for each replica.
    assert trainer["most_bytes"] == pytest.approx((1 + 0.25 + 1 + 3) * total, rel=0.01)
    text = command(*arguments)[1]
    assert re.search(r"PLAN +LATER MEMORY +AT MOST\ntrainer-0 .* 21.0 GiB\n", text), text
    assert "A relay needs a window of 32.0 MiB" in text


def test_the_resource_sets_exclusions_and_the_limit(moe, command, tmp_path):
    head = "\ufeffapiVersion: weightsync.io/v1alpha1\r\nkind: WeightSync\r\nmetadata: {name: a}\r\nspec: "
    file = tmp_path / "job.yaml"
    file.write_text(head + "{transfer: {exclude: ['*.experts.*']}, hostMemory: {limit: 32Mi}}")
    code, plan, _ = command("plan", tmp_path, "-f", file, "--json", "--dtype", "float32")
    assert (code, plan["bytes"]) == (0, 2 * (moe - 32 * MIB))
    file.write_text(head + "{hostMemory: {limit: 32Mi}}")
    code, plan, errors = command("plan", tmp_path, "-f", file, "--json")
    assert (code, plan["limit_bytes"], "trainer-0 would hold" in errors) == (1, 32 * MIB, True)
    file.write_text(head + "{transfer: {Mode: Full}}")
    code, _, errors = command("plan", tmp_path, "-f", file)
    assert (code, "Did you mean mode?" in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trainer-ranks 6 --trainer-tp 4", "must divide the trainer's 6 ranks"),
        ("--engine-pp 5", "has 4 layers"),
        ("--engine-tp 0", "not a whole number above 0"),
        ("--replicas 70000", "above the limit"),
        ("--engine-tp 65536 --engine-pp 2", "65536"),
        ("--replicas 65536 --engine-tp 64", "the limit"),
        ("--changed nan", "from 0 to 100"),
        ("--sync a", "the file that -f gives"),
        ("--base .", "is for an adapter"),
    ],
)
def test_bad_sizes_are_refused(flags, cause, moe, command, tmp_path):
    code, _, errors = command("plan", tmp_path, *flags.split())
    assert (code, cause in errors) == (2, True), errors
