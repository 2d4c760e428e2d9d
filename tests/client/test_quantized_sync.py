"""Quantised engines with the rest of the product: groups, joiners, loaders, LoRA, offload and audits."""

import copy
import gc
import math
import random
import weakref

import pytest
import torch

import lora_models
from bench import recording
from bench.workload import Llama
from harness import nudge, poison, snapshot, together
from quantized_jobs import Sync, blank, floats, scattered
from quantized_references import FORMATS
from ranks import assert_same
from weightsync import CheckError, LayoutError, Shard
from weightsync._rank.quantized.quantizer import Quantizer

BLOCKS, INT4, NVFP4 = FORMATS["fp8 block"], FORMATS["int4"], FORMATS["nvfp4"]
SHAPES = {
    "model.embed_tokens.weight": (50, 160),
    "model.layers.0.mlp.gate_proj.weight": (200, 160),
    "model.layers.0.mlp.up_proj.weight": (200, 160),
    "model.layers.0.mlp.gate.weight": (4, 160),
    "model.norm.weight": (160,),
    "lm_head.weight": (50, 160),
}
UP = "model.layers.0.mlp.up_proj.weight"


def test_groups_in_two_formats_and_in_floats_share_one_publish():
    trainer = floats(0, SHAPES, torch.float32)
    wanted = {
        "fp8": lambda: BLOCKS.quantize(trainer),
        "nvfp4": lambda: NVFP4.quantize(trainer),
        "plain": lambda: {name: tensor.bfloat16() for name, tensor in trainer.items()},
    }
    engines = {group: blank(expected()) for group, expected in wanted.items()}
    with Sync(nodes=2, rollouts=[{"name": group} for group in wanted]) as sync:
        unquantised = {"lm_head.weight": trainer["lm_head.weight"]}
        sync.trainer(*scattered(random.Random(0), trainer, 2), unquantised)
        configs = {"fp8": BLOCKS.config, "nvfp4": NVFP4.config, "plain": None}
        ranks = [sync.engine(engines[group], group=group, quantization=configs[group])[0] for group in wanted]
        for mode in "full", "delta":
            sync.update(ranks)
            assert [report.mode for report in sync.reports] == [mode] * 3
            for group, expected in wanted.items():
                assert_same(engines[group], expected())
            trainer[UP][:, 5] *= 1.3


def test_a_step_that_moves_no_bf16_value_moves_nothing_and_the_trainer_is_not_written():
    trainer = {name: tensor.float() for name, tensor in floats(0, SHAPES).items()}
    with Sync() as sync:
        sync.trainer(trainer)
        ranks = sync.engine(blank(BLOCKS.quantize(trainer)), quantization=BLOCKS.config)
        sync.update(ranks)
        nudge(trainer, 1, share=1)
        before = snapshot(trainer)
        assert sync.update(ranks).mode == "none"
    assert_same(trainer, before)


@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_late_engine_is_served_after_the_trainer_has_moved(mode, monkeypatch):
    trainer = floats(0, SHAPES)
    first, late = (blank(INT4.quantize(trainer)) for _ in range(2))
    with Sync(nodes=2, transfer={"mode": mode}) as sync:
        publisher = sync.trainer(trainer)
        sync.update(sync.engine(first, quantization=INT4.config))
        memory = weakref.ref(trainer[UP].untyped_storage())
        trainer.update(snapshot(trainer))
        gc.collect()
        assert memory() is None
        # torch's second name for the CPU stands in for another device, to which the scales must follow.
        monkeypatch.setattr(
            Quantizer, "_devices_of", lambda self, _: [torch.device("cpu", 0)] * len(self._parts)
        )
        with publisher.serving():
            report = sync.engine(late, quantization=INT4.config)[0].update()
    assert (report.version, report.verified) == (1, "memory")
    assert_same(late, INT4.quantize(trainer))


