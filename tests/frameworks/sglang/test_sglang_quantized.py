"""SGLang from quantised checkpoints, as it prepares them on each generation of GPU. See `gpu_double`."""

import json

import pytest
import sglang_ranks as rank

import families
import quantized_checkpoints as quantized
import weightsync
from ranks import Group
from rigs import SPEC, build, call, free_port, save, step
from sglang_servers import MTP, assert_holds, logprobs, release, serve, with_plugin
from weightsync import Driver, Publisher, SGLangServer, cli

MODELS = {
    "dense": lambda seed: build("qwen3", seed, **quantized.SIZES),
    "moe": lambda seed: build("qwen3_moe", seed, **quantized.EXPERTS),
    "latent": lambda seed: families.build("deepseek_v3", seed, **quantized.LATENT),
    "gpt_oss": lambda seed: families.build("gpt_oss", seed),
}
LORA = {
    "enable_lora": True,
    "lora_backend": "torch_native",
    "max_lora_rank": 8,
    "lora_target_modules": ["qkv_proj", "down_proj"],
}
FP8 = {"quantization": "fp8"}
OVERRIDE = FP8 | {
    "json_model_override_args": json.dumps({"quantization_config": quantized.FORMATS["fp8_block"]})
}


@pytest.fixture(scope="module")
def ranks():
    with Group(2) as group:
        group.run(rank.prepare, free_port())
        yield group


def follow(ranks, model, first, gpu, options, saved, fresh_options, *, released=False):
    """The reports of a full update and a delta. After each, and after a sleep, the engine is checked."""
    trainer, reports = MODELS[model](1), []
    with weightsync.local(SPEC, nodes=2) as cluster, Publisher(trainer) as publisher:
        ranks.run(rank.start, first, gpu, options)
        ranks.run(rank.join, cluster.agents[1].socket, released)
        for version in 1, 2:
            step(trainer, 0.01)
            publisher.publish()
            reports += ranks.run(rank.update)
            ranks.run(rank.check, folder := saved(trainer, f"{first}-{version}"), fresh_options)
        publisher.publish()  # Nothing has changed.
        ranks.run(rank.update)
        ranks.run(rank.sleep_and_wake)
        ranks.run(rank.check, folder, fresh_options)
        ranks.run(rank.stop)
    return reports


def saving(kind, **options):
    return lambda model, folder: quantized.save(model, folder, kind, **options)


def assert_tiers(reports, *, sliced):
    for report in reports:
        assert report.tiers.keys() - {"arranged"} == ({"in_place", "sliced"} if sliced else {"in_place"})
        assert report.verified == ("loader-input" if sliced else "memory")
    assert [report.mode for report in reports] == ["full", "full", "delta", "delta"]


@pytest.mark.parametrize(
    ("model", "kind", "gpu", "sliced", "options"),
    [
        ("dense", "fp8_block", "hopper", False, {}),
        ("moe", "fp8_block", "hopper", False, {}),
        ("moe", "fp8_block_ue8m0", "hopper", False, {"ep_size": 2}),
        ("latent", "fp8_block", "hopper", False, {}),
        ("moe", "fp8_block", "blackwell", True, {}),
        ("dense", "fp8_block", "hopper", False, LORA),
        ("dense", "fp8_block", "blackwell", True, LORA),
        ("latent", "fp8_block", "blackwell", True, {}),
        ("latent", "fp8_block", "ampere", True, {}),
        ("moe", "fp8_channel", "hopper", False, {}),
        ("latent", "fp8_channel", "hopper", True, {}),
        ("dense", "mxfp8_sglang", "blackwell", False, {}),
        ("moe", "int4", "hopper", True, {}),
        ("moe", "nvfp4", "hopper", True, {}),
        (
            "gpt_oss",
            "gpt_oss",
            "hopper",
            True,
            {"attention_backend": "intel_amx", "moe_runner_backend": "triton"},
        ),
    ],
)
def test_two_ranks_hold_a_fresh_load_of_the_new_checkpoint(
    model, kind, gpu, sliced, options, ranks, tmp_path
):
    first = quantized.save(MODELS[model](0), tmp_path / "0", kind)
    assert_tiers(follow(ranks, model, first, gpu, options, saving(kind), options), sliced=sliced)


