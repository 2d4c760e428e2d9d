"""The trainer's choice of scales, and getting a quantised checkpoint's bits back from its floats."""

import random

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

from harness import bits, together
from quantized_jobs import Sync, blank, floats, scattered
from quantized_references import E2M1, E4M3, FORMATS, by_torchao_mx, dequantize, from_blocks, in_blocks
from ranks import assert_same
from weightsync import Publisher, SpecError

SHAPE = 160, 256


def named(outputs):
    return {"w" + suffix: tensor for suffix, tensor in outputs.items()}


def synced(weight, name, like, **options):
    engine = blank(named(like))
    with Sync() as sync:
        sync.trainer(*scattered(random.Random(name), {"w": weight}, 2), **options)
        sync.update(sync.engine(engine, quantization=FORMATS[name].config))
    return engine


def int4_training(weight):
    """The formula of INT4 fake quantisation in slime and Kimi K2, packed by compressed-tensors."""
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 7).clamp(min=1e-5)
    codes = (groups / scales[..., None]).round().clamp(-7, 7).flatten(1).to(torch.int8)
    shape = torch.tensor(weight.shape)
    return {"_packed": pack_to_int32(codes, 4), "_scale": scales.to(weight.dtype), "_shape": shape}


def clamped_fp8(least):
    """The formula of DeepGEMM's and verl's kernels, which need a GPU."""

    def outputs(weight):
        blocks = in_blocks(weight.float(), (128, 128))
        scales = blocks.abs().amax((2, 3)).clamp(min=least) / 448
        codes = from_blocks(blocks * (1 / scales)[..., None, None], weight.shape)
        return {"": codes.clamp(-448, 448).to(E4M3), "_scale_inv": scales}

    return outputs


def torchao_rows(weight):
    scales = _choose_scale_float8(weight, [1, weight.shape[1]])
    return {"": _quantize_affine_float8(weight, scales), "_scale": scales.bfloat16()}


def reference(name, dtype=torch.bfloat16):
    return lambda weight: FORMATS[name].outputs(weight.to(dtype), [weight.to(dtype)])


def nvfp4_in_float32(weight):
    """verl gives compressed-tensors float32 sizes."""
    return reference("nvfp4", torch.float32)(weight)


def mx(element, mode, codes=""):
    return lambda weight: by_torchao_mx({}, element, mode, codes).outputs(weight, ())


def floor_in_blocks(weight):
    """torchao, given each block of 32 x 32 as a row."""
    blocks = in_blocks(weight, (32, 32))
    exponents, codes = to_mx(blocks.flatten(2).contiguous(), E4M3, 1024)
    scales = exponents.view(blocks.shape[:2]).float()
    return {"": from_blocks(codes.view(blocks.shape), weight.shape), "_scale_inv": scales}


def gpt_oss_floor(weight):
    made = mx(E2M1, "FLOOR")(weight.T)
    return {"_blocks": made[""].unflatten(1, (-1, 16)), "_scales": made["_scale"]}