def test_an_engine_in_a_new_format_gets_the_next_version_and_the_others_keep_their_deltas():
    trainer = floats(0, SHAPES)
    first, late = blank(BLOCKS.quantize(trainer)), blank(INT4.quantize(trainer))
    with Sync() as sync:
        sync.trainer(trainer)
        ranks = sync.engine(first, quantization=BLOCKS.config)
        sync.update(ranks)
        ranks += sync.engine(late, quantization=INT4.config)
        nudge(trainer, 1, 0.002)
        sync.update(ranks)
    assert [report.mode for report in sync.reports] == ["delta", "full"]
    assert_same(first, BLOCKS.quantize(trainer))
    assert_same(late, INT4.quantize(trainer))


@pytest.mark.parametrize("reference", [BLOCKS, NVFP4], ids=["fp8", "nvfp4"])
def test_what_the_trainer_holds_quantised_passes_through(reference):
    held, rest = reference.quantize(floats(1, {"frozen.weight": (140, 64)})), floats(0, SHAPES)
    engine = blank(expected := held | reference.quantize(rest))
    with Sync() as sync:
        sync.trainer(held | rest)
        sync.update(sync.engine(engine, quantization=reference.config))
    assert_same(engine, expected)


def test_an_excluded_weight_keeps_its_codes_and_its_scales():
    trainer = floats(0, SHAPES)
    engine = blank(expected := INT4.quantize(trainer))
    expected |= {name: tensor.clone() for name, tensor in engine.items() if name.startswith(UP)}
    with Sync(transfer={"exclude": [UP]}) as sync:
        sync.trainer(trainer)
        sync.update(sync.engine(engine, quantization=INT4.config))
    assert_same(engine, expected)


def test_an_engine_may_keep_scales_in_float32():
    trainer = floats(0, SHAPES)
    expected = {
        name: t.float() if name.endswith("_scale") else t for name, t in INT4.quantize(trainer).items()
    }
    with Sync() as sync:
        sync.trainer(trainer)
        sync.update(sync.engine(engine := blank(expected), quantization=INT4.config))
    assert_same(engine, expected)


def test_the_engines_tensors_say_which_of_two_like_groups_a_weight_is_in():
    rows, blocks = FORMATS["ct fp8 channel"], FORMATS["ct fp8 block"]
    groups = {
        "rest": blocks.config["config_groups"]["group_0"],
        "up": rows.config["config_groups"]["group_0"] | {"targets": ["re:(?!.*gate).*_proj$"]},
    }
    trainer = floats(0, SHAPES)
    expected = blocks.quantize(trainer) | rows.quantize({UP: trainer[UP]})
    with Sync() as sync:
        sync.trainer(trainer)
        sync.update(
            sync.engine(engine := blank(expected), quantization=rows.config | {"config_groups": groups})
        )
    assert_same(engine, expected)


@pytest.mark.parametrize("name", ["fp8 block", "fp8 tensor", "int4", "nvfp4"])
def test_a_loader_gets_the_quantised_checkpoint(name):
    trainer, loaded, reference = floats(0, SHAPES, torch.float32), {}, FORMATS[name]
    with Sync(nodes=2) as sync:
        sync.trainer(*scattered(random.Random(1), trainer, 2))
        options = {"load": loaded.update, "load_dtype": torch.bfloat16, "quantization": reference.config}
        ranks = sync.engine({}, **options)
        for _ in range(2):
            sync.update(ranks, "loader-input")
            assert_same(loaded, reference.quantize(trainer))
            trainer[UP][7] *= 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_engine_passes_its_audit_and_wakes_to_the_newest_version(nodes):
    trainer = floats(0, SHAPES)
    engine = NVFP4.quantize(trainer)
    with Sync(nodes=nodes, checker={"audit": "Startup"}) as sync:
        sync.trainer(trainer)
        ranks = sync.engine(engine, quantization=NVFP4.config)
        assert sync.update(ranks).audit.result == "passed"
        ranks[0].offload()
        poison(engine)
        nudge(trainer, 1)
        sync.update(ranks)
    assert_same(engine, NVFP4.quantize(trainer))


