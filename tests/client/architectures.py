"""Builds any architecture of transformers at a tiny size, by shrinking its default configuration."""

import copy
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

ALL = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
)

LAYERS = 2
_LAYER_COUNT = re.compile(
    r"(n|num|num_hidden|num_decoder|num_encoder|encoder|decoder)_layers?|depth|n_blocks"
)
# No two axes of an expert are equally long, as in real models: transformers could not tell their order.
_SIZES = {
    r"(hidden|embed|embedding|model|out_hidden|emb|n)_(size|dim|embd|embed)|d_model|dim": 32,
    r"(moe|expert|shared_expert)_(intermediate|ffn_hidden|ffn)_(size|dim)": 24,
    r"intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|n_inner|d_ff|d_inner": 48,
    r"(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"(\w+_)?head_(dim|size)|d_kv|d_head": 8,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 3,
    r"num_experts_per_tok|moe_k|moe_topk|n_group|topk_group": 1,
    r"num_dense_layers|first_k_dense_replace|\w+_token_(id|index)": 1,
    r"vocab_size": 67,
}
_SMALL_ENOUGH, _TOO_LARGE = 300_000, 50_000_000

_HEADS = {"head_dim": 8}
_MAMBA = {"hidden_size": 32, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4}
_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_TWO_LAYERS = {"num_hidden_layers": 2}
_DOTS3 = {"num_hidden_layers": 3}
_CLIP = {"model_type": "clip_vision_model", "hidden_size": 64, "num_attention_heads": 4}
_GEMMA3N = _TWO_LAYERS | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
_TIMM = {"architecture": "vit_pe_core_tiny_patch16_384", "model_args": {"embed_dim": 48, "depth": 1}}
# By model type, for defaults that do not build, or whose sizes only shrink together.
_STARTS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass": {"text_config": _ROPE},
    "cohere_compass_text": _ROPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"text_config": _TWO_LAYERS | {"mlp_layer_types": ["dense", "sparse"]}},
    "diffusion_gemma": {"text_config": {"num_experts": 3, "top_k_experts": 1, "moe_intermediate_size": 24}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 3, "num_experts_per_tok": 1},
    "dots3_note": {
        "text_config": _DOTS3 | {"vocab_size": 67, "hidden_size": 128},
        "vision_config": {"hidden_size": 48, "adapter_in_dim": 48, "adapter_out_dim": 128},
        "audio_config": {"hidden_size": 40, "adapter_input_size": 40, "adapter_out_dim": 128},
    },
    "dots3_note_text": _DOTS3,
    "emu3": {"vocabulary_map": {"<|extra_200|>": 1}},
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [24, 8], "head_dim": 128}},
    "florence2": {"vision_config": {"embed_dim": [32] * 4, "depths": [1] * 4}},
    "gemma3n": {"text_config": _GEMMA3N, "vision_config": {"architecture": "test_resnet"}},
    "gemma3n_text": _GEMMA3N,
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "fast_vlm": {
        "vision_config": {"model_type": "timm_wrapper", "architecture": "test_resnet", "hidden_size": 32}
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "vision_config": _CLIP},
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "hunyuan_vl": {"text_config": _HEADS},
    "lfm2_moe": _TWO_LAYERS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"hidden_size": 16, "num_heads": 4, "head_dim": 8},
    "ministral": _HEADS,
    "nemotron": {"num_key_value_heads": 4},
    "perception_lm": {"vision_config": _TIMM},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True},
}


def _nodes(settings):
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _nodes(value)


def _fewer_layers(node):
    """Keeps a layer of each kind."""
    for key in [
        key for key, value in node.items() if type(value) is int and _LAYER_COUNT.fullmatch(str(key))
    ]:
        lists = {k: v for k, v in node.items() if isinstance(v, list | tuple) and len(v) == node[key]}
        kinds = [[each for each in v if isinstance(each, str)] for v in lists.values()]
        kept = {0, *(v.index(each) for v in kinds for each in v)}
        kept = sorted(kept | set(range(min(LAYERS, node[key]) - len(kept) + 1)))
        node |= {k: [v[layer] for layer in kept] for k, v in lists.items()} | {key: len(kept)}
        if special := node.get("per_layer_config"):
            node["per_layer_config"] = {kept.index(int(k)): v for k, v in special.items() if int(k) in kept}


def _narrower(node):
    for key, value in node.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if size is not None and type(value) is int:
            node[key] = min(value, size)


def _elements(name, settings):
    """None if the settings do not go together."""
    try:
        with torch.device("meta"):
            model = _build(name, settings)
    except Exception:
        return None
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def _build(name, settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cls = getattr(transformers, name)
        return cls._from_config(cls.config_class.from_dict(copy.deepcopy(settings)), dtype=torch.float32)


def tiny_settings(name):
    """Each step is kept if the model still builds."""
    config = getattr(transformers, name).config_class
    settings = config(**copy.deepcopy(_STARTS.get(config.model_type, {}))).to_dict()
    elements = None

    def attempt(change):
        nonlocal settings, elements
        trial = copy.deepcopy(settings)
        change(list(_nodes(trial)))
        if trial == settings or (count := _elements(name, trial)) is None:
            return False
        if smaller := elements is None or count < elements:
            settings, elements = trial, count
        return smaller

    if not attempt(lambda nodes: [(_fewer_layers(node), _narrower(node)) for node in nodes]):
        for step in _fewer_layers, _narrower:
            for number in range(len(list(_nodes(settings)))):
                attempt(lambda nodes, step=step, number=number: [*map(step, nodes[number : number + 1])])
    numbers = [
        (value, number, key)
        for number, node in enumerate(_nodes(settings))
        for key, value in node.items()
        if type(value) is int and value > 8
    ]
    for value, number, key in sorted(numbers, key=lambda entry: -entry[0]):
        for size in (size for size in (4, 32, 256) if size < value):
            if (elements or 1e18) < _SMALL_ENOUGH or attempt(lambda nodes: nodes[number].update({key: size})):  # noqa: B023
                break
    assert (elements or _TOO_LARGE) < _TOO_LARGE, f"{name} has {elements} elements: add to _STARTS."
    return settings


def build(name, settings, seed):
    """Every float is random, so that none can be taken for another."""
    model = _build(name, settings).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 8)
    return model
