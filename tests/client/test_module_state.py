"""State that is no parameter or buffer is carried, compared or refused."""

import contextlib
import copy
import warnings

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn

import weightsync
from full_scans import counting_full_scans
from harness import cluster, part
from lora_models import adapt, base, logits, peft_loader, train
from weightsync import LayoutError
from weightsync._rank.threads import OneThread

X = torch.linspace(-1, 1, 128).view(2, 64)


@pytest.fixture(autouse=True)
def quiet_and_on_one_thread():
    with OneThread(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def syncing(trainer, engine, mode="None", **options):
    with (
        cluster(lora={"mode": mode}),
        weightsync.Subscriber(engine, **options) as subscriber,
        weightsync.Publisher(trainer) as publisher,
    ):

        def sync():
            publisher.publish()
            return subscriber.update()

        sync.subscriber = subscriber
        yield sync


def sync_once(*arguments, **options):
    with syncing(*arguments, **options) as sync:
        return sync()


@torch.no_grad()
def output(model):
    return model(X)


def quantized(seed, bits=4, **options):
    torch.manual_seed(seed)
    if bits == 4:
        layer = bnb.nn.Linear4bit(64, 64, **{"quant_type": "nf4", "compute_dtype": torch.float32} | options)
        layer.support_avx512bf16_for_cpu = False  # Such a CPU would repack the weight in a forward pass.
    else:
        layer = bnb.nn.Linear8bitLt(64, 64, **{"has_fp16_weights": False} | options)
    layer.load_state_dict({"weight": torch.randn(64, 64) * 0.1 * seed, "bias": torch.zeros(64)})
    return nn.Sequential(layer).to("cpu").requires_grad_(False).eval()


def parameters(model):
    return dict(model.named_parameters())


def shards(model):
    return [weightsync.Shard(name, p, [0] * p.ndim, p.shape) for name, p in model.named_parameters()]


def itself(model):
    return model


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({}, itself),
        ({}, parameters),
        ({"compress_statistics": False}, shards),
        ({"compress_statistics": False}, nn.Module.state_dict),
        ({"bits": 8}, itself),
        ({"bits": 8}, nn.Module.state_dict),
        ({"bits": 8, "has_fp16_weights": True}, itself),
    ],
)
def test_the_scales_of_bitsandbytes_are_carried(options, form):
    engine, trainers = quantized(1, **options), [quantized(seed, **options) for seed in (3, 2)]
    with syncing(lambda: form(trainers[-1]), form(engine)) as sync:
        while trainers:
            assert not torch.allclose(output(engine), output(trainers[-1]), atol=0.1)
            assert sync().verified == "memory"
            assert torch.equal(output(engine), output(trainers.pop()))


def test_scales_that_are_replaced_or_lost_in_an_offload_are_followed():
    trainer, engine = quantized(1), quantized(2)
    with syncing(trainer, engine) as sync:
        sync()
        with counting_full_scans() as scans:
            sync()
        assert scans == []
        for model in trainer, engine:
            model[0].weight.quant_state.offset = torch.rand(())
        sync()
        assert torch.equal(output(engine), output(trainer))
        sync.subscriber.offload()
        engine[0].weight.quant_state.absmax.zero_()
        sync.subscriber.update()
    assert torch.equal(output(engine), output(trainer))


def after_a_forward_pass(model):
    output(model)
    return parameters(model)


@pytest.mark.parametrize(
    ("trainer", "engine", "form", "message"),
    [
        ({}, {"quant_type": "fp4"}, itself, "as fp4 in blocks of 64"),
        ({}, {}, lambda model: {name: p.data for name, p in model.named_parameters()}, "4-bit weight"),
        ({}, {}, lambda model: part(parameters(model), 0, 1), "4-bit weight"),
        ({"bits": 8}, {"bits": 8}, after_a_forward_pass, "8-bit weight"),
        ({}, {}, nn.Module.state_dict, "bitsandbytes__nf4"),
    ],
)
def test_quantisation_that_cannot_be_carried_is_refused(trainer, engine, form, message):
    trainer, engine = quantized(1, **trainer), quantized(2, **engine)
    before = output(engine)
    with pytest.raises(LayoutError, match=message):
        sync_once(form(trainer), form(engine))
    assert torch.equal(output(engine), before)


@pytest.mark.parametrize(("seed", "loader"), [(0, False), (1, False), (0, True)])
def test_qlora_reaches_an_engine_with_any_4_bit_base(seed, loader, tmp_path):
    def qlora(seed):
        base(seed=seed, hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / str(seed))
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / str(seed), quantization_config=config
        )
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False
        return adapt(model)

    trainer, engine = qlora(0), qlora(seed)
    target, options = ({}, {"load": peft_loader(engine)}) if loader else (engine, {})
    with syncing(trainer, target, "Adapter", **options) as sync:
        for _ in range(2):
            train(trainer)
            sync()
            assert torch.equal(logits(engine), logits(trainer))


class Gained(nn.Linear):
    def __init__(self, gain):
        super().__init__(64, 64)
        self.gain = gain

    def forward(self, x):
        return super().forward(x) * self.gain


class ExtraGain(Gained):
    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


class SavedGain(Gained):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "gain"] = torch.as_tensor(self.gain)


