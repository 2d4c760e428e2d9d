"""Megatron-Bridge's own models, on gloo. Their forward pass is the judge of where each box belongs."""

import pytest
import safetensors.torch
import torch
import transformers
from test_megatron import (
    EP,
    PP,
    TOKENS,
    TP,
    VPP,
    assert_follows,
    backward,
    forward,
    overlap_the_gather,
    publish,
    step,
    stop,
    update_as_miles,
)

import weightsync
from families import ROUTED
from ranks import Group, assert_same
from rigs import EXPERTS, SIZES, SPEC
from weightsync import Publisher, Subscriber, layouts
from weightsync.layouts.converter import checkpoints

ETP = "expert_tensor_parallel_size"
DENSE = SIZES | {"num_key_value_heads": 2, "pad_token_id": None}
SHARED = ROUTED | {"num_nextn_predict_layers": 0}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
MAMBA = {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M*M-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 4,
    "ssm_state_size": 16,
}
SECTIONS = {"rope_type": "default", "rope_theta": 10000, "mrope_section": [8, 4, 4]}
VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
}
QWEN3_5 = {
    "shared_expert_intermediate_size": 64,
    "rope_parameters": SECTIONS | {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
}
MODELS = {
    "qwen3": DENSE | {"tie_word_embeddings": True},
    "qwen3_moe": DENSE | EXPERTS,
    "deepseek_v3": DENSE | SHARED | LATENT,
    "glm4_moe": DENSE | SHARED | {"attention_bias": True, "use_qk_norm": True},
    "gemma3_text": DENSE | {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 2},
    "qwen3_next": DENSE | EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 64},
    "gpt_oss": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "nemotron_h": DENSE | MAMBA,
    "qwen3_vl": {
        "text_config": DENSE | {"rope_parameters": SECTIONS},
        "vision_config": VISION | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5_moe": {"text_config": DENSE | EXPERTS | DELTA_NET | QWEN3_5, "vision_config": VISION},
}
ON_THE_CPU = {
    "use_cpu_initialization": True,
    "parallel_output": False,
    "hidden_dropout": 0,
    "moe_token_dispatcher_type": "allgather",
    "moe_router_load_balancing_type": "none",
    "moe_shared_expert_overlap": False,
    "persist_layer_norm": False,
    "sequence_parallel": False,
    "gdn_kernel_backend": "torch",
    "deterministic_mode": True,
}


def saved(kind, folder, dtype=torch.float32, **changes):
    """A transformers engine, and the folder that it was started from."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    sees = "vision_config" in MODELS[kind]
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    return model, str(folder)


def start(state, folder, options):
    import megatron_doubles
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.enums import AttnBackend

    bridge = megatron_doubles.import_bridge().AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider(load_weights=False)
    fusions = {name: False for name in vars(provider) if name.endswith("_fusion")}
    vars(provider).update(ON_THE_CPU | fusions | {"pipeline_dtype": provider.params_dtype} | options)
    provider.attention_backend = AttnBackend.auto
    provider.finalize()
    megatron_doubles.regroup(state, {key: getattr(provider, key) for key in (TP, PP, VPP, EP, ETP)})
    state["bridge"] = bridge
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    state["chunks"] = [
        provider.provide(
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
        ).eval()
        for stage in (range(options[VPP]) if VPP in options else [None])
    ]
    for name, module in state["chunks"][-1].named_modules():
        if name == "language_model.output_layer":  # These providers ignore parallel_output.
            module.gather_output = True
    bridge.load_hf_weights(state["chunks"])


def join(state, socket, explicit=True):
    bridge, model = state["bridge"], torch.nn.ModuleList(state["chunks"])
    before = {name: (each.data_ptr(), each.clone()) for name, each in model.named_parameters()}
    config = transformers.AutoConfig.from_pretrained(bridge.hf_pretrained.model_name_or_path)
    given = [state["wrapper"]] if "wrapper" in state else state["chunks"]
    source = layouts.megatron(given, config, converter=bridge if explicit else None)
    for name, each in model.named_parameters():
        assert each.data_ptr() == before[name][0]
        assert torch.equal(each, before[name][1])
    state["publisher"] = Publisher(source, socket=socket)


def train(state, seed):
    """Changes each tensor alike wherever it is repeated: by a function of its own values and its name."""
    model = torch.nn.ModuleList(state["chunks"])
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*model.named_parameters(), *biases]:
        if tensor.ndim == 1:
            torch.manual_seed(seed + sum(name.encode()))
            tensor.data += torch.rand(tensor.shape) * 0.4 - 0.2
        else:
            tensor.data += (torch.sin(tensor.data.float() * 1000 * seed) > 0.98) * 0.2
    return state["publisher"].publish(seed).version


@pytest.fixture(scope="module")
def ranks():
    with Group(4) as group:
        yield group


ALL = {TP: 2, PP: 2, EP: 2, ETP: 1}
CASES = {
    "qwen3_tp_pp": ("qwen3", {TP: 2, PP: 2}, True),
    "qwen3_moe_tp_pp_ep": ("qwen3_moe", ALL, True),
    "deepseek_v3_tp": ("deepseek_v3", {TP: 2}, True),
    "deepseek_v3_virtual_pp": ("deepseek_v3", {PP: 2, VPP: 2}, True),
    "deepseek_v3_ep_and_expert_tp": ("deepseek_v3", {TP: 2, EP: 2, ETP: 2}, True),
    "deepseek_v3_tp_pp_ep_with_no_converter_given": ("deepseek_v3", ALL, False),
    "glm4_moe_tp_pp_ep": ("glm4_moe", ALL, True),
    "glm4_moe_tp_pp_ep_with_no_converter_given": ("glm4_moe", ALL, False),
    "gemma3_tp_pp_with_no_converter_given": ("gemma3_text", {TP: 2, PP: 2}, False),
    "qwen3_next_tp_pp_ep": ("qwen3_next", ALL, True),
    "qwen3_vl_tp": ("qwen3_vl", {TP: 2}, True),
    "qwen3_5_moe_tp_pp_ep_with_no_converter_given": ("qwen3_5_moe", ALL, False),
}


@pytest.mark.parametrize(("kind", "options", "explicit"), CASES.values(), ids=CASES)
def test_a_transformers_engine_gives_megatrons_logits(kind, options, explicit, ranks, tmp_path):
    engine, folder = saved(kind, tmp_path, **{"num_hidden_layers": 4} if VPP in options else {})
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, folder, options)
        ranks.run(join, cluster.agents[0].socket, explicit)
        assert_follows(engine, subscriber, ranks, train)


def with_a_prediction_layer(tensors, folder):
    """transformers has no class for it, so the files get a copy of the last layer and its own tensors."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_nextn_predict_layers = 1
    config.save_pretrained(folder)
    dtype = tensors["model.norm.weight"].dtype
    own = {"enorm": [128], "hnorm": [128], "shared_head.norm": [128], "eh_proj": [128, 256]}
    tensors |= {name.replace("s.1.", "s.2.", 1): tensors[name] for name in tensors if ".layers.1." in name}
    tensors |= {f"model.layers.2.{name}.weight": torch.rand(own[name]).to(dtype) for name in own}


@pytest.mark.parametrize("layers", [1, None], ids=["trained", "left_out"])
def test_an_engine_without_the_checkpoints_prediction_layer_follows(layers, ranks, tmp_path):
    engine, folder = saved("deepseek_v3", tmp_path)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    with_a_prediction_layer(tensors, folder)
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, file)
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, folder, ALL | {"mtp_num_layers": layers})
        ranks.run(join, cluster.agents[0].socket, False)
        assert_follows(engine, subscriber, ranks, train)


