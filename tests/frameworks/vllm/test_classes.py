"""vLLM's official wheel cannot generate without a GPU. Its models, loaders and groups are real here."""

import gpu_kernels
import pytest
from workers import check, set_reload_mode, sleep_and_wake, start, stop, update

import families
import quantized_checkpoints as quantized
import weightsync
from ranks import Group
from rigs import SPEC, build, save, step
from weightsync import Publisher


def hooked_in_the_core(_):
    from vllm.v1.engine.core import EngineCore

    from vllm import plugins

    plugins.load_general_plugins()
    return hasattr(EngineCore.collective_rpc, "_weightsync_hook")


def test_the_hooks_attach_to_the_engine_core(ranks):
    assert ranks.run(hooked_in_the_core) == [True, True]


@pytest.fixture(scope="module")
def ranks():
    with Group(2) as group:
        yield group


CASES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "expert_parallel": ("qwen3_moe", {"enable_expert_parallel": True}),
    "pipeline": ("qwen3", {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}),
    "dummy_weights": ("llama", {"load_format": "dummy"}),
    "loader": ("qwen3", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_hold_what_their_own_loader_gives(case, ranks, tmp_path):
    (kind, options), proof = CASES[case], "loader-input" if case == "loader" else "memory"
    trainer = build(kind, 1)
    with weightsync.local(SPEC, nodes=2) as cluster:
        ranks.run(
            start, save(build(kind, 0), tmp_path / "0"), options, cluster.agents[1].socket, case == "loader"
        )
        publisher = Publisher(trainer)
        for version, mode in (1, "full"), (2, "delta"):
            step(trainer)
            publisher.publish()
            reports = ranks.run(update)
            assert [(r["version"], r["mode"], r["verified"]) for r in reports] == [(version, mode, proof)] * 2
            ranks.run(check, folder := save(trainer, tmp_path / str(version)))
        ranks.run(sleep_and_wake)
        ranks.run(check, folder)
        ranks.run(stop)


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
FAMILY_CASES = {
    "deepseek_v3": ("deepseek_v3", MTP),
    "deepseek_v3_with_no_draft": ("deepseek_v3", {"enable_expert_parallel": True}),
    "deepseek_v3_through_the_loader": ("deepseek_v3", MTP),
    "deepseek_v3_on_dummy_weights": ("deepseek_v3", {"load_format": "dummy"}),
    "glm4_moe": ("glm4_moe", MTP),
    "qwen3_5": ("qwen3_5", MTP),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss_through_the_loader": ("gpt_oss", {}),
    "gpt_oss_through_the_layerwise_loader": ("gpt_oss", {}),
    "qwen3_5_through_the_loader": ("qwen3_5", {}),
    "qwen3_5_through_the_layerwise_loader": ("qwen3_5", MTP),
    "gemma3": ("gemma3", {}),
}


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_a_family_and_its_draft_hold_what_their_own_loader_gives(case, ranks, tmp_path):
    (family, options), forced = FAMILY_CASES[case], "loader" in case
    trainer, mtp = families.build(family, 1), families.mtp_layer(family, 2)
    first = families.publish(families.build(family, 0), mtp, tmp_path / "0")
    expected = "loader-input" if forced else "memory"
    with weightsync.local(SPEC, nodes=2) as cluster:
        ranks.run(set_reload_mode, "layerwise" if "layerwise" in case else "auto")
        ranks.run(start, first, options, cluster.agents[1].socket, forced)
        with Publisher(trainer) as publisher:
            for version, mode in (1, "full"), (2, "delta"):
                step(trainer)
                publisher.publish()
                assert [(r["mode"], r["verified"]) for r in ranks.run(update)] == [(mode, expected)] * 2
                ranks.run(check, folder := families.publish(trainer, mtp, tmp_path / str(version)))
            ranks.run(sleep_and_wake)
            ranks.run(check, folder)
        if mtp:
            mtp = families.mtp_layer(family, 3)
            with Publisher(families.saved(trainer) | mtp) as publisher:
                publisher.publish()
                ranks.run(update)
                ranks.run(check, folder := families.publish(trainer, mtp, tmp_path / "3"))
                ranks.run(sleep_and_wake)
                ranks.run(check, folder)
        if family == "qwen3_5":
            cluster.configure({"default": families.WITHOUT_TOWER})
            with Publisher(families.step_text_only(trainer, folder)) as publisher:
                publisher.publish()
                ranks.run(update)
                ranks.run(sleep_and_wake)
                ranks.run(check, families.publish(trainer, mtp, tmp_path / "4"))
        ranks.run(stop)


# By name: the model, its format, the kernels that vLLM is made to choose, and options.
QUANTIZED_CASES = {
    "fp8_block": ("qwen3", "fp8_block", "hopper", {}),
    "fp8_block_experts": ("qwen3_moe", "fp8_block", "hopper", {"enable_expert_parallel": True}),
    "fp8_block_ue8m0_on_dummy_weights": ("qwen3_moe", "fp8_block_ue8m0", "hopper", {"load_format": "dummy"}),
    "fp8_block_latent": ("deepseek_v3", "fp8_block", "hopper", MTP),
    "fp8_channel": ("qwen3_moe", "fp8_channel", "hopper", {}),
    "marlin_fp8_block": ("qwen3_moe", "fp8_block", "marlin", {}),
    "marlin_mxfp8": ("qwen3_moe", "mxfp8", "marlin", {}),
    "marlin_int4": ("qwen3", "int4", "marlin", {}),
    "marlin_int4_experts": ("qwen3_moe", "int4", "marlin", {}),
    "marlin_mxfp4": ("qwen3_moe", "mxfp4", "marlin", {}),
    "marlin_nvfp4": ("qwen3", "nvfp4", "marlin", {}),
    "marlin_nvfp4_experts_on_dummy_weights": ("qwen3_moe", "nvfp4", "marlin", {"load_format": "dummy"}),
    "marlin_gpt_oss": ("gpt_oss", "gpt_oss", "marlin", {}),
}


@pytest.mark.parametrize("case", QUANTIZED_CASES)
def test_a_quantised_model_holds_what_the_newly_quantised_checkpoint_gives(case, ranks, tmp_path):
    family, kind, kernels, options = QUANTIZED_CASES[case]
    sizes = {"qwen3": quantized.SIZES, "qwen3_moe": quantized.EXPERTS, "deepseek_v3": quantized.LATENT}.get(
        family, {}
    )
    make = build if family.startswith("qwen3") else families.build
    mtp = families.mtp_layer(family, 2, **sizes) if "speculative_config" in options else {}
    options = options | {"moe_backend": gpu_kernels.EXPERTS[kernels]}

    def saved(model, version):
        folder = (
            save(model, tmp_path / version)
            if make is build
            else families.publish(model, mtp, tmp_path / version)
        )
        return quantized.quantize(folder, kind)

    trainer = make(family, 1, **sizes)
    with weightsync.local(SPEC, nodes=2) as cluster, Publisher(trainer) as publisher:
        ranks.run(set_reload_mode, "auto")
        ranks.run(gpu_kernels.choose, kernels)
        try:
            ranks.run(start, saved(make(family, 0, **sizes), "0"), options, cluster.agents[1].socket, False)
            for version, mode in (1, "full"), (2, "delta"):
                step(trainer)
                publisher.publish()
                tiers, proof = (
                    ({"in_place"}, "memory")
                    if kernels == "hopper"
                    else ({"in_place", "sliced"}, "loader-input")
                )
                reports = ranks.run(update)
                assert [(r["mode"], r["verified"], set(r["tiers"])) for r in reports] == [
                    (mode, proof, tiers)
                ] * 2, reports[0]["tiers"]
                ranks.run(check, folder := saved(trainer, str(version)))
            ranks.run(sleep_and_wake)
            ranks.run(check, folder)
            ranks.run(stop)
        finally:
            ranks.run(gpu_kernels.undo)
