"""`weightsync push` of a saved adapter, against a live Publisher and PEFT's own logits."""

import copy
import itertools
import json
import warnings

import peft
import pytest
import torch

import weightsync
from harness import cluster, same
from lora_models import OPTIONS, adapt, base, logits, peft_loader
from weightsync._rank.threads import OneThread

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
MOE = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TYING = {"ensure_weight_tying": True}
CASES = {
    # Files do not show a base that was rewritten, or which name of a renamed module is meant.
    **{name: case for name, case in OPTIONS.items() if name not in ("pissa", "renamed_in_checkpoint")},
    "overlapping_patterns": ({}, {"alpha_pattern": {"q_proj|v_proj": 2, "v_proj": 32}}),
    "dora": ({}, {"use_dora": True}),
    "dora_embedding": ({}, {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}),
    "all_linear": ({}, {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
    "one_layer": ({}, {"layers_to_transform": [1], "lora_dropout": 0.1}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
    "nora": ({}, {"init_lora_weights": "nora"}),
    "mica": ({}, {"init_lora_weights": "mica"}),
    "tokens": ({}, {"trainable_token_indices": [1, 5]}),
    "lora_bias_alone": ({}, {"lora_bias": True}),
    "biases_and_copies": (BIASED, {"bias": "all", "modules_to_save": ["o_proj"]}),
    "square_conv1d": ({"kind": "gpt2", **TIED}, {"target_modules": ["attn.c_proj"]}),
    "experts": (MOE, EXPERTS),
    "expert_patterns": (
        MOE,
        EXPERTS | {"alpha_pattern": {"down_proj": 3}, "rank_pattern": {"gate_up_proj": 2}},
    ),
    "experts_by_module": (MOE, {"target_modules": "all-linear"}),
    "router": (MOE, {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 3}}),
    "tied_embedding_adapted": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied_head_adapted": (TIED, {"target_modules": ["lm_head"]}),
    "tied_both_adapted": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied_adapters": (TIED, {"target_modules": ["embed_tokens"], **TYING}),
    "tied_embedding_copied": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied_head_copied": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied_copies": (TIED, {"modules_to_save": ["embed_tokens"], **TYING}),
    "tied_adapted_and_copied": (TIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
}
ENGINES = {"peft": "Adapter", "loader": "Adapter", "merged": "Merged", "merged_untied": "Merged"}
# Where both must refuse. Everywhere else, both must give PEFT's logits.
REFUSED = {
    *itertools.product(["mica", "tokens"], ENGINES),
    *itertools.product(["dora", "dora_embedding", "lora_bias_alone", "router"], ["merged"]),
    *itertools.product(["experts", "expert_patterns", "experts_by_module"], ["merged"]),
    *(
        (case, "merged")
        for case in CASES
        if case.startswith("tied") and case not in ("tied_head", "tied_adapters", "tied_copies")
    ),
    ("tied_adapters", "peft"),
    # This loader does not map a trained bias to PEFT's name for it.
    *itertools.product(["all_biases", "own_biases", "biases_and_copies"], ["loader"]),
}
QUICK = {
    ("expert_patterns", "peft"),
    ("experts", "loader"),
    ("embedding", "loader"),
    ("conv1d_and_linear", "merged"),
    ("lora_bias", "merged"),
    ("tied_embedding_adapted", "merged"),
    ("tied_head_adapted", "merged_untied"),
    ("tied_embedding_copied", "peft"),
    ("tied_embedding_copied", "merged"),
}


@pytest.fixture(autouse=True)
def quiet_and_on_one_thread():
    with OneThread(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def trained(kind, options):
    model = adapt(base(**kind), **copy.deepcopy(options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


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
            cluster(lora={"mode": ENGINES[way]}),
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
