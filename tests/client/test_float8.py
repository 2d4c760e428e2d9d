"""torchao's tensor subclasses: those for training hold plain weights, and the quantised ones do not."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.two_tensor import TwoTensor
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.prototype.moe_training.config import Float8TrainingOpConfig
from torchao.prototype.moe_training.tensor import Float8TrainingWeightWrapperTensor
from torchao.prototype.quantized_training import BitNetTrainingLinearWeight, Int8MixedPrecisionTrainingConfig
from torchao.prototype.quantized_training.int8_mixed_precision import Int8MixedPrecisionTrainingLinearWeight
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.qat.affine_fake_quantized_tensor import _AffineFakeQuantizedTensor

import weightsync
from full_scans import counting_full_scans
from harness import cluster
from lora_models import adapt
from partitioned import job
from ranks import Group, Job, assert_same
from weightsync import LayoutError


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def in_float8(model):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config)


def quantised(model):
    quantize_(model, Int8WeightOnlyConfig())
    return model


def step(model, optimizer):
    model(torch.randn(16, 32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def plain(model):
    tensors = {name: getattr(t, "full_tensor", t.detach)() for name, t in model.state_dict().items()}
    return {name: torch.zeros(tensor.shape).add_(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "form", [lambda model: model, lambda model: model.state_dict], ids=["module", "dict"]
)
def test_a_float8_trainer_sends_its_plain_weights_and_is_scanned_once(form):
    trainer, engine = in_float8(network()), network(1)
    optimizer = torch.optim.AdamW(trainer.parameters())
    with Job([form(trainer)], [engine]) as running:
        running.sync()
        assert_same(engine.state_dict(), network().state_dict())
        step(trainer, optimizer)
        with counting_full_scans() as scans:
            assert running.sync()[0].mode == "delta"
        assert not scans
        assert_same(engine.state_dict(), plain(trainer))
        trainer[0].weight._tensor = torch.ones(64, 32)
        running.sync()
        assert engine[0].weight.eq(1).all()


def test_the_other_training_wrappers_send_what_they_hold():
    values = {name: torch.randn(4, 8) for name in ("experts", "int8", "bitnet", "fake")}
    wrapped = {
        "experts": Float8TrainingWeightWrapperTensor(values["experts"], Float8TrainingOpConfig()),
        "int8": Int8MixedPrecisionTrainingLinearWeight(values["int8"], Int8MixedPrecisionTrainingConfig()),
        "bitnet": BitNetTrainingLinearWeight(values["bitnet"]),
        "fake": _AffineFakeQuantizedTensor(values["fake"], torch.round),
    }
    engine = {name: torch.zeros(4, 8) for name in values}
    with Job([wrapped], [engine]) as running:
        running.sync()
    assert_same(engine, values)


def test_an_adapter_is_merged_into_a_float8_base():
    trainer, engine = adapt(network(), target_modules=["0"], init_lora_weights=False), network(1)
    inputs = torch.randn(16, 32)
    expected = trainer(inputs)
    with Job([in_float8(trainer)], [engine], lora={"mode": "Merged"}) as running:
        running.sync()
    torch.testing.assert_close(engine(inputs), expected)


def sharded():
    model = in_float8(network())
    for module in model[0], model:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state):
    step(state["rank"].model, state["rank"].optimizer)
    precompute_float8_dynamic_scale_for_fsdp(state["rank"].model)
    return plain(state["rank"].model)


def test_float8_all_gather_under_fsdp2_with_the_adamw_detector():
    engine = network(1)
    with Group(2) as trainers, job(trainers, engine, sharded, transfer={"detector": "AdamW"}) as sync:
        for mode in "full", "delta", "delta":
            expected, _ = trainers.run(train)
            report, collectives = sync()
            assert (report.mode, collectives) == (mode, [])
            assert_same(engine.state_dict(), expected)
        assert report.reason == ""


@pytest.mark.parametrize("convert", [quantised, in_float8])
def test_a_subclass_is_not_written_in_place(convert):
    with cluster(), pytest.raises(LayoutError, match=r"0.weight is of the tensor subclass.*load="):
        weightsync.Subscriber(convert(network()))


def test_a_quantised_trainer_is_refused():
    with cluster(), pytest.raises(LayoutError, match=r"0.weight is of the tensor subclass.*plain weights"):
        weightsync.Publisher(quantised(network()))


@pytest.mark.parametrize(
    "form", [lambda model: model, lambda model: model.state_dict], ids=["module", "dict"]
)
def test_a_quantised_engine_is_loaded_and_what_is_inside_its_weights_is_offloaded(form):
    trainer, engine, inputs = network(), quantised(network(1)), torch.randn(4, 32)

    def load(weights):
        fresh = network(2)
        fresh.load_state_dict(dict(weights))
        return engine.load_state_dict(quantised(fresh).state_dict())

    with (
        cluster(),
        weightsync.Subscriber(form(engine), load=load) as subscriber,
        weightsync.Publisher(trainer) as publisher,
    ):
        publisher.publish(will_serve=True)
        with publisher.serving():
            assert subscriber.update().verified == "loader-input"
        expected = quantised(network())(inputs)
        assert torch.equal(engine(inputs), expected)
        subscriber.offload()
        for inner in engine[0].weight.qdata, engine[2].weight.scale:
            inner.zero_()
        subscriber.update()
        assert torch.equal(engine(inputs), expected)


def test_a_subclass_that_hides_its_tensors_is_refused_with_a_loader_too(monkeypatch):
    monkeypatch.delattr(TwoTensor, "__tensor_flatten__")
    with cluster(), pytest.raises(LayoutError, match=r"w is of the tensor subclass TwoTensor.*Pass \{\}"):
        weightsync.Subscriber({"w": TwoTensor(torch.ones(2), torch.ones(2))}, load=list)
