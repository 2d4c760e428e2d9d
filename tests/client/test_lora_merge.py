"""The merged values of boxes, against PEFT's own merge. No agent takes part."""

import copy
import gc
import itertools
import math
import random
import weakref

import peft
import pytest
import torch
from torch import nn
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import weightsync
from harness import bits
from lora_models import OPTIONS, adapt, base, frozen, perturb, train
from ranks import assert_same, slices
from weightsync._rank.lora import merged
from weightsync._rank.lora.placement import locate
from weightsync._rank.lora.term import Merge, Term
from weightsync._rank.sources.flat_slice import FlatSlice
from weightsync._rank.sources.parts import Part
from weightsync._rank.views import Resolver


def look(source):
    return Resolver(source, writable=False).resolve()


def on_box(formula):
    return lambda box, offset: formula.evaluate(lambda *_: box, offset, tuple(box.shape))


def assert_merges_as_peft(model):
    views, before = look(model), frozen(model)
    theirs = look(copy.deepcopy(model).merge_and_unload())
    expected = {info[:5]: tensor for info, tensor in zip(theirs.infos, theirs.tensors, strict=True)}
    merges = {number: on_box(formula) for number, formula in merged.prepare(views).items()}
    moved = False
    for number, merge in merges.items():
        info, tensor = views.infos[number], views.tensors[number]
        result = merge(tensor, (0,) * tensor.ndim)
        moved |= not torch.equal(result, tensor)
        torch.testing.assert_close(result, expected[info[:5]], rtol=3e-7, atol=2e-7)
        corner = tuple(size // 3 for size in tensor.shape)
        box = tuple(slice(at, None) for at in corner)
        assert torch.equal(merge(tensor[box], corner), result[box]), info.name
    assert moved
    assert_same(frozen(model), before)
    return {views.infos[number].name for number in merges}


@pytest.mark.parametrize("case", OPTIONS)
def test_options(case):
    model = adapt(base(**OPTIONS[case][0]), **OPTIONS[case][1])
    train(model, 2)
    assert_merges_as_peft(model)


@pytest.mark.parametrize(
    ("saved", "operation"),
    [
        (["top.weight", "bottom.weight"], loading.Concatenate(dim=0)),
        (["left.weight", "right.weight"], loading.Concatenate(dim=1)),
        (["turned.weight"], loading.Transpose(0, 1)),
        (["rows.*.weight"], loading.MergeModulelist(dim=0)),
    ],
    ids=["rows", "columns", "transposed", "one_axis"],
)
def test_a_frozen_base_that_the_checkpoint_cuts_up(saved, operation, monkeypatch):
    converter = loading.WeightConverter(saved, "q_proj.weight", operations=[operation])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: [converter])
    names = assert_merges_as_peft(adapt(base(), target_modules=["q_proj"], init_lora_weights=False))
    assert not any("q_proj" in name for name in names)


def one_layer(rows, columns, rank, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.ModuleDict({"proj": nn.Linear(columns, rows, bias=False, dtype=dtype)})
    return adapt(model, r=rank, target_modules=["proj"], **{"init_lora_weights": False, **options})


def merge_of(model):
    views = look(model)
    ((number, merge),) = merged.prepare(views).items()
    return views.tensors[number], on_box(merge)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rank", "diverged"), [(1, False), (32, False), (300, False), (5, True)])
def test_every_box_has_the_same_bits(dtype, rank, diverged):
    model = one_layer(290, 1100, rank, dtype, lora_alpha=7)
    a, b = model.proj.lora_A["default"].weight.data, model.proj.lora_B["default"].weight.data
    a.mul_(torch.randn_like(a).mul(3).exp())  # so that the order of an inexact sum would show
    if diverged:
        a[0, 3], b[5, 1], b[100, 0] = math.inf, math.nan, -math.inf
    weight, merge = merge_of(model)
    whole = merge(weight, (0, 0))
    for row, column, height, width in itertools.product([0, 5, 127], [0, 3, 511], [1, 7, 160], [1, 33, 580]):
        box = slices((row, column), (height, width))
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(bits(merge(weight[box], (row, column))), bits(whole[box]))


def test_it_is_as_accurate_as_an_fp32_product():
    model = one_layer(200, 700, 16)
    a, b = model.proj.lora_A["default"].weight.data, model.proj.lora_B["default"].weight.data
    weight, merge = merge_of(model)
    exact = weight.double() + b.double() @ a.double() / 2
    assert (merge(weight, (0, 0)) - exact).abs().max() <= 2 * (weight + b @ a / 2 - exact).abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_new_adapter_keeps_every_bit_of_the_frozen_base(dtype):
    weight, merge = merge_of(one_layer(40, 70, 4, dtype, init_lora_weights=True))
    weight[::2] = -0.0
    weight[1] = 0.0
    assert torch.equal(bits(merge(weight, (0, 0))), bits(weight))
    bits(weight)[3] = -2  # a NaN with a payload
    assert torch.equal(bits(merge(weight, (0, 0))), bits(weight))


def test_a_merge_outlasts_the_next_step_and_holds_none_of_the_model():
    model = one_layer(8, 8, 2)
    weight, merge = merge_of(model)
    weight = weight.clone()
    first = merge(weight, (0, 0))
    storages = [weakref.ref(parameter.data.zero_().untyped_storage()) for parameter in model.parameters()]
    del model
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3
    assert torch.equal(merge(weight, (0, 0)), first)


def test_only_the_active_adapter_is_merged():
    model = adapt(base(), init_lora_weights=False)
    model.add_adapter(
        "ref", peft.LoraConfig(target_modules=["q_proj", "k_proj"], modules_to_save=["lm_head"])
    )
    assert {name.split(".")[-2] for name in assert_merges_as_peft(model)} == {"q_proj", "v_proj"}


def holding(layer, **options):
    return adapt(nn.ModuleDict({"proj": layer}), target_modules=["proj"], **options)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(3, 5, 2),
        lambda: nn.Conv2d(3, 5, (2, 3), stride=2),
        lambda: nn.Conv3d(3, 5, 2),
    ],
    ids=["1d", "2d", "3d"],
)
def test_convolutions(build, use_dora):
    torch.manual_seed(0)
    assert assert_merges_as_peft(perturb(holding(build(), use_dora=use_dora))) == {"proj.weight"}


