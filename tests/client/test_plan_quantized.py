"""`weightsync plan` for quantised engines, against checkpoints that other packages have quantised."""

import json

import pytest
import safetensors.torch
import torch

from harness import size
from quantized_jobs import floats
from quantized_references import FORMATS
from test_plan import NAMED

SHAPES = {
    "model.embed_tokens.weight": (64, 256),
    "model.layers.0.input_layernorm.weight": (256,),
    "model.layers.0.self_attn.q_proj.weight": (200, 256),
    "model.layers.0.mlp.gate.weight": (8, 256),
    "model.layers.0.mlp.down_proj.weight": (256, 192),
    "lm_head.weight": (64, 256),
}
EXPERTS = {"model.layers.0.mlp.experts.down_proj": (2, 64, 96), "lm_head.weight": (64, 256)}


def save(folder, state, **config):
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def plan(command):
    def run(*arguments):
        code, result, errors = command("plan", *arguments, "--json")
        assert code == 0, errors
        return result

    return run


@pytest.mark.parametrize("name", FORMATS)
def test_floats_are_planned_as_the_checkpoint_that_is_quantised_from_them(name, plan, tmp_path):
    state = floats(0, EXPERTS if name == "gpt-oss" else SHAPES)
    quantized = FORMATS[name].quantize(state)
    saved = save(tmp_path / "quantised", quantized, quantization_config=FORMATS[name].config)
    expected = plan(saved, "--engine-tp", 2)
    assert (expected["bytes"], expected["tensors"]) == (size(quantized), len(quantized))
    assert sum(expected["formats"].values()) == (1 if name == "gpt-oss" else 2)

    short = next((short for short in NAMED if NAMED[short] == name), saved / "config.json")
    assert plan(save(tmp_path / "floats", state), "--engine-tp", 2, "--quantization", short) == expected
    if name in NAMED.values() or name == "gpt-oss":
        assert plan(saved, "--quantization", "none")["bytes"] == size(state)


def test_a_dtype_is_for_the_floats_and_not_for_codes_or_scales(plan, tmp_path):
    reference, state = FORMATS["fp8 block"], floats(0, SHAPES)
    wide = reference.quantize(state, torch.float32)
    for config in {"quantization_config": reference.config}, {}:
        save(tmp_path, wide, **config)
        assert plan(tmp_path)["bytes"] == size(wide)
        assert plan(tmp_path, "--dtype", "bfloat16")["bytes"] == size(reference.quantize(state))
        assert plan(tmp_path, "--dtype", "bfloat16", "--quantization", "none")["bytes"] == size(state)
        other = plan(tmp_path, "--dtype", "bfloat16", "--quantization", "int4")
        assert other["bytes"] == size(FORMATS["int4"].quantize(state))


def test_a_format_that_no_trainer_produces_is_counted_whole(plan, command, tmp_path):
    state = {"a.qweight": torch.zeros(32, 256, dtype=torch.int32), "a.scales": torch.ones(2, 256)}
    save(tmp_path, state, quantization_config={"quant_method": "gptq"})
    (link,) = plan(tmp_path, "--dtype", "bfloat16")["links"]
    assert (link["first_bytes"], link["later_bytes"] >= state["a.qweight"].nbytes) == (size(state), True)
    assert "counted whole in every version" in command("plan", tmp_path)[1]
    code, _, errors = command("plan", tmp_path, "--quantization", "none")
    assert (code, "a.qweight is quantised to integers" in errors) == (2, True)


def test_a_weight_is_excluded_with_its_scales_and_the_text_says_what_is_assumed(plan, command, tmp_path):
    state = floats(0, SHAPES)
    resource = {"apiVersion": "weightsync.io/v1alpha1", "kind": "WeightSync", "metadata": {"name": "a"}}
    spec = {"transfer": {"exclude": ["*.q_proj.weight"]}}
    (job := tmp_path / "job.json").write_text(json.dumps(resource | {"spec": spec}))
    arguments = save(tmp_path, state), "--quantization", "nvfp4"
    text = command("plan", *arguments)[1]
    assert "2 weights in NVFP4" in text
    assert "measured on AdamW steps" in text
    del state["model.layers.0.self_attn.q_proj.weight"]
    assert plan(*arguments, "-f", job)["bytes"] == size(FORMATS["nvfp4"].quantize(state))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda config: config,
        lambda config: {"dtype": "float64", "quantization_config": config, "text_config": {"a": 1}},
        lambda config: {"text_config": {"quantization_config": config}},
    ],
)
def test_a_file_has_a_configuration_or_a_models_whole_one(wrap, plan, tmp_path):
    state = floats(0, SHAPES)
    config = FORMATS["fp8 block"].config | {"modules_to_not_convert": ["q_proj"]}
    (file := tmp_path / "format.json").write_text(json.dumps(wrap(config)), encoding="utf-8-sig")
    expected = FORMATS["fp8 block"].quantize(state, kept="embed|gate|q_proj|head")
    assert plan(save(tmp_path, state), "--quantization", file)["bytes"] == size(expected)


@pytest.mark.parametrize(
    ("given", "shapes", "cause"),
    [
        ("fp9", SHAPES, "is one of fp8, "),
        ({"hidden_size": 8}, SHAPES, "neither a quantization_config nor"),
        ([], SHAPES, "must hold a JSON object"),
        ({"quant_method": "awq"}, SHAPES, "format.json, quantization_config.quant_method is 'awq'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, SHAPES, "would go stale"),
        ({"quant_method": "mxfp4"}, SHAPES, "quantises none of the tensors"),
        ("int4", {"a.weight": (8, 48)}, "INT4 cannot hold a.weight, of the shape [8, 48]"),
        ("nvfp4", EXPERTS, "it holds only matrices"),
    ],
)
def test_what_no_engine_could_get_is_refused(given, shapes, cause, command, tmp_path):
    if not isinstance(given, str):
        (tmp_path / "format.json").write_text(json.dumps(given))
        given = tmp_path / "format.json"
    code, _, errors = command("plan", save(tmp_path, floats(0, shapes)), "--quantization", given)
    assert (code, cause in errors) == (2, True), errors
