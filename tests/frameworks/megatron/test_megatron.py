"""megatron-core's own models, on gloo. Their forward pass is the judge of where each box belongs."""

import copy
import dataclasses
import functools
import sys
import types

import pytest
import torch
import transformers
from torch.nn.functional import pad

import weightsync
from engine_doubles import EngineDouble
from harness import poison
from ranks import Group
from rigs import CONFIGS, PROMPT, SIZES, SPEC, build
from weightsync import Publisher, Subscriber, layouts
from weightsync.frameworks import miles

TOKENS = torch.tensor([PROMPT[:16]])
PADDING = 0, 0, 0, 24


def start(state, config, parallel, options=None):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron_doubles import keep_on_the_cpu, regroup

    keep_on_the_cpu()
    sys.modules["megatron.bridge"] = None  # As if it were not installed.
    regroup(state, parallel)
    experts, qwen = getattr(config, "num_experts", None), "qwen" in config.model_type
    megatron = TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        qk_layernorm=qwen,
        hidden_dropout=0,
        attention_dropout=0,
        num_moe_experts=experts,
        moe_ffn_hidden_size=experts and config.moe_intermediate_size,
        moe_router_topk=2,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="allgather",
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        init_method_std=0.1,
        **parallel | (options or {}),
    )
    spec = get_gpt_layer_local_spec(num_experts=experts, qk_layernorm=qwen, normalization="RMSNorm")
    stages = parallel.get(VPP)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    state["chunks"] = [
        GPTModel(
            megatron,
            spec,
            vocab_size=1024,
            max_sequence_length=256,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            parallel_output=False,
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=config.rope_parameters["rope_theta"],
            vp_stage=stage,
        ).eval()
        for stage in (range(stages) if stages else [None])
    ]


def join(state, config, socket, converter=None):
    state["publisher"] = Publisher(
        layouts.megatron(state["chunks"], config, converter=converter), socket=socket
    )


def train(state, seed):
    """Changes each tensor alike wherever it is repeated: by a function of its own values and its name."""
    for chunk in state["chunks"]:
        for name, parameter in chunk.named_parameters():
            if parameter.ndim == 1:
                torch.manual_seed(seed + sum(name.encode()))
                parameter.data.uniform_(0.5, 1.5)
            else:
                parameter.data += (torch.sin(parameter.data * 1000 * seed) > 0.98) * 0.2
    return state["publisher"].publish(seed).version


def forward(state):
    from megatron.core import parallel_state

    stage = parallel_state.get_pipeline_model_parallel_rank()
    group = parallel_state.get_pipeline_model_parallel_group()
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    passed = [None]
    for chunk in state["chunks"]:
        for turn in range(group.size()):
            if turn == stage:
                chunk.set_input_tensor(passed[0])
                with torch.no_grad():
                    passed = [chunk(TOKENS, torch.arange(16)[None], mask)]
            torch.distributed.broadcast_object_list(passed, group=group, group_src=turn)
    return passed[0]


def stop(state):
    state.pop("publisher").close()


def assert_follows(engine, subscriber, ranks, train):
    for version, mode in (1, "full"), (2, "delta"):
        assert set(ranks.run(train, version)) == {version}
        expected = ranks.run(forward)[0][..., : SIZES["vocab_size"]]
        assert not torch.allclose(engine(TOKENS).logits, expected, atol=0.1)
        assert subscriber.update().mode == mode
        torch.testing.assert_close(engine(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)
    ranks.run(stop)


TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
VPP = "virtual_pipeline_model_parallel_size"
CASES = {
    "tp": (2, "llama", {"num_key_value_heads": 2}, {TP: 2}),
    "tp_splits_a_group": (2, "qwen3", {}, {TP: 2}),
    "pp_tied": (2, "qwen3", {"num_key_value_heads": 2}, {PP: 2}),
    "virtual_pp": (2, "llama", {"num_hidden_layers": 4}, {PP: 2, VPP: 2}),
    "ep": (2, "qwen3_moe", {}, {EP: 2}),
    "moe_tp": (2, "qwen3_moe", {"num_key_value_heads": 2}, {TP: 2}),
    "tp_pp_ep": (
        4,
        "qwen3_moe",
        {"num_key_value_heads": 2},
        {TP: 2, PP: 2, EP: 2, "expert_tensor_parallel_size": 1},
    ),
}


@pytest.fixture(scope="module")
def groups():
    with Group(2) as two, Group(4) as four:
        yield {2: two, 4: four}


@pytest.mark.parametrize(("size", "kind", "changes", "parallel"), CASES.values(), ids=CASES)
def test_a_transformers_engine_gives_megatrons_logits(size, kind, changes, parallel, groups):
    ranks, engine = groups[size], build(kind, 0, torch.float32, **changes).eval()
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, config := CONFIGS[kind](**changes), parallel)
        ranks.run(join, config, cluster.agents[0].socket)
        assert_follows(engine, subscriber, ranks, train)