@pytest.mark.parametrize(
    ("model", "gpu", "load_format"),
    [("moe", "hopper", "dummy"), ("latent", "blackwell", "dummy"), ("dense", "hopper", "auto")],
)
def test_an_override_quantises_a_float_checkpoint(model, gpu, load_format, ranks, tmp_path):
    """As under verl, an engine on dummy weights has been released before it joins."""
    first, options = save(MODELS[model](0), tmp_path / "0"), OVERRIDE | {"load_format": load_format}
    reports = follow(
        ranks, model, first, gpu, options, saving("fp8_block"), {}, released=load_format == "dummy"
    )
    assert_tiers(reports, sliced=gpu == "blackwell")


def test_latent_attention_may_be_quantised_in_some_layers_only(ranks, tmp_path):
    saved = saving("fp8_block", kept=quantized.KEPT + r"|.*\.0\.self_attn\.kv_b_proj")
    first = saved(MODELS["latent"](0), tmp_path / "0")
    assert_tiers(follow(ranks, "latent", first, "hopper", {}, saved, {}), sliced=False)


def test_an_engine_that_quantises_by_itself_gets_its_own_slices(ranks, tmp_path):
    first = save(MODELS["moe"](0), tmp_path / "0")
    assert_tiers(follow(ranks, "moe", first, "hopper", FP8, save, FP8), sliced=True)


def test_flash_rl_quantises_in_its_loader(ranks, tmp_path):
    first, options = save(MODELS["dense"](0), tmp_path / "0"), FP8 | {"load_format": "flash_rl"}
    reports = follow(ranks, "dense", first, "hopper", options, save, options)
    assert {report.verified for report in reports} == {"loader-input"}


def test_what_cannot_be_updated_is_refused_by_name(ranks, tmp_path):
    static = {"activation_scheme": "static", "weight_block_size": None, "quant_method": "fp8"}
    override = {
        "json_model_override_args": json.dumps({"quantization_config": static}),
        "load_format": "dummy",
    }
    first = quantized.save(MODELS["dense"](0), tmp_path / "0", "fp8_block")
    ranks.run(rank.start, first, "hopper", override)
    with pytest.raises(AssertionError, match=r"SpecError: .*activation_scheme.*stale"):
        ranks.run(rank.join, "absent")

    ranks.run(rank.start, first, "blackwell", {})
    quantized.save(MODELS["dense"](1), first, "fp8_block")  # So the engine does not bear its layout out.
    with pytest.raises(AssertionError, match=r"LayoutError: SGLang cannot load .* does not hold"):
        ranks.run(rank.join, "absent")


def test_a_quantised_draft_is_kept_and_then_updated(tmp_path):
    def publish(model, seed, name):
        mtp = families.mtp_layer("deepseek_v3", seed, **quantized.LATENT)
        return quantized.quantize(families.publish(model, mtp, tmp_path / name), "fp8_block")

    trainer, first = MODELS["latent"](1), publish(MODELS["latent"](0), 2, "0")
    paths = with_plugin(first, "gpu_double", "holdings_probe")
    with weightsync.local(SPEC), serve(first, *MTP, PYTHONPATH=paths) as url:
        with Publisher(trainer) as publisher:
            assert Driver(publisher, [SGLangServer(url)]).sync().updated[url][0].verified == "memory"
        assert_holds(url, publish(trainer, 2, "1"))
        pushed = publish(trainer, 3, "2")
        assert cli.main(["push", pushed, "--sglang", url]) == 0
        assert_holds(url, pushed)


def test_a_server_answers_as_a_fresh_one(tmp_path):
    trainer, first = MODELS["moe"](1), quantized.save(MODELS["moe"](0), tmp_path / "0", "fp8_block")
    flags, paths = ("--tp-size", "2"), with_plugin(first, "gpu_double")
    with weightsync.local(SPEC), serve(first, *flags, PYTHONPATH=paths) as url:
        driver, before = Driver(Publisher(trainer), [SGLangServer(url)]), logprobs(url)
        for mode in "full", "delta":
            step(trainer, 0.01)
            assert {(each.mode, each.verified) for each in driver.sync().updated[url]} == {(mode, "memory")}
        after = logprobs(url)
        release(url)
        call(f"{url}/resume_memory_occupation", {})
        assert logprobs(url) == after != before
    with serve(quantized.save(trainer, tmp_path / "1", "fp8_block"), *flags, PYTHONPATH=paths) as fresh:
        assert logprobs(fresh) == after
