"""`weightsync push` of a saved adapter, against a live Publisher and PEFT's own logits."""

import copy
import itertools
import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file

import weightsync
from harness import cluster, same
from lora_models import EXPERTS, GPT_OSS, MOE, OPTIONS, adapt, base, logits, peft_loader, perturb
from weightsync._rank.threads import OneThread

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
SQUARE = MOE | {"moe_intermediate_size": 32}
# Both of its layers have the same attention weights.
ZAMBA = TIED | {
    "kind": "zamba2",
    "layers_block_type": ["hybrid"] * 2,
    "use_mamba_kernels": False,
    "chunk_size": 8,
}
TYING = {"ensure_weight_tying": True}
CASES = {
    # Files do not show a base that was rewritten.
    **{name: case for name, case in OPTIONS.items() if name != "pissa"},
    "overlapping_patterns": ({}, {"alpha_pattern": {"q_proj|v_proj": 2, "v_proj": 32}}),
    "all_linear": ({}, {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
    "one_layer": ({}, {"layers_to_transform": [1], "lora_dropout": 0.1}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
    "nora": ({}, {"init_lora_weights": "nora"}),
    "mica": ({}, {"init_lora_weights": "mica"}),
    "tokens": ({}, {"trainable_token_indices": [1, 5]}),
    "lora_bias_alone": ({}, {"lora_bias": True}),
    "biases_and_copies": (BIASED, {"bias": "all", "modules_to_save": ["o_proj"]}),
    "square_conv1d": ({"kind": "gpt2", **TIED}, {"target_modules": ["attn.c_proj"]}),
    "expert_patterns": (
        MOE,
        EXPERTS | {"alpha_pattern": {"down_proj": 3}, "rank_pattern": {"gate_up_proj": 2}},
    ),
    "experts_by_module": (MOE, {"target_modules": "all-linear"}),
    "experts_copied": (MOE, {"modules_to_save": ["experts"]}),
    "one_square_stack": (SQUARE, {"target_parameters": ["experts.down_proj"]}),
    "one_square_transposed_stack": (
        GPT_OSS | {"intermediate_size": 32},
        {"target_parameters": ["experts.down_proj"]},
    ),
    "router": (MOE, {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 3}}),
    "tied_embedding_adapted": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied_head_adapted": (TIED, {"target_modules": ["lm_head"]}),
    "tied_both_adapted": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied_adapters": (TIED, {"target_modules": ["embed_tokens"], **TYING}),
    "tied_embedding_copied": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied_head_copied": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied_copies": (TIED, {"modules_to_save": ["embed_tokens"], **TYING}),
    "tied_to_another_name": ({"kind": "biogpt", **TIED}, {"target_modules": ["embed_tokens"]}),
    "tied_layers": (ZAMBA, {"target_modules": ["q_proj"]}),
    "tied_layer": (ZAMBA, {"target_modules": ["q_proj"], "layers_to_transform": [0]}),
    "tied_adapted_and_copied": (TIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
}
ENGINES = {"peft": "Adapter", "loader": "Adapter", "merged": "Merged", "merged_untied": "Merged"}
# Where both must refuse. Everywhere else, both must give PEFT's logits.
REFUSED = {
    *itertools.product(["mica", "tokens"], ENGINES),
    ("lora_bias_alone", "merged"),
    *(
        (case, "merged")
        for case in CASES
        if case.startswith("tied") and case not in ("tied_head", "tied_adapters", "tied_copies")
    ),
    # This loader does not map a trained bias to PEFT's name for it.
    *itertools.product(["all_biases", "own_biases", "biases_and_copies"], ["loader"]),
}
# The head's factors are views of the embedding's, which a file cannot show.
EXCLUDED = {("tied_adapters", "peft"): ["lm_head.lora_*"]}
QUICK = {
    ("expert_patterns", "peft"),
    ("experts", "loader"),
    ("embedding", "loader"),
    ("conv1d_and_linear", "merged"),
    ("lora_bias", "merged"),
    ("dora_embedding", "merged"),
    ("expert_patterns", "merged"),
    ("one_square_transposed_stack", "merged"),
    ("tied_embedding_adapted", "merged"),
    ("tied_head_adapted", "merged_untied"),
    ("tied_to_another_name", "merged_untied"),
    ("tied_embedding_copied", "peft"),
    ("tied_embedding_copied", "merged"),
}


@pytest.fixture(autouse=True)
def quiet_and_on_one_thread():
    with OneThread(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def trained(kind, options):
    return perturb(adapt(base(**kind), **copy.deepcopy(options)))


def serve(case, way, publish):
    """The engine's logits and what its loader was given, or None if anything refuses."""
    kind, options = CASES[case]
    kind = kind | {"tie_word_embeddings": False} if way == "merged_untied" else kind
    engine, given = base(**kind, seed=0 if way == "loader" else 5), {}
    if ENGINES[way] == "Adapter":
        engine = adapt(engine, **copy.deepcopy(options) | ({"lora_alpha": 1} if way == "peft" else {}))

    def load(weights):
        given.update(weights)
        return peft_loader(engine)(given.items())

    try:
        with (
            cluster(lora={"mode": ENGINES[way]}, transfer={"exclude": EXCLUDED.get((case, way), [])}),
            weightsync.Subscriber({}, load=load)
            if way == "loader"
            else weightsync.Subscriber(engine) as served,
        ):
            if not publish(served):
                return None
    except weightsync.LayoutError as error:
        print(error)
        return None
    return logits(engine), given


@pytest.mark.parametrize(
    ("case", "way"),
    [
        pytest.param(case, way, marks=() if (case, way) in QUICK else pytest.mark.long)
        for case, way in itertools.product(CASES, ENGINES)
        if way != "merged_untied" or case.startswith("tied")
        # A loader gets whole modules as the base's files have them, and PEFT's wants the experts fused.
        if (case, way) != ("experts_copied", "loader")
    ],
)
def test_push_gives_what_a_live_publisher_gives(case, way, command, tmp_path):
    trainer = trained(*CASES[case])
    base(**CASES[case][0]).save_pretrained(tmp_path / "base")
    trainer.save_pretrained(tmp_path / "adapter")

    def live(served):
        with weightsync.Publisher(trainer) as publisher:
            publisher.publish(will_serve=True)
            with publisher.serving():
                return served.update(1)

    def push(served):
        code, _, errors = command("push", tmp_path / "adapter", "--base", tmp_path / "base", "--no-wait")
        assert code in (0, 2), errors
        assert code == 0 or (case, way) in REFUSED, errors
        return code == 0 and served.update(1)

    results = serve(case, way, live), serve(case, way, push)
    if (case, way) in REFUSED:
        assert results == (None, None)
        return
    for result in results:
        torch.testing.assert_close(result[0], logits(trainer), rtol=0, atol=1e-4)
    assert torch.equal(results[0][0], results[1][0])
    assert same(results[0][1], results[1][1])


def save(model, folder, *, fused):
    model.save_pretrained(folder, save_original_format=not fused)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("fused", [False, True], ids=["separate_to_fused", "fused_to_separate"])
@pytest.mark.parametrize(
    "case", ["experts", pytest.param("experts_copied", marks=pytest.mark.long), "one_square_stack"]
)
def test_the_engine_may_cut_the_experts_otherwise_than_the_bases_files(case, fused, command, tmp_path):
    trainer = trained(*CASES[case])
    files = save(base(**CASES[case][0]), tmp_path / "base", fused=fused)
    trainer.save_pretrained(tmp_path / "adapter")
    expected = save(trainer.merge_and_unload(), tmp_path / "merged", fused=not fused)
    assert files.keys() != expected.keys()
    engine = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with cluster(lora={"mode": "Merged"}), weightsync.Subscriber(engine) as served:
        code, _, errors = command("push", tmp_path / "adapter", "--base", tmp_path / "base", "--no-wait")
        assert code == 0, errors
        served.update(1)
    torch.testing.assert_close(engine, expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("case", "fused", "refusal"),
    [
        ("tied_head", True, None),
        ("interleaved_experts", True, None),
        ("one_square_stack", True, "in several ways"),
        ("experts", False, "which the base's files do not have"),
    ],
)
def test_a_model_that_transformers_does_not_know_is_merged_if_shapes_tell_how(
    case, fused, refusal, command, tmp_path
):
    trainer, engine = trained(*CASES[case]), base(**CASES[case][0], seed=5)
    save(base(**CASES[case][0]), tmp_path / "base", fused=fused)
    trainer.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "base" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "made_up"}))
    with cluster(lora={"mode": "Merged"}), weightsync.Subscriber(engine) as served:
        code, _, errors = command("push", tmp_path / "adapter", "--base", tmp_path / "base", "--no-wait")
        if refusal:
            assert (code, refusal in errors) == (2, True), errors
            return
        assert code == 0, errors
        served.update(1)
    torch.testing.assert_close(logits(engine), logits(trainer), rtol=0, atol=1e-4)


def test_patterns_that_an_older_peft_has_sorted_are_refused(command, tmp_path):
    trainer = trained({}, {"alpha_pattern": {"v_proj": 2, ".*_proj": 32}})
    base().save_pretrained(tmp_path / "base")
    trainer.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peft_version": "0.18.0"}, sort_keys=True))
    reloaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert not torch.allclose(logits(reloaded), logits(trainer), atol=1e-2)
    code, _, errors = command("plan", tmp_path / "adapter", "--base", tmp_path / "base")
    assert (code, "several of alpha_pattern match" in errors) == (2, True)
