"""`weightsync push` to quantised engines, against checkpoints that other packages have quantised."""

import itertools
import json

import pytest
import safetensors.torch
import torch

import lora_models
from harness import background, cluster, nudge, same, size
from quantized_jobs import blank, floats
from quantized_references import E2M1, FORMATS, by_torchao_mx
from test_plan_quantized import EXPERTS, SHAPES, save
from weightsync import Subscriber

SIZES = {"hidden_size": 64, "intermediate_size": 96}
QUICK = {("fp8 block", True), ("nvfp4", True), ("int4", False), ("gpt-oss", False)}


@pytest.fixture
def push(command):
    def run(engine, *arguments):
        code, result, errors = command("push", *arguments, "--no-wait", "--json")
        assert code == 0, errors
        return engine.update(result["version"])

    return run


@pytest.mark.parametrize("name", ["fp8 block", "nvfp4"])
def test_floats_are_quantised_on_the_way_and_the_next_go_as_a_delta(name, push, tmp_path):
    reference, state = FORMATS[name], floats(0, SHAPES)
    served = blank(reference.quantize(state))
    with cluster(), Subscriber(served, quantization=reference.config) as engine:
        for mode in "full", "delta":
            nudge(state, 1)
            report = push(engine, save(tmp_path, state))
            assert (report.mode, report.verified) == (mode, "memory")
            assert same(served, reference.quantize(state))


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.long)
        for case in itertools.product(FORMATS, (False, True))
    ],
)
def test_a_quantised_checkpoint_passes_through_whatever_would_cast_or_rescale_floats(
    name, loader, push, tmp_path
):
    reference, shapes = FORMATS[name], EXPERTS if name == "gpt-oss" else SHAPES
    saved, other = (reference.quantize(floats(seed, shapes)) for seed in (0, 1))
    saved |= {key: tensor for key, tensor in other.items() if "_scale" in key}  # No rule would give these.
    served = {} if loader else blank(saved)

    def load(weights):
        served.update({key: tensor.clone() for key, tensor in weights})

    options = {"load": load, "load_dtype": torch.bfloat16} if loader else {}
    with cluster(), Subscriber(dict(served), quantization=reference.config, **options) as engine:
        push(
            engine,
            save(tmp_path, saved, quantization_config=reference.config),
            "--scale-rule",
            "compressed-tensors",
        )
    assert same(served, saved)
    assert all(served[key].dtype == saved[key].dtype for key in saved)


@pytest.mark.parametrize("quantized", [False, True], ids=["floats", "codes"])
def test_separate_experts_reach_an_engine_that_holds_them_fused(quantized, push, tmp_path):
    reference = FORMATS["fp8 ue8m0"]
    model = lora_models.base(
        "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32, **SIZES
    )
    model.save_pretrained(tmp_path)
    if quantized:
        files = reference.quantize(safetensors.torch.load_file(tmp_path / "model.safetensors"))
        save(tmp_path, files, **model.config.to_dict(), quantization_config=reference.config)
    served = blank(expected := reference.quantize(model.state_dict()))
    with cluster(), Subscriber(served, quantization=reference.config) as engine:
        push(engine, tmp_path)
    assert same(served, expected)


@pytest.mark.parametrize("rule", ["floor", "fp8=deepseek, mxfp4=floor"])
def test_the_scale_rule_may_be_chosen(rule, push, tmp_path):
    config, state = FORMATS["mxfp4"].config, floats(0, SHAPES)
    expected = by_torchao_mx(config, E2M1, "FLOOR", "_packed").quantize(state)
    assert not same(expected, FORMATS["mxfp4"].quantize(state))
    served = blank(expected)
    with cluster(), Subscriber(served, quantization=config) as engine:
        push(engine, save(tmp_path, state), "--scale-rule", rule)
    assert same(served, expected)