def load_by_hand(shape, tensors, chunks):
    """A dense model's converter. `shape` says how a head's rows are transposed for the rotation."""
    from megatron.core import parallel_state

    def own(tensor, axis=0):
        parts = tensor.chunk(parallel_state.get_tensor_model_parallel_world_size(), axis)
        return parts[parallel_state.get_tensor_model_parallel_rank()]

    def rotated(rows):
        return rows.unflatten(0, (-1, *shape)).transpose(1, 2).flatten(0, 2)

    for chunk in chunks:
        if chunk.pre_process:
            chunk.embedding.word_embeddings.weight.copy_(
                own(pad(tensors["model.embed_tokens.weight"], PADDING))
            )
        if chunk.post_process:
            chunk.output_layer.weight.copy_(own(pad(tensors["lm_head.weight"], PADDING)))
            chunk.decoder.final_layernorm.weight.copy_(tensors["model.norm.weight"])
        for layer in chunk.decoder.layers:

            def read(name, number=layer.layer_number - 1):
                return tensors[f"model.layers.{number}.{name}.weight"]

            qkv = (
                rotated(read("self_attn.q_proj")),
                rotated(read("self_attn.k_proj")),
                read("self_attn.v_proj"),
            )
            groups = [each.unflatten(0, (chunk.config.num_query_groups, -1)) for each in qkv]
            layer.self_attention.linear_qkv.weight.copy_(own(torch.cat(groups, 1).flatten(0, 1)))
            layer.self_attention.linear_proj.weight.copy_(own(read("self_attn.o_proj"), 1))
            layer.mlp.linear_fc1.weight.copy_(
                torch.cat([own(read("mlp.gate_proj")), own(read("mlp.up_proj"))])
            )
            layer.mlp.linear_fc2.weight.copy_(own(read("mlp.down_proj"), 1))
            layer.input_layernorm.weight.copy_(read("input_layernorm"))
            layer.pre_mlp_layernorm.weight.copy_(read("post_attention_layernorm"))


def rotating_otherwise(kind, dtype=torch.float32):
    """An engine, Megatron's options that pair a head's rows the other way, and the converter between them."""
    sizes = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": 4, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    engine = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    config.architectures = [type(engine).__name__]
    halves = kind == "llama"
    return (
        engine,
        {"rotary_interleaved": halves},
        functools.partial(load_by_hand, (2, 16) if halves else (16, 2)),
    )


@pytest.mark.parametrize(("kind", "parallel"), [("llama", {TP: 2}), ("helium", {PP: 2, VPP: 2})])
def test_a_converter_of_ones_own_may_permute_for_the_rotation(kind, parallel, groups):
    ranks, (engine, options, converter) = groups[2], rotating_otherwise(kind)
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, engine.config, parallel, options)
        with pytest.raises(AssertionError, match="LayoutError: Megatron's rotary_interleaved is not mapped"):
            ranks.run(join, engine.config, cluster.agents[0].socket)
        ranks.run(join, engine.config, cluster.agents[0].socket, converter)
        assert_follows(engine, subscriber, ranks, train)