@pytest.mark.parametrize("name", ["fp8 small block", "int4"])
def test_swapped_weights_are_known_by_their_scales_before_a_write(name):
    trainer, reference = floats(0, SHAPES), FORMATS[name]
    gate = UP.replace("up", "gate")
    right = reference.quantize(trainer)
    swapped = reference.quantize(trainer | {UP: trainer[gate], gate: trainer[UP]})
    before = snapshot(swapped)
    nudge(trainer, 1)
    with Sync() as sync:
        sync.trainer(*scattered(random.Random(3), trainer, 2))
        (wrong,) = sync.engine(swapped, quantization=reference.config)
        sync.update(sync.engine(right, quantization=reference.config))
        with pytest.raises(CheckError, match=r"up_proj\S* in the memory of \S*gate_proj"):
            wrong.update()
    assert_same(swapped, before)


def test_an_audit_fails_an_engine_whose_checkpoint_had_another_rule():
    trainer = floats(0, SHAPES)
    with Sync(checker={"audit": "Startup"}) as sync:
        ranks = sync.engine(INT4.quantize(trainer), quantization=INT4.config)
        sync.trainer(trainer, scale_rule="amax/7").publish(step=0)
        with pytest.raises(CheckError, match=r"_proj\.weight_(packed|scale)"):
            ranks[0].update()


@pytest.mark.parametrize("mode", ["Merged", "Adapter"])
def test_lora_over_a_quantised_base(mode):
    """With NVFP4, merging into q_proj changes the global scale of k_proj, which has no adapter."""
    model, reference = lora_models.adapt(lora_models.base()), NVFP4
    frozen, merged, adapter = lora_models.base().state_dict(), blank(lora_models.base().state_dict()), {}
    engine = blank(reference.quantize(frozen))
    options = {"load": adapter.update} if mode == "Adapter" else {}
    with Sync(lora={"mode": mode}) as sync:
        sync.trainer(model)
        ranks = sync.engine(engine, quantization=reference.config, **options) + sync.engine(merged, **options)
        for _ in range(2):
            lora_models.perturb(model)
            sync.update(ranks, "loader-input" if options else "memory")
            assert_same(engine, reference.quantize(merged))
    wanted = frozen if adapter else copy.deepcopy(model).merge_and_unload().state_dict()
    torch.testing.assert_close(merged, dict(wanted))
    assert len(adapter) == (8 if mode == "Adapter" else 0)


@pytest.mark.parametrize(
    ("value", "cause"), [(math.nan, "a NaN"), (1e5, "a value that is infinite in float16")]
)
def test_what_is_not_finite_is_refused_before_the_commit(value, cause):
    trainer = floats(0, SHAPES, torch.float32)
    engine = blank(good := BLOCKS.quantize(trainer, torch.half))
    with Sync() as sync:
        sync.trainer(*scattered(random.Random(2), trainer, 2))
        ranks = sync.engine(engine, quantization=BLOCKS.config)
        sync.publish()
        trainer[UP][150, 3] = value
        errors = together(*(publisher.publish for publisher in sync.publishers))
        assert CheckError in map(type, errors)
        assert all(f"{UP} has {cause}" in str(error) for error in errors)
        assert ranks[0].update().version == 1
        assert_same(engine, good)
        trainer[UP][150, 3] = 1
        sync.update(ranks)
    assert_same(engine, BLOCKS.quantize(trainer, torch.half))


@pytest.mark.parametrize(
    ("shape", "change", "cause"),
    [
        ((8, 40), {}, "cannot hold its shape .*a multiple of 32"),
        ((2, 8, 64), {}, "only matrices"),
        ((8, 64), {"w_scale": torch.zeros(8, 1)}, "w_scale"),
        ((8, 64), {"input_scale": torch.zeros(1)}, "input_scale"),
    ],
)
def test_an_engine_that_does_not_fit_its_format_is_refused_before_a_write(shape, change, cause):
    engine = blank(INT4.quantize(floats(0, {"w": (8, 64)})) | change)
    before = snapshot(engine)
    with Sync() as sync:
        publisher, (subscriber,) = (
            sync.trainer(floats(0, {"w": shape})),
            sync.engine(engine, quantization=INT4.config),
        )
        together(publisher.publish)
        with pytest.raises(LayoutError, match=cause):
            subscriber.update()
    assert_same(engine, before)