def random_view(tensor, choose):
    """As a checkpoint may cut it: sliced, with steps, transposed, and with axes split or joined."""
    for _ in range(choose.randint(0, 5)):
        axis, other = choose.randrange(tensor.ndim), choose.randrange(tensor.ndim)
        size, step = tensor.shape[axis], choose.choice(["slice", "transpose", "split", "join"])
        if step == "slice":
            cut = slice(choose.randrange((size + 1) // 2), None, choose.randint(1, 3))
            tensor = tensor[(slice(None),) * axis + (cut,)]
        elif step == "transpose":
            tensor = tensor.transpose(axis, other)
        elif step == "split" and size % 2 == 0:
            tensor = tensor.unflatten(axis, choose.choice([(2, -1), (-1, 2)]))
        elif axis and tensor.stride(axis - 1) == size * tensor.stride(axis):
            tensor = tensor.flatten(axis - 1, axis)
    return tensor


@pytest.mark.parametrize("transposed", [False, True])
def test_any_strided_view_of_a_ranks_run_of_a_stack_has_the_bits_of_the_whole(transposed):
    torch.manual_seed(0)
    choose, shape, strides, cpu = random.Random(0), (4, 6, 8), (48, 8, 1), torch.device("cpu")
    outputs, inputs = shape[:0:-1] if transposed else shape[1:]
    weight, a, b = torch.randn(shape), torch.randn(4 * 3, inputs), torch.randn(outputs, 3 * 4)
    term, origin = Term(shape, 0.5, b, a, transposed), (0, 0, 0)

    def merge(live, shard):
        product = term.gather([(part.offset, part.extent) for part in live], cpu)
        return on_box(Merge(product, locate("w", shape, live, shard)))

    everything = Part(0, origin, shape, strides, 0)
    whole = merge([everything], everything)(weight, origin)
    delta = torch.einsum("ore,eri->eio" if transposed else "ore,eri->eoi", b.view(-1, 3, 4), a.view(4, 3, -1))
    torch.testing.assert_close(whole, weight + delta / 2)
    for _ in range(300):
        first, last = choose.choice([(0, 192), sorted(choose.sample(range(193), 2))])
        live = FlatSlice(weight.shape, strides, False, weight.view(-1)[first:last], first, None, cpu).parts(0)
        part = choose.choice(live)
        view = random_view(weight[slices(part.offset, part.extent)], choose)
        form = view.shape, view.stride(), view.storage_offset()
        shard = Part(0, (), tuple(view.shape), view.stride(), view.storage_offset() - first)
        offset = tuple(choose.randrange((size + 1) // 2) for size in view.shape)
        box = tuple(slice(at, None) for at in offset)
        assert torch.equal(merge(live, shard)(view[box], offset), whole.as_strided(*form)[box]), form


def quantised():
    model = adapt(base())
    layer = model.base_model.model.model.layers[1].self_attn.v_proj.base_layer
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    return model


def with_a_stray_tensor():
    model = holding(nn.Linear(4, 4))
    model.proj.gate = nn.Parameter(torch.ones(1))
    return model


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (1, 0)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: holding(nn.Conv2d(4, 4, 1, groups=2)), "proj is a convolution in groups"),
        (lambda: holding(Causal(4, 4, 2)), "proj is a convolution with a forward pass of its own"),
        (lambda: holding(nn.MultiheadAttention(4, 2)), r"proj is a .*MultiheadAttention"),
        (lambda: holding(nn.Embedding(4, 4, max_norm=1.0)), "proj has max_norm"),
        (
            lambda: holding(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
            "proj has no weight of its own",
        ),
        (lambda: adapt(base(), lora_bias=True), "q_proj has lora_bias and no bias"),
        (quantised, "layers.1.self_attn.v_proj has a quantised base"),
        (with_a_stray_tensor, "proj.gate is a tensor of the adapter"),
        (base, "no PEFT LoRA layers"),
        (lambda: adapt(base()).state_dict(), "not its state dict"),
    ],
)
def test_what_cannot_be_merged_is_named(build, message):
    with pytest.raises(weightsync.LayoutError, match=message):
        merged.prepare(look(build()))
