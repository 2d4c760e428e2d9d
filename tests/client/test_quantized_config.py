"""What a quantization_config declares, and what is refused by its key."""

import re

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme

from quantized_references import FORMATS
from weightsync import LayoutError, SpecError, Subscriber
from weightsync._rank.quantized.declaration import formats_of
from weightsync._rank.quantized.outputs import format_for, outputs_of
from weightsync._rank.quantized.recipe import Recipe

DEEPSEEK = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
INT4 = {"actorder": None, "block_structure": None, "dynamic": False, "group_size": 32, "num_bits": 4}
INT4 |= {"observer": "minmax", "observer_kwargs": {}, "strategy": "group", "symmetric": True, "type": "int"}
GROUP = {"input_activations": None, "output_activations": None, "targets": ["Linear"], "weights": INT4}
KIMI = {
    "config_groups": {"group_0": GROUP},
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    "kv_cache_scheme": None,
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}
LAYER = "model.layers.1."
WEIGHTS = {
    "attention": LAYER + "self_attn.q_proj.weight",
    "dense": LAYER + "mlp.gate_proj.weight",
    "expert": LAYER + "mlp.experts.3.up_proj.weight",
    "fused": LAYER + "mlp.experts.gate_up_proj",
    "router": LAYER + "mlp.gate.weight",
    "tenth": "model.layers.10.self_attn.o_proj.weight",
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
}


def chosen(config):
    """The name of the format of each weight that has one."""
    formats = formats_of(config, torch.bfloat16)
    return {key: found.name for key, name in WEIGHTS.items() if (found := format_for(name, formats))}


def kimi(**weights):
    return KIMI | {"config_groups": {"group_0": GROUP | {"weights": INT4 | weights}}}


def preset(name, targets=("Linear",)):
    return preset_name_to_scheme(name, list(targets)).model_dump()


def compressed(**groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    ("config", "name", "weights"),
    [
        (DEEPSEEK, "block FP8", "attention dense expert fused tenth"),
        (DEEPSEEK | {"ignored_layers": ["model.layers.1"]}, "block FP8", "tenth"),
        (DEEPSEEK | {"modules_to_not_convert": ["q_proj", "model.*.experts"]}, "block FP8", "dense tenth"),
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["mlp"]},
            "FP8 by channel",
            "attention tenth",
        ),
        ({"dtype": "bfloat16", "text_config": {"quantization_config": KIMI}}, "INT4", "expert fused"),
        (KIMI | {"ignore": ["re:.*[qo]_proj$", "re:.*gate$"]}, "INT4", "dense expert fused head"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, "MXFP4", "fused"),
    ],
)
def test_published_configurations_leave_their_modules_unquantised(config, name, weights):
    assert chosen(config) == dict.fromkeys(weights.split(), name)


def test_a_group_that_names_modules_comes_before_one_for_a_class():
    config = compressed(all=preset("FP8_BLOCK"), experts=preset("NVFP4A16", [r"re:.*experts\.\d"]))
    assert chosen(config) == dict.fromkeys(["attention", "dense", "fused", "tenth"], "block FP8") | {
        "expert": "NVFP4"
    }


def test_a_name_comes_before_an_expression():
    config = compressed(
        all=preset("NVFP4A16", ["re:.*"]), one=preset("FP8_BLOCK", [LAYER + "self_attn.q_proj"])
    )
    assert (chosen(config)["attention"], chosen(config)["tenth"]) == ("block FP8", "NVFP4")


@pytest.mark.parametrize(
    ("old", "new"), [(b'"rows":128', b'"rows":64'), (b'"rows"', b'"lines"'), (b"{", b"")]
)
def test_a_trainer_refuses_a_recipe_that_is_not_its_formats(old, new):
    (only,) = formats_of(DEEPSEEK, torch.bfloat16)
    assert Recipe.of(only).rows == 128
    only.recipe = only.recipe.replace(old, new)
    with pytest.raises(LayoutError, match="a recipe that does not describe it"):
        Recipe.of(only)