def test_a_sharding_whose_exchange_would_not_fit_a_message_is_refused():
    rows, reference = 1 << 22, FORMATS["ct fp8 channel"]
    column = torch.ones(1, 1, dtype=torch.bfloat16).expand(rows, 1)
    with Sync() as sync:
        sync.engine({}, load=list, quantization=reference.config)
        sync.trainer(*([Shard("w.weight", column, (0, rank), (rows, 2))] for rank in range(2)))
        with pytest.raises(LayoutError, match="Cut the weights between blocks"):
            sync.publish()


def test_on_real_adamw_steps_a_block_fp8_delta_is_at_most_an_eighth_of_the_bf16_delta():
    """Of the weights that the format holds. The embedding and the head cost both engines the same."""
    torch.manual_seed(0)
    model = Llama(hidden=512, layers=1, vocabulary=256).build()
    optimizer, zipf = recording.adamw(model.parameters()), 1 / torch.arange(1, 257)

    def train(steps):
        for _ in range(steps):
            tokens = torch.multinomial(zipf, 64, replacement=True).view(2, 32)
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    trainer = {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}
    engine, plain = blank(BLOCKS.quantize(trainer)), blank(BLOCKS.quantize(trainer, kept=""))
    sent = torch.zeros(2)
    with Sync(nodes=2) as sync:
        train(40)  # AdamW's first steps are not typical of a run.
        sync.trainer(trainer)
        ranks = sync.engine(engine, quantization=BLOCKS.config) + sync.engine(plain)
        sync.update(ranks)
        for _ in range(10):
            train(1)
            sync.update(ranks)
            assert [report.mode for report in sync.reports] == ["delta", "delta"]
            sent += torch.tensor([report.wire_bytes for report in sync.reports])
    assert_same(engine, BLOCKS.quantize(trainer))
    print(f"block FP8 and bf16 deltas: {sent.tolist()} bytes")
    assert 8 * sent[0] <= sent[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_vectors_do_not_decide_the_float_type_and_a_rank_may_hold_only_those(dtype):
    trainer = floats(0, {"w": (8, 64), "norm": (4096,)}, torch.float32)
    expected = FORMATS["int4"].quantize({"w": trainer["w"]}, dtype)
    engine, norms = blank(expected), {"norm": torch.zeros(4096)}
    with Sync() as sync:
        sync.trainer(trainer)
        sync.update(sync.engine(engine | norms, norms | {}, quantization=FORMATS["int4"].config))
    assert_same(engine, expected)


def test_scales_that_pass_through_cannot_be_excluded_alone():
    saved = BLOCKS.quantize(floats(0, {"w": (8, 64)}))
    with Sync(transfer={"exclude": ["*scale*"]}) as sync:
        sync.engine(blank(saved), quantization=BLOCKS.config)
        with pytest.raises(LayoutError, match="needs w_scale_inv with the codes of w"):
            sync.trainer(saved).publish()


def test_a_loader_gets_convolutions_in_floats_and_a_format_that_selects_nothing_is_refused():
    trainer, given = floats(0, {"a.weight": (8, 64), "b.weight": (8, 4, 64), "c.weight": (8, 2, 2, 64)}), {}
    with Sync() as sync:
        publisher = sync.trainer(trainer)
        sync.update(sync.engine({}, load=given.update, quantization=BLOCKS.config), "loader-input")
        assert given.keys() - trainer.keys() == {"a.weight_scale_inv"}
        (idle,) = sync.engine({}, load=given.update, quantization=BLOCKS.config | {"ignored_layers": ["a"]})
        publisher.publish()
        with pytest.raises(LayoutError, match="selects none of the trainer's weights"):
            idle.update()