@pytest.mark.parametrize(
    ("saved", "flags", "cause"),
    [
        (None, ["--scale-rule", "nearest"], "The rules are transformers, "),
        (None, ["--scale-rule", "fp9=floor"], "The formats are fp8, "),
        (None, ["--scale-rule", "fp8=amax/7"], "no rule for FP8"),
        ("fp8 small block", [], "does not fit"),
        ("int4", [], "does not fit"),
    ],
)
def test_what_does_not_fit_is_refused_and_disturbs_no_waiting_engine(saved, flags, cause, command, tmp_path):
    reference, state = FORMATS["fp8 block"], floats(0, SHAPES)
    served = blank(reference.quantize(state))
    with cluster(), Subscriber(served, quantization=reference.config) as engine:
        waiting = background(engine.update, 1)
        code, _, errors = command(
            "push", save(tmp_path, FORMATS[saved].quantize(state) if saved else state), *flags
        )
        assert (code, cause in errors) == (2, True), errors
        assert command("push", save(tmp_path, state))[0] == 0
        assert waiting.result().verified == "memory"
    assert same(served, reference.quantize(state))


def save_adapter(folder):
    """Gives the tensors of the base, and the model that has the adapter."""
    model = lora_models.base(**SIZES)
    model.save_pretrained(folder / "base")
    base = safetensors.torch.load_file(folder / "base" / "model.safetensors")
    trained = lora_models.adapt(model, lora_alpha=4)
    generator = torch.Generator().manual_seed(0)
    for parameter in (each for each in trained.parameters() if each.requires_grad):
        # Their products are exact, so that every way to merge them gives the same bits.
        parameter.data = torch.randint(-4, 5, parameter.shape, generator=generator) / 64
    trained.save_pretrained(folder / "adapter")
    return base, trained


def test_an_adapter_is_merged_and_then_quantised(push, tmp_path):
    reference, (base, trained) = FORMATS["fp8 small block"], save_adapter(tmp_path)
    expected = reference.quantize(trained.merge_and_unload().state_dict())
    served = reference.quantize(base)
    assert not same(served, expected)
    with cluster(lora={"mode": "Merged"}), Subscriber(served, quantization=reference.config) as engine:
        assert push(engine, tmp_path / "adapter", "--base", tmp_path / "base").verified == "memory"
    assert same(served, expected)


@pytest.mark.parametrize("name", ["fp8 small block", "int4"])
def test_a_quantised_base_takes_an_adapter_beside_it_and_none_into_it(name, push, command, tmp_path):
    reference, (base, _) = FORMATS[name], save_adapter(tmp_path)
    config = json.loads((tmp_path / "base" / "config.json").read_text())
    save(
        tmp_path / "base",
        expected := reference.quantize(base),
        **config,
        quantization_config=reference.config,
    )
    factors = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    expected |= {key.removeprefix("base_model.model."): tensor for key, tensor in factors.items()}
    served, arguments = blank(expected), (tmp_path / "adapter", "--base", tmp_path / "base")
    with cluster(lora={"mode": "Adapter"}), Subscriber(served, quantization=reference.config) as engine:
        push(engine, *arguments)
    assert same(served, expected)
    assert command("plan", *arguments, "--json")[1]["bytes"] == size(expected)
    with cluster(lora={"mode": "Merged"}):
        code, _, errors = command("push", *arguments, "--no-wait")
    assert (code, "Pass the unquantised model as --base" in errors) == (2, True), errors


def test_codes_of_another_format_are_refused_though_their_shapes_fit(command, tmp_path):
    reference = FORMATS["fp8 block"]
    saved = reference.quantize(floats(0, SHAPES))
    with cluster(), Subscriber(blank(saved), quantization=reference.config | {"scale_fmt": "ue8m0"}):
        code, _, errors = command("push", save(tmp_path, saved, quantization_config=reference.config))
    assert code != 0
    assert "in block FP8 with power-of-two scales, and the trainer holds it in block FP8" in errors