class CudaOnTheCpu(torch.overrides.TorchFunctionMode):
    """Megatron's optimizer names the device, and asks for the types of its tensors."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {key: "cpu" if key == "device" else value for key, value in (keywords or {}).items()}
        result = function(*arguments, **keywords)
        asked = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if asked else result


def overlap_the_gather(state, lr=0.01):
    from megatron.core import distributed, optimizer

    (chunk,) = state["chunks"]
    options = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    overlapped = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True, **options)
    with CudaOnTheCpu():
        state["wrapper"] = distributed.DistributedDataParallel(chunk.config, overlapped, chunk)
        adam = optimizer.OptimizerConfig(lr=lr, clip_grad=0, bf16=chunk.config.bf16, **options)
        state["optimizer"] = optimizer.get_megatron_optimizer(adam, [state["wrapper"]])


def join_overlapped(state, config, socket, wrapped, read=None):
    source = layouts.megatron([state["wrapper"]] if wrapped else state["chunks"], config, read=read)
    state["publisher"] = Publisher(lambda: source(), socket=socket)


def backward(state):
    wrapper = state["wrapper"]
    wrapper.zero_grad_buffer()
    state["optimizer"].zero_grad()
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    wrapper(TOKENS, torch.arange(16)[None], mask).square().mean().backward()
    wrapper.finish_grad_sync()


def step(state):
    with CudaOnTheCpu():
        state["optimizer"].prepare_grads()
        state["optimizer"].step_with_ready_grads()


def publish(state):
    return state["publisher"].publish().version


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_gather_that_is_left_to_the_next_forward_pass_is_forced(wrapped, groups):
    ranks, engine = groups[2], build("llama", 0, torch.float32).eval()
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, config := CONFIGS["llama"](), {})
        ranks.run(overlap_the_gather)
        ranks.run(join_overlapped, config, cluster.agents[0].socket, wrapped)
        # A publish before the step must not make Megatron skip the gather after it.
        for work in backward, publish, step, backward, step, publish:
            ranks.run(work)
        subscriber.update()
        for logits in ranks.run(forward):
            torch.testing.assert_close(engine(TOKENS).logits, logits[..., :1000], atol=1e-3, rtol=1e-3)
        for work in backward, publish, step:
            ranks.run(work)
        assert torch.equal(*ranks.run(forward))
        ranks.run(stop)


def join_with_ranges(state, config, socket, converter):
    """As the docs have it. Probing must leave the optimizer's state, and the buffers that hold the model."""
    (optimizer,) = state["optimizer"].chained_optimizers
    before = copy.deepcopy(
        (optimizer.optimizer.state_dict()["state"], state["wrapper"].buffers[0].param_data)
    )
    source = layouts.megatron([state["wrapper"]], config, converter=converter)
    after = optimizer.optimizer.state_dict()["state"], state["wrapper"].buffers[0].param_data
    assert after[0]
    torch.testing.assert_close(after, before, rtol=0, atol=0)

    def flat_range(parameter):
        if parameter not in optimizer.model_param_group_index_map:
            return weightsync.FlatRange(parameter)
        group, index = optimizer.model_param_group_index_map[parameter]
        master = optimizer.optimizer.param_groups[group]["params"][index]
        start = optimizer._get_model_param_range_map(parameter)["param"].start
        return weightsync.FlatRange(parameter, start, master)

    ranges = weightsync.FlatRanges(optimizer.optimizer, map(flat_range, state["wrapper"].parameters()))
    state["publisher"] = Publisher(ranges.own(source), optimizer=ranges, socket=socket)


def report(state):
    return state["publisher"].publish()


def holds(state, converter, checkpoint):
    """Whether the model is what the converter makes of the checkpoint. It leaves the model so."""
    (chunk,) = state["chunks"]
    forward(state)  # It gathers.
    before = {name: each[:1000].clone() for name, each in chunk.named_parameters()}
    with torch.no_grad():
        converter(checkpoint, [chunk])
    return all(torch.equal(each[:1000], before[name]) for name, each in chunk.named_parameters())


def test_the_adamw_detector_follows_the_distributed_optimizers_ranges(groups):
    ranks, (engine, options, converter) = groups[2], rotating_otherwise("helium", torch.bfloat16)
    spec = {"transfer": SPEC["transfer"] | {"detector": "AdamW"}}
    with weightsync.local(spec) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, engine.config, {}, options | {"bf16": True, "params_dtype": torch.bfloat16})
        ranks.run(to_bf16)
        ranks.run(overlap_the_gather, 1e-5)
        ranks.run(backward)
        ranks.run(step)
        ranks.run(join_with_ranges, engine.config, cluster.agents[0].socket, converter)
        for _ in range(3):
            first = engine.lm_head.weight.clone()
            ranks.run(backward)
            ranks.run(step)
            reports = ranks.run(report)
            update = subscriber.update()
            assert not torch.equal(engine.lm_head.weight, first)
        assert (update.mode, update.repaired) == ("delta", 0)
        for each in reports:  # Only the permuted tensors go whole.
            assert "computed" in each.reason
            assert each.wire_bytes < each.elements
        assert ranks.run(holds, converter, engine.state_dict()) == [True, True]
        ranks.run(stop)


def to_bf16(state):
    state["chunks"][0].bfloat16()


def publish_copies(state, config, socket):
    (chunk,) = state["chunks"]
    join_overlapped(
        state, config, socket, True, lambda: {id(p): p.detach().clone() for p in chunk.parameters()}
    )
    publish(state)
    backward(state)
    step(state)
    with pytest.raises(weightsync.LayoutError, match="copies are stale"):
        publish(state)
    with torch.no_grad():
        state["wrapper"].start_param_sync(force_sync=True)
    return publish(state)