# These give the same values back, and not all the bits.
ROUNDING_UP = "ue8m0", "mxfp8 round up", "mxfp4 round up"
# A format, a rule, what quantises by that rule, and the block.
CASES = {
    "transformers": ("fp8 block", None, reference("fp8 block"), (128, 128)),
    "deepseek": ("fp8 block", "deepseek", clamped_fp8(1e-4), (128, 128)),
    "verl fp8": ("fp8 block", "verl", clamped_fp8(1e-10), (128, 128)),
    "ue8m0": ("fp8 ue8m0", None, reference("fp8 ue8m0"), (32, 32)),
    "ue8m0 floor": ("fp8 ue8m0", "floor", floor_in_blocks, (32, 32)),
    "channel": ("ct fp8 channel", None, reference("ct fp8 channel"), (1, 0)),
    "torchao rows": ("ct fp8 channel", "torchao", torchao_rows, (1, 0)),
    "int4": ("int4", "amax/7", int4_training, (1, 32)),
    "mxfp8 floor": ("ct mxfp8", "floor", mx(E4M3, "FLOOR"), (1, 32)),
    "mxfp8 even": ("ct mxfp8", "even", mx(E4M3, "EVEN"), (1, 32)),
    "mxfp8 round up": ("ct mxfp8", "round_up", mx(E4M3, "RCEIL"), (1, 32)),
    "mxfp4 floor": ("mxfp4", "floor", mx(E2M1, "FLOOR", "_packed"), (1, 32)),
    "mxfp4 even": ("mxfp4", "even", mx(E2M1, "EVEN", "_packed"), (1, 32)),
    "mxfp4 round up": ("mxfp4", "round_up", mx(E2M1, "RCEIL", "_packed"), (1, 32)),
    "mxfp4 of compressed-tensors": ("mxfp4", "even", reference("mxfp4"), (1, 32)),
    "gpt-oss": ("gpt-oss", "floor", gpt_oss_floor, (1, 32)),
    "verl nvfp4": ("nvfp4", "verl", nvfp4_in_float32, (1, 16)),
    "torchao nvfp4": ("modelopt nvfp4", None, reference("modelopt nvfp4"), (1, 16)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_gives_its_namesakes_bits_and_gives_them_back_from_their_floats(case):
    name, rule, quantize, block = CASES[case]
    weight = floats(1, {"w": SHAPE})["w"]
    weight[:128, :128] = 0
    checkpoint = quantize(weight)
    engine = blank(named(checkpoint))
    with Sync() as sync:
        sync.trainer(*scattered(random.Random(case), {"w": weight}, 2), scale_rule=rule)
        ranks = sync.engine(engine, quantization=FORMATS[name].config)
        sync.update(ranks)
        assert_same(engine, named(checkpoint))
        values = dequantize(checkpoint, block)
        assert not torch.equal(values, weight)
        weight.copy_(values)
        sync.update(ranks)
    if case not in ROUNDING_UP:
        assert_same(engine, named(checkpoint))
    else:  # A block whose largest code is half the limit gets half the scale, and codes twice as large.
        again = {suffix: engine["w" + suffix] for suffix in checkpoint}
        assert torch.equal(bits(dequantize(again, block)), bits(values))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_checkpoints_float_type_decides_the_bits(dtype):
    trainer = floats(2, {"w": SHAPE}, torch.float32)
    trainer["w"][:32, :32] = 0
    names = "fp8 ue8m0", "ct fp8 channel", "ct mxfp8", "int4", "mxfp4", "nvfp4"
    expected = [FORMATS[name].quantize(trainer, dtype) for name in names]
    engines = [blank(each) for each in expected]
    with Sync() as sync:
        sync.trainer(trainer)
        configs = [FORMATS[name].config | {"dtype": dtype} for name in names]
        sync.update([sync.engine(e, quantization=c)[0] for e, c in zip(engines, configs, strict=True)])
    for engine, each in zip(engines, expected, strict=True):
        assert_same(engine, each)


def test_a_function_a_mapping_and_the_environment_choose_a_rule(monkeypatch):
    weight = floats(3, {"w": SHAPE})["w"]
    floor = mx(E2M1, "FLOOR", "_packed")(weight)

    def power_below(amax):
        return 2 ** (amax.log2().floor() - 2)

    monkeypatch.setenv("WEIGHTSYNC_SCALE_RULE", "int4=amax/7, mxfp4=round_up")
    assert_same(synced(weight, "mxfp4", floor, scale_rule={"mxfp4": power_below}), named(floor))
    assert_same(synced(weight, "int4", int4_training(weight)), named(int4_training(weight)))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("nearest", "'nearest'. The rules are transformers, "),
        (7, "has 7. The rules are"),
        ({"int8": "floor"}, "the key 'int8'. The formats are fp8, "),
        ({"int4": "floor"}, "no rule for INT4. Choose one of compressed-tensors, amax/7\\."),
    ],
)
def test_an_unknown_rule_is_refused_before_joining(rule, cause):
    with pytest.raises(SpecError, match=cause):
        Publisher({"w": torch.ones(1)}, scale_rule=rule)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda amax: amax / 6, "A scale of MXFP4 must be a power of two"),
        (lambda amax: 1.0, "must return a tensor of the shape"),
    ],
)
def test_a_rule_that_does_not_fit_the_format_fails_the_publish(rule, cause):
    weight = floats(3, {"w": SHAPE})["w"]
    with Sync() as sync:
        sync.engine(blank(named(reference("mxfp4")(weight))), quantization=FORMATS["mxfp4"].config)
        with pytest.raises(SpecError, match=cause):
            sync.trainer({"w": weight}, scale_rule=rule).publish()


def test_a_named_rule_leaves_other_formats_their_own():
    weight = floats(3, {"w": SHAPE})["w"]
    expected = reference("mxfp4")(weight)
    assert_same(synced(weight, "mxfp4", expected, scale_rule="amax/7"), named(expected))


def test_ranks_with_different_rules_are_refused():
    trainer = floats(3, {"w": SHAPE})
    with Sync() as sync:
        sync.engine(blank(FORMATS["int4"].quantize(trainer)), quantization=FORMATS["int4"].config)
        publishers = [
            sync.enter_context(Publisher(shards, rank=rank, world_size=2, scale_rule=[None, "amax/7"][rank]))
            for rank, shards in enumerate(scattered(random.Random(0), trainer, 2))
        ]
        for error in together(*(publisher.publish for publisher in publishers)):
            assert "Give all the trainer's ranks the same scale_rule" in str(error)