def hooked_gain(gain):
    layer = Gained(gain)
    layer.register_state_dict_post_hook(
        lambda module, saved, prefix, _: saved.update({prefix + "g": module.gain})
    )
    return layer


@pytest.mark.parametrize(
    ("layer", "gain"),
    [(ExtraGain, float), (ExtraGain, torch.tensor), (SavedGain, torch.tensor), (hooked_gain, torch.tensor)],
)
def test_what_only_a_state_dict_has_is_carried(layer, gain):
    trainer, engine = (nn.Sequential(layer(gain(value))) for value in (2.0, 1.0))
    with syncing(trainer, engine) as sync:
        for value in 3.0, 4.0:
            sync()
            assert torch.equal(output(engine), output(trainer))
            trainer[0].gain = gain(value)


@pytest.mark.parametrize(
    ("layer", "gain", "form"),
    [
        (SavedGain, float, itself),
        (ExtraGain, float, nn.Module.state_dict),
        (ExtraGain, lambda value: torch.full((2000, 1, 64), value), itself),
    ],
)
def test_what_cannot_be_written_is_compared(layer, gain, form):
    trainer, engine = (nn.Sequential(layer(gain(2.0))) for _ in range(2))
    with syncing(trainer, form(engine)) as sync:
        sync()
        assert torch.equal(output(engine), output(trainer))
        trainer[0].gain = gain(3.0)
        with pytest.raises(LayoutError, match=r"0\.(gain|_extra_state), which is no parameter"):
            sync()


def test_a_hook_that_only_converts_parameters_is_no_state():
    def fuse(module, saved, prefix, _):
        saved["fused"] = torch.cat([saved.pop("weight").flatten(), saved.pop("bias")])

    trainer, engine = nn.Linear(64, 64), nn.Linear(64, 64)
    for model in trainer, engine:
        model.register_state_dict_post_hook(fuse)
    sync_once(trainer, engine)
    assert torch.equal(output(engine), output(trainer))


@pytest.mark.parametrize("form", [itself, nn.Module.state_dict])
def test_the_placeholders_of_zero_3_reach_no_loader(form):
    """The partitioning is a double of DeepSpeed's."""
    trainer, loaded = base(), {}
    whole = {parameter: parameter.data for parameter in trainer.parameters()}
    for parameter in whole:
        if parameter.ndim > 1:
            parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    with syncing(lambda: form(trainer), {}, load=loaded.update) as sync:
        with pytest.raises(LayoutError, match="ZeRO-3"):
            sync()
        assert not loaded
        for parameter, data in whole.items():
            parameter.data = data
        sync()
    torch.testing.assert_close(loaded, dict(trainer.state_dict()))


def lora(**options):
    return adapt(base(), init_lora_weights=False, **options)


@pytest.mark.parametrize(
    ("mode", "source", "target"),
    [
        ("None", itself, itself),
        ("None", nn.Module.state_dict, parameters),
        ("Adapter", itself, nn.Module.state_dict),
        ("Adapter", parameters, itself),
    ],
)
def test_the_scaling_is_carried_however_the_models_are_passed(mode, source, target):
    trainer, engine = lora(use_rslora=True, alpha_pattern={"v_proj": 3}), lora(lora_alpha=1)
    with syncing(source(trainer), target(engine), mode) as sync:
        for changed in None, trainer, engine:
            if changed is not None:
                changed.base_model.model.model.layers[1].self_attn.q_proj.set_scale("default", 3)
            sync()
            assert torch.equal(logits(engine), logits(trainer))


def with_three():
    model = lora()
    for name in "b", "c":
        model.add_adapter(name, copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "b"])
    return model.eval()


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (lora, lambda model: model.merge_adapter(), "merged adapters"),
        (lora, lambda model: model.base_model.disable_adapter_layers(), "disabled adapters"),
        (with_three, lambda model: model.base_model.set_adapter(["default", "c"]), "active adapters"),
    ],
)
def test_without_a_lora_mode_both_sides_must_use_their_adapters_alike(build, change, message):
    trainer, engine = build(), build()
    with syncing(trainer, engine) as sync:
        sync()
        change(trainer)
        with pytest.raises(LayoutError, match=message):
            sync()
        change(engine)
        sync()
        assert torch.equal(logits(engine), logits(trainer))
        assert sync.subscriber.adapter_config is None


def test_the_options_of_other_tuners_are_compared():
    def fourier(**options):
        config = peft.FourierFTConfig(target_modules=["q_proj"], n_frequency=20, **options)
        return peft.get_peft_model(base(), config).eval()

    trainer, engine = fourier(), fourier(init_weights=True)
    sync_once(trainer, engine)
    assert torch.equal(logits(engine), logits(trainer))
    with pytest.raises(LayoutError, match="random_loc_seed=1"):
        sync_once(trainer, fourier(random_loc_seed=1))


def test_a_sync_in_which_no_setting_changed_asks_no_layer(monkeypatch):
    trainer, engine = lora(), lora(lora_alpha=1)
    with syncing(trainer, engine) as sync:
        sync()
        monkeypatch.delattr(peft.tuners.tuners_utils.BaseTunerLayer, "disable_adapters")
        assert sync().version == 2