def test_copies_of_weights_that_were_not_gathered_are_refused(groups):
    with weightsync.local(SPEC) as cluster, Subscriber(build("llama", 0, torch.float32)):
        groups[2].run(start, config := CONFIGS["llama"](), {})
        groups[2].run(overlap_the_gather)
        assert groups[2].run(publish_copies, config, cluster.agents[0].socket) == [2, 2]
        groups[2].run(stop)


def map_with(state, config, option, value, package):
    """An option that this release lacks is added, as a later one or a subclass of another package would."""
    (chunk,) = state["chunks"]
    own = chunk.config
    fields = [] if hasattr(own, option) else [(option, object, None)]
    later = dataclasses.make_dataclass("Config", fields, bases=(type(own),))
    later.__module__ = package
    chunk.config = object.__new__(later)
    vars(chunk.config).update(vars(own), **{option: value})
    try:
        layouts.megatron(chunk, config)
    except weightsync.LayoutError as error:
        return str(error)
    finally:
        chunk.config = own
    return ""


def test_an_option_is_refused_unless_it_is_known_to_be_harmless(groups):
    ranks, core = groups[2], "megatron.core.transformer"
    ranks.run(start, config := CONFIGS["qwen3_moe"](), {})
    for option in "moe_mlp_glu_interleave_size", "rotary_interleaved", "attention_output_gate", "a_later_one":
        message, _ = ranks.run(map_with, config, option, 32, core)
        assert f"Megatron's {option} is not mapped" in message
        assert "Install Megatron-Bridge" in message
    assert ranks.run(map_with, config, "recompute_granularity", "full", core) == ["", ""]
    assert ranks.run(map_with, config, "seq_length", 32, "megatron.bridge") == ["", ""]


def shard_the_output_layer(state):
    from torch.distributed import device_mesh, tensor

    layer, mesh = state["chunks"][0].output_layer, device_mesh.init_device_mesh("cpu", (2,))
    layer.weight = torch.nn.Parameter(tensor.distribute_tensor(layer.weight.data, mesh, [tensor.Shard(0)]))


def test_parameters_that_are_sharded_as_by_fsdp_are_refused(groups):
    groups[2].run(start, config := CONFIGS["llama"](architectures=["LlamaForCausalLM"]), {})
    groups[2].run(shard_the_output_layer)
    for converter in None, functools.partial(load_by_hand, (1, 32)):
        with pytest.raises(AssertionError, match=r"LayoutError: output_layer\.weight is a DTensor"):
            groups[2].run(join, config, None, converter)


def test_a_converter_needs_the_checkpoints_names(groups):
    groups[2].run(start, config := CONFIGS["llama"](), {})
    with pytest.raises(AssertionError, match=r"cannot be listed from its configuration\. Pass a folder"):
        groups[2].run(join, config, None, functools.partial(load_by_hand, (1, 32)))


def update_as_miles(state, engine, folder, mode, socket):
    """Miles' actor and the engine are doubles, so this shows only that the hook's own code runs."""
    actor = types.SimpleNamespace(
        UpdateWeightFromTensor=None,
        UpdateWeightFromDistributed=None,
        get_gloo_group=lambda: None,
        load_hf_config=lambda _: engine.config,
        named_params_and_buffers=lambda _, chunks, **__: chunks[0].named_parameters(),
        ray=types.SimpleNamespace(get=lambda _: [{"url": "engine", "node_rank": 0}]),
    )
    args = types.SimpleNamespace(
        colocate=True, hf_checkpoint=folder, megatron_to_hf_mode=mode, pause_generation_mode="retract"
    )
    expected, (chunk,) = forward(state), state["chunks"]
    copies = {name: parameter.detach().clone() for name, parameter in chunk.named_parameters()}
    poison(torch.nn.ParameterList(chunk.parameters()))  # A colocated trainer is asleep.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTSYNC_SOCKET", socket)
        patch.setitem(sys.modules, "miles.backends.megatron_utils.actor", actor)
        patch.setattr(miles, "SGLangServer", lambda url, pause: EngineDouble(url, engine))
        miles.init(args)
        updater = actor.UpdateWeightFromTensor(args, [chunk], weights_getter=lambda: copies)
        updater.connect_rollout_engines([])
        updater.update_weights()
    return updater.weight_version, torch.allclose(engine(TOKENS).logits, expected[..., :1000], atol=1e-3)


def test_the_hook_for_miles_publishes_the_trainers_host_copies(groups):
    engine = build("llama", 0, torch.float32, num_key_value_heads=2).eval()
    with weightsync.local(SPEC) as cluster:
        groups[2].run(start, engine.config, {TP: 2})
        results = groups[2].run(update_as_miles, engine, "", "raw", cluster.agents[0].socket)
    assert results == [(1, True), (1, False)]
