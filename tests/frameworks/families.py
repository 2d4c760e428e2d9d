"""Tiny models of the families that people train, and checkpoints of them with their MTP layers."""

import re
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from rigs import SIZES, SPEC, save, step

ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
}
# vLLM's kernel for a CPU takes only DeepSeek's own latent sizes.
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
TOKENS = {
    "<|vision_start|>": 990,
    "<|vision_end|>": 991,
    "<|image_pad|>": 992,
    "<|video_pad|>": 993,
    "<start_of_image>": 994,
    "<end_of_image>": 995,
    "<image_soft_token>": 996,
}


def deepseek_v3(layers, **changes):
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"}
    sizes |= {"num_hidden_layers": layers, "num_key_value_heads": 4}
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    return transformers.DeepseekV3Config(
        **sizes | ROUTED | LATENT | changes,
        rope_parameters=rope,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        moe_layer_freq=1,
    )


def glm4_moe(layers):
    sizes = SIZES | {"num_hidden_layers": layers}
    return transformers.Glm4MoeConfig(**sizes | ROUTED, attention_bias=True, use_qk_norm=True)


def gpt_oss(layers):
    sizes = SIZES | {
        "num_hidden_layers": layers,
        "head_dim": 64,
        "num_key_value_heads": 2,
        "intermediate_size": 128,
    }
    rope = YARN | {"truncate": False}
    return transformers.GptOssConfig(
        **sizes, num_local_experts=4, num_experts_per_tok=2, sliding_window=64, rope_parameters=rope
    )


def qwen3_5(layers):
    text = {name: size for name, size in SIZES.items() if name != "intermediate_size"} | {
        "num_hidden_layers": layers,
        "head_dim": 64,
        "layer_types": ["linear_attention", *["full_attention"] * (layers - 1)],
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    return transformers.Qwen3_5MoeConfig(
        text_config=text,
        vision_config=tower | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
        vision_start_token_id=990,
        vision_end_token_id=991,
        image_token_id=992,
        video_token_id=993,
    )


def gemma3(layers):
    text = SIZES | {"num_hidden_layers": layers, "sliding_window": 64, "query_pre_attn_scalar": 32}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.Gemma3Config(
        text_config=text,
        vision_config=tower | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=994,
        eoi_token_index=995,
        image_token_index=996,
    )


FAMILIES = {each.__name__: each for each in (deepseek_v3, glm4_moe, qwen3_5, gpt_oss, gemma3)}
WITHOUT_TOWER = {"transfer": SPEC["transfer"] | {"exclude": ["model.visual.*"]}}
WITH_MTP = "deepseek_v3", "glm4_moe", "qwen3_5"


def build(family, seed, layers=2, **changes):
    """A transformers model, which has no MTP layer."""
    torch.manual_seed(seed)
    config = FAMILIES[family](layers, **changes)
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if tensor.min() == tensor.max():  # Constants could be swapped or left stale unseen.
            tensor.add_(torch.randn(tensor.shape) * (0.02 if "bias" in name else 0.2))
    return model


def saved(model):
    """Under the names of the published files. Engines know Gemma 3's tower by no others."""
    with tempfile.TemporaryDirectory() as folder:
        state = load_file(Path(save(model, folder), "model.safetensors"))
        return {
            name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
            for name, tensor in state.items()
        }


def mtp_layer(family, seed, **changes):
    """Under the names that the published files have."""
    if family not in WITH_MTP:
        return {}
    deeper, width = saved(build(family, seed, layers=3, **changes)), (SIZES | changes)["hidden_size"]
    layer = {
        found[1]: each for name, each in deeper.items() if (found := re.search(r"layers\.2\.(.*)", name))
    }
    norms = [torch.rand(width).bfloat16() + 0.5 for _ in range(3)]
    join = (torch.randn(width, 2 * width) * 0.1).bfloat16()
    if family == "qwen3_5":
        extra = dict(
            zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), norms, strict=True), fc=join
        )
        state = {f"mtp.{name}.weight": tensor for name, tensor in extra.items()}
        return state | {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
    extra = dict(zip(("enorm", "hnorm", "shared_head.norm"), norms, strict=True), eh_proj=join)
    # Engines share the model's own instead. These differ from them, so that a write to those would show.
    extra |= {
        "embed_tokens": deeper["model.embed_tokens.weight"],
        "shared_head.head": deeper["lm_head.weight"],
    }
    layer |= {f"{name}.weight": tensor for name, tensor in extra.items()}
    return {f"model.layers.2.{name}": tensor for name, tensor in layer.items()}


def publish(model, mtp, folder):
    """Writes a folder like the family's published one."""
    save(model, folder)
    save_file(saved(model) | mtp, Path(folder, "model.safetensors"), {"format": "pt"})
    if hasattr(model.config, "vision_config"):
        _processor(model.config.model_type).save_pretrained(folder)
    return str(folder)


def text_only(folder):
    """What a trainer that knows nothing of images loads from a vision-language checkpoint."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not hasattr(model.model, "visual")
    return model


def step_text_only(whole, folder):
    """Trains such a model, and gives `whole` the same language model."""
    step(text := text_only(folder))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    return text


def _processor(kind):
    """Its chat template gives one image between two words, whatever the messages say."""
    words = {number: f"w{number}" for number in range(SIZES["vocab_size"])}
    words[980] = "x"  # Qwen's tokenizer class knows only single letters of this vocabulary.
    words |= {980 + count: "\n" * count for count in range(1, 5)}  # Gemma 3 puts them around an image.
    words |= {number: token for token, number in TOKENS.items()}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in words.items()}, "w0"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    plain.add_special_tokens(list(TOKENS))
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    if kind == "gemma3":
        marks = dict(zip(("boi_token", "eoi_token", "image_token"), list(TOKENS)[4:], strict=True))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=plain, extra_special_tokens=marks, **special
        )
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, tokenizer, "w5 <start_of_image> w6", image_seq_length=4)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 64 * 64}}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
        chat_template="x<|vision_start|><|image_pad|><|vision_end|>x",
    )


def held(*models):
    """Every tensor of an engine's models. What it derives is often in a plain attribute."""
    return {
        f"{number}:{prefix}.{name}": value.data
        for number, model in enumerate(models)
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor) and value.numel() > 0
    }
