"""What travels beside an adapter's tensors, and the watch on the frozen base. No agent takes part."""

import json
import random

import peft
import pytest
import torch

import weightsync
from lora_models import OPTIONS, adapt, base, logits
from weightsync._rank.lora import adapter, merged, scales
from weightsync._rank.views import Resolver


def look(source):
    return Resolver(source, writable=False, may_be_empty=True).resolve()


def layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


def scalings(model):
    return [(layer.r["default"], layer.scaling["default"]) for layer in layers(model)]


def halve(chosen):
    return lambda model: [layer.scale_layer(0.5) for layer in layers(model)[chosen]]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        (OPTIONS["patterns"][1], halve(slice(0))),
        (OPTIONS["patterns"][1], halve(slice(None))),
        ({"use_rslora": True, "r": 3}, halve(slice(1, 2))),
        # Sorted, as in PEFT's files, the second pattern would win.
        (
            {"alpha_pattern": {"q_proj": 2, ".*_proj": 32}, "rank_pattern": {"v_proj": 2, ".*": 6}},
            halve(slice(0)),
        ),
        ({"init_lora_weights": "olora"}, halve(slice(0))),
    ],
    ids=["patterns", "all_rescaled", "one_rescaled", "ambiguous", "rewritten_base"],
)
def test_the_config_rebuilds_the_live_scaling(options, change, tmp_path):
    model = adapt(base(), **options)
    change(model)
    config = adapter.apply(adapter.describe(look(model)), look(base()))
    (tmp_path / "adapter_config.json").write_text(json.dumps(config, sort_keys=True))

    rebuilt = peft.get_peft_model(base(), peft.LoraConfig.from_pretrained(tmp_path))
    assert scalings(rebuilt) == [(rank, pytest.approx(scale)) for rank, scale in scalings(model)]
    assert torch.equal(logits(rebuilt), logits(base()))


def test_an_engine_adopts_the_scaling_and_leaves_a_shared_config_alone():
    trainer, engine = adapt(base(), use_rslora=True, alpha_pattern={"v_proj": 3}), adapt(base(), lora_alpha=1)
    shared = engine.peft_config["default"]
    adapter.apply(adapter.describe(look(trainer)), look(engine))

    assert scalings(engine) == scalings(trainer)
    for layer in layers(engine):
        layer.set_scale("default", 1)
    assert scalings(engine) == scalings(trainer)
    assert (engine.peft_config["default"].lora_alpha, shared.lora_alpha) == (8, 1)


def test_the_table_of_30_000_scalings_is_short_and_exact():
    names = {
        f"model.layers.{block}.mlp.experts.{expert}.{kind}": 2.0 if block < 20 or kind == "up" else 0.5
        for block in range(40)
        for expert in range(250)
        for kind in ("up", "gate", "down")
    }
    names |= dict.fromkeys(random.Random(0).sample(sorted(names), 5), 7.0)
    table = scales.tabulate(names)
    assert len(json.dumps(table)) < 4000
    assert {name: scales.look_up(table, name) for name in names} == names


def test_a_source_without_peft_layers_has_no_description():
    assert adapter.describe(look(adapt(base()).state_dict())) == b""
    assert adapter.apply(b"", look(adapt(base()))) is None


def after(change):
    model = adapt(base())
    change(model)
    return model


def activate_two(model):
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "other"])


UNUSABLE = [
    (lambda: after(lambda model: model.merge_adapter()), "is merged into the base of .*q_proj"),
    (lambda: after(lambda model: model.base_model.disable_adapter_layers()), "is disabled"),
    (lambda: after(activate_two), r"\['default', 'other'\]"),
    (lambda: adapt(base(), trainable_token_indices=[1]), "sets trainable_token_indices"),
    (lambda: adapt(base(), layer_replication=[(0, 2), (1, 2)]), "sets layer_replication"),
    (lambda: adapt(base(), alora_invocation_tokens=[1]), "sets alora_invocation_tokens"),
    (lambda: adapt(base(), init_lora_weights="mica"), "q_proj uses MiCA"),
    (lambda: peft.get_peft_model(base(), peft.IA3Config()), "of type IA3"),
]


@pytest.mark.parametrize(("build", "message"), UNUSABLE)
def test_an_unusable_adapter_is_refused_on_either_side(build, message):
    views = look(build())
    for prepare in adapter.describe, merged.prepare:
        with pytest.raises(weightsync.LayoutError, match=f"trainer's .*{message}"):
            prepare(views)
    with pytest.raises(weightsync.LayoutError, match=f"engine's .*{message}"):
        adapter.apply(adapter.describe(look(adapt(base()))), views)


@pytest.mark.parametrize(
    ("trainer", "engine", "message"),
    [
        ({"use_dora": True}, lambda: adapt(base()), "use_dora=True"),
        ({}, lambda: adapt(base(), target_modules=["k_proj"]), "engine adapts .*k_proj"),
        ({"alpha_pattern": {"q_proj": 1}}, lambda: adapt(base(num_hidden_layers=3)), "adapts 6 layers"),
        ({"init_lora_weights": "pissa"}, dict, "does not fit the checkpoint"),
    ],
)
def test_an_engine_that_would_compute_something_else_is_refused(trainer, engine, message):
    with pytest.raises(weightsync.LayoutError, match=message):
        adapter.apply(adapter.describe(look(adapt(base(), **trainer))), look(engine()))


def test_a_malformed_description_changes_nothing():
    engine = adapt(base(), lora_alpha=1)
    good, before = json.loads(adapter.describe(look(adapt(base())))), scalings(engine)
    changes = [{"format": 2}, {"scales": []}, {"config": {}}, {"config": 1}, {"layers": "4"}, {"more": 1}]
    changes += [{"scales": dict.fromkeys(good["scales"], bad)} for bad in ("2", float("nan"), 10**400, None)]
    for data in b"\xff", b"[]", b"{}", b"[" * 100_000, *(json.dumps(good | c).encode() for c in changes):
        with pytest.raises(weightsync.LayoutError, match="cannot be read"):
            adapter.apply(data, look(engine))
    assert scalings(engine) == before


def head(model):
    return model.base_model.model.lm_head