@pytest.mark.parametrize("reference", FORMATS.values(), ids=FORMATS)
def test_a_formats_outputs_are_those_of_its_checkpoints(reference):
    shape = (2, 160, 96)[not reference.stacks :]
    (only,) = formats_of(reference.config, torch.bfloat16)
    made = reference.quantize({"w": torch.ones(shape)})
    listed = {name: (tensor.shape, tensor.dtype) for name, tensor in outputs_of(only, "w", shape)}
    assert listed == {name: (tensor.shape, tensor.dtype) for name, tensor in made.items()}


def test_equal_formats_have_one_recipe_however_they_are_written():
    def recipe(config, dtype=torch.bfloat16):
        (only,) = formats_of(config, dtype)
        return only.recipe

    assert recipe(DEEPSEEK) == recipe(transformers.FineGrainedFP8Config(modules_to_not_convert=["x"]))
    assert (
        recipe(KIMI) == recipe(transformers.CompressedTensorsConfig(**KIMI)) == recipe(FORMATS["int4"].config)
    )
    assert recipe(KIMI) == recipe(kimi(actorder="weight")) == recipe(KIMI | {"dtype": "bfloat16"}, torch.half)
    assert len({recipe(each.config) for each in FORMATS.values()}) == len(FORMATS)
    assert recipe(DEEPSEEK) != recipe(DEEPSEEK, torch.half)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("fp8", "quantization_config is 'fp8'. It must be a mapping"),
        ({}, "quant_method is missing"),
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": ["fp8"]}, "quant_method is ['fp8']"),
        (DEEPSEEK | {"activation_scheme": "static"}, "activation_scheme is 'static'. That needs static act"),
        (DEEPSEEK | {"kv_cache_quant_algo": "FP8"}, "static KV-cache scales"),
        (DEEPSEEK | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (DEEPSEEK | {"scale_fmt": "half"}, "scale_fmt is 'half'"),
        (DEEPSEEK | {"dtype": "int8"}, "dtype is 'int8'"),
        (DEEPSEEK | {"weight_block_size": [128]}, "weight_block_size is [128]"),
        (DEEPSEEK | {"weight_block_size": [0, 128]}, "weight_block_size is [0, 128]"),
        (DEEPSEEK | {"weight_block_size": [128.0, True]}, "weight_block_size is [128.0, True]"),
        (DEEPSEEK | {"ignored_layers": "lm_head"}, "ignored_layers is 'lm_head'. It must be a list"),
        (KIMI | {"ignore": ["re:("]}, "ignore is ['re:(']. One is no regular expression"),
        (KIMI | {"ignore": ["re:(?!.*experts)"]}, "more than RE2 can read"),
        (KIMI | {"kv_cache_scheme": {"num_bits": 8, "dynamic": False}}, "static KV-cache scales"),
        (KIMI | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is"),
        (KIMI | {"transform_config": {"config_groups": {"R1": {}}}}, "does not rotate weights"),
        (KIMI | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (KIMI | {"config_groups": {}}, "No group quantises weights"),
        (KIMI | {"config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16 is ['Linear']"),
        (kimi(symmetric=False), "group_0.weights.symmetric is False"),
        (kimi(actorder="group"), "actorder is 'group'"),
        (kimi(num_bits=8), "num_bits is 8"),
        (kimi(group_size=12), "group_size is 12"),
        (kimi(group_size=None), "group_size is missing"),
        (kimi(strategy="tensor"), "strategy is 'tensor'"),
        (kimi(type="float", group_size=64), "group_size is 64"),
        (compressed(a=preset("FP8")), "a.input_activations.dynamic is False. That needs static"),
        (compressed(a=preset("NVFP4")), "a.input_activations.dynamic is 'local'. That needs static"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'. That needs static"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_trainer_produces_is_refused_by_key_before_joining(config, cause):
    with pytest.raises(SpecError, match=re.escape(cause)):
        Subscriber({}, load=list, quantization=config)