def test_experts_follow_the_distributed_optimizers_steps(ranks, tmp_path):
    """Experts and other weights are in separate buffers, which other groups gather."""
    engine, folder = saved("deepseek_v3", tmp_path)
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, folder, {EP: 2})
        ranks.run(overlap_the_gather)
        ranks.run(join, cluster.agents[0].socket)
        for _ in range(2):
            before = engine(TOKENS).logits
            for work in backward, step, publish:
                ranks.run(work)
            subscriber.update()
            assert not torch.allclose(engine(TOKENS).logits, before, atol=0.1)
            for logits in ranks.run(forward):
                torch.testing.assert_close(engine(TOKENS).logits, logits[..., :1000], atol=1e-3, rtol=1e-3)
        ranks.run(stop)


def make_stacks_overlap(_):
    checkpoints._LARGEST_STACK = 20000


LOADED = {
    "gpt_oss": ALL,
    "nemotron_h": {TP: 2, PP: 2},
    "deepseek_v3": ALL,
}


@pytest.mark.parametrize("kind", LOADED)
def test_an_engine_gets_the_bf16_checkpoint_that_bridge_loaded(kind, ranks, tmp_path):
    """For what no forward pass can judge here: gpt-oss, Mamba layers in a `HybridModel`, and MTP layers."""
    _, folder = saved(kind, tmp_path, torch.bfloat16)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    if kind == "deepseek_v3":
        with_a_prediction_layer(tensors, folder)
    tensors = {name: torch.randn(each.shape).bfloat16().to(each.dtype) for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, file)
    engine = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    with weightsync.local(SPEC) as cluster, Subscriber(engine) as subscriber:
        ranks.run(start, folder, LOADED[kind])
        ranks.run(make_stacks_overlap)
        ranks.run(join, cluster.agents[0].socket)
        ranks.run(publish)
        subscriber.update()
        ranks.run(stop)
    assert_same(engine, tensors)


