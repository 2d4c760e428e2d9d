"""A transformers model's canonical tensors are the ones that `save_pretrained` writes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from ranks import assemble, assert_same
from weightsync._rank.views import Resolver

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 11,
    "tie_word_embeddings": False,
}
MOE = {**SMALL, "num_key_value_heads": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": SMALL,
    "gpt_neox": SMALL,
    "mixtral": {**MOE, "num_local_experts": 12},
    "qwen2_moe": {**MOE, "num_experts": 1, "moe_intermediate_size": 1, "shared_expert_intermediate_size": 4},
    "qwen3_moe": {**MOE, "num_experts": 3, "moe_intermediate_size": 8},
    "granitemoe": {**MOE, "num_local_experts": 3},
    "gpt_oss": {**MOE, "num_local_experts": 3},
}


def build(kind, **sizes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def tensors(source):
    return assemble(Resolver(source, writable=True).resolve())


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", MODELS)
def test_built_and_loaded_models_both_match_the_checkpoint(kind, tmp_path):
    model = build(kind, **MODELS[kind])
    checkpoint = saved(model, tmp_path)
    assert_same(tensors(model), checkpoint)
    with torch.inference_mode():
        assert_same(tensors(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), checkpoint)


def test_wrappers_do_not_hide_a_models_conversions(tmp_path):
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2, **SMALL}
    text = {"model_type": "mixtral", **MODELS["mixtral"]}
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    )
    checkpoint = saved(model, tmp_path)
    model.model.language_model = checkpoint_wrapper(model.model.language_model)
    model.model = torch.compile(model.model, backend="eager")
    outer = nn.ModuleDict({"policy": model, "value": nn.Linear(2, 1, bias=False)})
    expected = {f"policy.{name}": tensor for name, tensor in checkpoint.items()}
    assert_same(tensors(outer), {**expected, "value.weight": outer.value.weight})


@pytest.mark.parametrize(
    ("kind", "sizes", "old", "new"),
    [
        ("gpt2", {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 11}, "transformer.", ""),
        ("bert", {**SMALL, "is_decoder": True}, "LayerNorm.weight", "LayerNorm.gamma"),
    ],
)
def test_an_old_files_names_do_not_leak(kind, sizes, old, new, tmp_path):
    model = build(kind, **sizes)
    checkpoint = {name.replace(old, new): tensor for name, tensor in saved(model, tmp_path).items()}
    save_file(checkpoint, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert_same(tensors(type(model).from_pretrained(tmp_path)), tensors(model))


def converted_model(monkeypatch, *converters):
    """A model of a kind that transformers has no conversions for, given these."""
    known = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: list(converters) if kind == "llama" else known(kind),
    )
    return build("llama", **SMALL)


def test_joins_splits_and_transposes_are_followed(monkeypatch, tmp_path):
    model = converted_model(
        monkeypatch,
        loading.WeightConverter(
            "qkv.weight",
            ["q_proj.weight", "k_proj.weight", "v_proj.weight"],
            [loading.Transpose(0, 1), loading.Chunk(dim=0)],
        ),
        loading.WeightConverter(["left", "right"], "o_proj.weight", [loading.Concatenate(dim=1)]),
        loading.WeightConverter("down.kernel", "down_proj.weight", [loading.Transpose(0, 1)]),
    )
    checkpoint = saved(model, tmp_path)
    assert checkpoint["model.layers.0.self_attn.qkv.weight"].shape == (16, 48)
    assert_same(tensors(model), checkpoint)


class Computed(loading.ConversionOps):
    def __init__(self, function):
        self.function = function

    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: self.function(tensor)}

    @property
    def reverse_op(self):
        return self


@pytest.mark.parametrize(
    "operation",
    [
        loading.Interleave(),
        loading.PermuteForRope(),
        Computed(lambda tensor: tensor + 1),
        Computed(lambda tensor: tensor.clone().add_(1)),
        Computed(lambda tensor: tensor.half()),
        Computed(lambda tensor: tensor.flatten()),
        Computed(lambda tensor: tensor[:-1]),
        Computed(lambda tensor: tensor if tensor.sum() > 0 else -tensor),
    ],
)
def test_a_conversion_that_is_not_boxes_keeps_the_live_name(operation, monkeypatch):
    model = converted_model(monkeypatch, loading.WeightConverter("wq.weight", "q_proj.weight", [operation]))
    assert_same(tensors(model), model.state_dict())
