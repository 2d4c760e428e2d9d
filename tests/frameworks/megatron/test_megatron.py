"""megatron-core's own models, on gloo. Their forward pass is the judge of where each box belongs."""

import contextlib
import dataclasses
import sys
import types

import pytest
import torch

import weightsync
from engine_doubles import EngineDouble
from harness import poison
from ranks import Group
from rigs import CONFIGS, PROMPT, SPEC, build
from weightsync import Publisher, Subscriber, layouts
from weightsync.frameworks import miles

TOKENS = torch.tensor([PROMPT[:16]])


def keep_on_the_cpu():
    from megatron.core import tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext  # It is for dropout, which is off.
    moe_utils.te_general_gemm = None  # Without Transformer Engine, the name is left undefined.


def start(state, config, parallel):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    keep_on_the_cpu()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**parallel)
    experts, qwen = getattr(config, "num_experts", None), config.model_type != "llama"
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
        **parallel,
    )
    spec = get_gpt_layer_local_spec(num_experts=experts, qk_layernorm=qwen, normalization="RMSNorm")
    stages = parallel.get("virtual_pipeline_model_parallel_size")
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


def join(state, config, socket):
    state["publisher"] = Publisher(layouts.megatron(state["chunks"], config), socket=socket)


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


TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
CASES = {
    "tp": (2, "llama", {"num_key_value_heads": 2}, {TP: 2}),
    "tp_splits_a_group": (2, "qwen3", {}, {TP: 2}),
    "pp_tied": (2, "qwen3", {"num_key_value_heads": 2}, {PP: 2}),
    "virtual_pp": (2, "llama", {"num_hidden_layers": 4}, {PP: 2, "virtual_pipeline_model_parallel_size": 2}),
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
        for version, mode in (1, "full"), (2, "delta"):
            assert ranks.run(train, version) == [version] * size
            expected = ranks.run(forward)[0][..., : engine.config.vocab_size]
            assert not torch.allclose(engine(TOKENS).logits, expected, atol=0.1)
            assert subscriber.update().mode == mode
            torch.testing.assert_close(engine(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)
        ranks.run(stop)


class CudaOnTheCpu(torch.overrides.TorchFunctionMode):
    """Megatron's optimizer names the device, and asks for the types of its tensors."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {key: "cpu" if key == "device" else value for key, value in (keywords or {}).items()}
        result = function(*arguments, **keywords)
        asked = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if asked else result


def overlap_the_gather(state):
    from megatron.core import distributed, optimizer

    (chunk,) = state["chunks"]
    options = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    overlapped = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True, **options)
    with CudaOnTheCpu():
        state["wrapper"] = distributed.DistributedDataParallel(chunk.config, overlapped, chunk)
        adam = optimizer.OptimizerConfig(lr=0.01, clip_grad=0, **options)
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
        assert f"Megatron's {option} is not mapped" in ranks.run(map_with, config, option, 32, core)[0]
    assert ranks.run(map_with, config, "recompute_granularity", "full", core) == ["", ""]
    assert ranks.run(map_with, config, "seq_length", 32, "megatron.bridge") == ["", ""]


def update_as_miles(state, config, socket):
    """Miles' actor and the engine are doubles, so this shows only that the hook's own code runs."""
    engine = build("llama", 0, torch.float32, num_key_value_heads=2).eval()
    actor = types.SimpleNamespace(
        UpdateWeightFromTensor=None,
        UpdateWeightFromDistributed=None,
        get_gloo_group=lambda: None,
        load_hf_config=lambda _: config,
        named_params_and_buffers=lambda _, chunks, **__: chunks[0].named_parameters(),
        ray=types.SimpleNamespace(get=lambda _: [{"url": "engine", "node_rank": 0}]),
    )
    args = types.SimpleNamespace(
        colocate=True, hf_checkpoint="", megatron_to_hf_mode="raw", pause_generation_mode="retract"
    )
    expected, (chunk,) = forward(state), state["chunks"]
    copies = {name: parameter.detach().clone() for name, parameter in chunk.named_parameters()}
    poison(chunk)  # A colocated trainer is asleep.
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
    config = CONFIGS["llama"](num_key_value_heads=2)
    with weightsync.local(SPEC) as cluster:
        groups[2].run(start, config, {TP: 2})
        assert groups[2].run(update_as_miles, config, cluster.agents[0].socket) == [(1, True), (1, False)]