def refusal(state, folder, explicit, changes=None):
    config = transformers.AutoConfig.from_pretrained(folder, **changes or {})
    with pytest.raises(weightsync.LayoutError) as caught:
        layouts.megatron(
            state["chunks"], config, converter=state["bridge"] if explicit else None, checkpoint=folder
        )
    return str(caught.value)


def test_another_models_checkpoint_is_refused_on_every_rank(ranks, tmp_path):
    """Bridge fails on the first rank of each tensor-parallel group, before a collective."""
    ranks.run(start, saved("qwen3", tmp_path / "own")[1], {TP: 2, PP: 2})
    (message,) = set(ranks.run(refusal, saved("qwen3", tmp_path / "other", num_key_value_heads=4)[1], True))
    assert message.startswith("On rank 0: The converter failed")


def test_bridge_is_not_chosen_for_a_model_that_it_would_not_have_built(ranks, tmp_path):
    _, folder = saved("qwen3", tmp_path)
    ranks.run(start, folder, {TP: 2, "rotary_interleaved": True})
    (message,) = set(ranks.run(refusal, folder, False))
    assert message.startswith("Megatron's rotary_interleaved is not what Megatron-Bridge sets")
    (message,) = set(ranks.run(refusal, folder, False, {"architectures": ["UnknownForCausalLM"]}))
    assert "Megatron-Bridge cannot place it either" in message
    assert "UnknownForCausalLM" in message


def add_adapters(state):
    from megatron.bridge.peft.lora import LoRA

    state["chunks"] = LoRA(target_modules=["linear_fc2"], dim=4)(state["chunks"], training=False)


def test_adapters_are_refused_though_bridge_passes_over_them(ranks, tmp_path):
    _, folder = saved("qwen3", tmp_path)
    ranks.run(start, folder, {TP: 2})
    ranks.run(add_adapters)
    for explicit in True, False:
        (message,) = set(ranks.run(refusal, folder, explicit))
        assert message.startswith("decoder.layers.0.mlp.linear_fc2 is a LoRALinear")


@pytest.mark.parametrize("mode", ["raw", "bridge"])
def test_the_hook_for_miles_publishes_latent_attention(mode, ranks, tmp_path):
    engine, folder = saved("deepseek_v3", tmp_path)
    ranks.run(start, folder, {TP: 2, EP: 2, ETP: 1})
    for parameter in engine.parameters():
        parameter.data.zero_()
    with weightsync.local(SPEC) as cluster:
        results = ranks.run(update_as_miles, engine, folder, mode, cluster.agents[0].socket)
    assert results == [(1, True)] + [(1, False)] * 3
