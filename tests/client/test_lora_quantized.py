"""lora.mode Merged on a bitsandbytes base, against bitsandbytes' own dequantisation and PEFT's logits."""

import random

import bitsandbytes as bnb
import pytest
import torch
import transformers
from peft.utils.integrations import dequantize_module_weight
from torch import nn

import weightsync
from harness import bits, cluster, snapshot
from lora_models import adapt, base, logits, perturb
from ranks import assert_same, slices
from weightsync._rank.threads import OneThread
from weightsync._rank.views import Resolver

MERGED = {"mode": "Merged"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(autouse=True)
def eager_and_on_one_thread():
    # bitsandbytes would compile its code for odd shapes, which takes a minute.
    with OneThread(), torch.compiler.set_stance("force_eager"):
        yield


def layer(inputs, outputs, dtype=torch.float32, **options):
    if options.pop("bits", 4) == 8:
        made = bnb.nn.Linear8bitLt(inputs, outputs, bias=False, has_fp16_weights=False)
    else:
        made = bnb.nn.Linear4bit(inputs, outputs, bias=False, compute_dtype=dtype, **options)
    torch.manual_seed(0)
    made.weight.data = torch.randn(outputs, inputs, dtype=dtype)
    return made.to("cpu").eval()


def repacked():
    """As a forward pass in eval mode leaves it on a CPU with AVX-512."""
    made = layer(128, 96, quant_type="nf4")
    state = made.weight.quant_state
    unscaled = bnb.functional.QuantState(torch.ones(192), state.shape, state.code, 64, "nf4", torch.float32)
    codes = bnb.functional.dequantize_4bit(made.weight.data, unscaled)
    made.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(made.weight.data, state)
    return made, (codes * state.absmax.T.repeat_interleave(64, 1)).bfloat16()


@pytest.mark.parametrize(
    "build",
    [
        lambda: layer(192, 100, quant_type="nf4"),
        lambda: layer(64, 40, torch.bfloat16, quant_type="fp4", compress_statistics=False),
        lambda: layer(128, 40, torch.bfloat16, quant_type="nf4", quant_storage=torch.bfloat16),
        lambda: layer(37, 23, quant_type="nf4"),
        lambda: layer(37, 23, bits=8),
        repacked,
    ],
    ids=["nf4_nested", "fp4", "stored_as_floats", "blocks_across_rows", "8_bit", "repacked"],
)
def test_any_box_has_the_bits_that_bitsandbytes_gives(build):
    made = build()
    made, expected = made if isinstance(made, tuple) else (made, dequantize_module_weight(made))
    model = adapt(nn.ModuleDict({"packed": made, "proj": nn.Linear(2, 2)}), target_modules=["proj"])
    views, choose = Resolver(model, writable=False).resolve(), random.Random(0)
    ((number, computation),) = views.computed.items()
    shape = views.infos[number].shape
    assert (views.infos[number].name, shape) == ("packed.weight", expected.shape)
    offset, extent = (0, 0), shape
    for _ in range(30):
        box = computation.read(views.tensors, offset, extent)
        assert torch.equal(bits(box), bits(expected[slices(offset, extent)])), (offset, extent)
        offset = tuple(map(choose.randrange, shape))
        extent = tuple(choose.randint(1, size - at) for size, at in zip(shape, offset, strict=True))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    base().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def quantized(folder, **options):
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", quantization_config=config
    )
    for module in model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # bitsandbytes cannot repack such narrow weights.
    return model


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_a_dense_engine_gets_the_trainers_logits_whole_and_then_by_deltas(checkpoint, use_dora):
    trainer, engine = adapt(quantized(checkpoint, **NF4), use_dora=use_dora), base(seed=1)
    with (
        cluster(lora=MERGED),
        weightsync.Subscriber(engine) as subscriber,
        weightsync.Publisher(trainer) as publisher,
    ):
        reports = []
        for _ in range(2):
            before = snapshot(perturb(trainer).state_dict())
            publisher.publish()
            reports.append(subscriber.update())
            torch.testing.assert_close(logits(engine), logits(trainer), rtol=0, atol=1e-5)
            assert_same(trainer.state_dict(), before)
    assert [report.mode for report in reports] == ["full", "delta"]
    assert reports[1].wire_bytes < reports[0].wire_bytes / 3


def test_a_quantised_engine_is_refused(checkpoint):
    trainer, engine = adapt(quantized(checkpoint, **NF4)), quantized(checkpoint, **NF4)
    with (
        cluster(lora=MERGED),
        weightsync.Subscriber(engine),
        weightsync.Publisher(trainer) as publisher,
        pytest.raises(
            weightsync.LayoutError, match=r"_proj\.weight in uint8, .* Load the engine unquantised"
        ),
    ):
        publisher.publish()


def test_the_mode_may_change_while_the_trainer_is_joined(checkpoint):
    trainer = adapt(quantized(checkpoint, **NF4))
    with cluster() as running, weightsync.Publisher(trainer) as publisher:
        for mode in "Merged", "Adapter", "Merged", "None":
            running.configure({"default": {"transfer": {"timeout": "20s"}, "lora": {"mode": mode}}})
            engine = base(seed=1) if mode == "Merged" else adapt(quantized(checkpoint, **NF4))
            with weightsync.Subscriber(engine) as subscriber:
                perturb(trainer)
                publisher.publish(will_serve=True)
                with publisher.serving():
                    subscriber.update()
            torch.testing.assert_close(logits(engine), logits(trainer), rtol=0, atol=1e-5)


@pytest.mark.parametrize("options", [NF4, {"load_in_8bit": True}], ids=["4_bit", "8_bit"])
def test_push_on_a_quantised_checkpoint_gives_what_a_live_publisher_gives(
    checkpoint, options, command, tmp_path
):
    (frozen := quantized(checkpoint, **options)).save_pretrained(tmp_path / "base")
    expected = {
        f"{name}.weight": dequantize_module_weight(module)
        for name, module in frozen.named_modules()
        if name.endswith("_proj")
    }
    (trainer := perturb(adapt(frozen))).save_pretrained(tmp_path / "adapter")
    for name, module in trainer.get_base_model().named_modules():
        if name.endswith(("q_proj", "v_proj")):
            expected[f"{name}.weight"] += module.get_delta_weight("default").detach()

    live, pushed = base(seed=1), base(seed=2)
    with (
        cluster(lora=MERGED),
        weightsync.Subscriber(live) as subscriber,
        weightsync.Publisher(trainer) as publisher,
    ):
        publisher.publish()
        subscriber.update()
    with cluster(lora=MERGED), weightsync.Subscriber(pushed) as subscriber:
        code, _, errors = command("push", tmp_path / "adapter", "--base", tmp_path / "base", "--no-wait")
        assert code == 0, errors
        subscriber.update(1)
    assert_same(pushed.state_dict(), live.state_dict())
    torch.testing.assert_close(
        {name: live.state_dict()[name] for name in expected}, expected, rtol=0, atol=2e-7
    )


def test_one_column_of_another_formats_bytes_is_not_taken_for_a_four_bit_weight():
    codes = torch.zeros(4, 8, dtype=torch.uint8)
    shards = [weightsync.Shard("a.weight", codes[:, at:end], (0, at), (4, 8)) for at, end in ((0, 1), (1, 8))]
    with cluster():
        publisher, subscriber = weightsync.Publisher({"a.weight": codes + 3}), weightsync.Subscriber(shards)
        publisher.publish()
        subscriber.update()
    assert codes.eq(3).all()
