"""Real FullyShardedDataParallel trainers, whose ranks publish their own slices."""

import math
import random
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import partitioned
import weightsync
from harness import cluster
from lora_models import logits
from partitioned import assert_follows, assert_lora_follows, job, model_of
from ranks import Group, assemble, assert_same, slices
from test_distributed_views import resolve
from weightsync import LayoutError
from weightsync._rank.sources.flat_slice import FlatSlice

CPU = torch.device("cpu")
ORIGINAL = pytest.mark.parametrize("original", [False, True], ids=["flat", "use_orig_params"])


@pytest.fixture(scope="module")
def trainers():
    with Group(2) as group:
        yield group


def wrap(model, original, strategy="FULL_SHARD", **options):
    if hasattr(model, "peft_config") and not original:
        options["auto_wrap_policy"] = peft.utils.other.fsdp_auto_wrap_policy(model)
    elif hasattr(model, "_no_split_modules"):
        blocks = {type(each) for each in model.modules() if type(each).__name__ in model._no_split_modules}
        options["auto_wrap_policy"] = ModuleWrapPolicy(blocks)
    options["sharding_strategy"] = ShardingStrategy[strategy]
    return FSDP(model, use_orig_params=original, device_id=CPU, **options)


def trainer(kind, adapter, original, options=None, inner=False):
    module = model_of(kind, adapter=adapter)
    model = wrap(module, original, **options or {})
    if inner:
        apply_activation_checkpointing(model, check_fn=lambda each: type(each).__name__.endswith("MLP"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.02)

    def step(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "step": step, "optimizer": optimizer, "source": module if inner else model}


@ORIGINAL
@pytest.mark.parametrize(
    ("kind", "strategy"), [("experts", "FULL_SHARD"), ("tied", "SHARD_GRAD_OP"), ("tied", "NO_SHARD")]
)
def test_an_engine_follows_the_steps_and_nothing_is_gathered(trainers, kind, strategy, original):
    engine = model_of(kind, seed=1)
    with job(trainers, engine, trainer, kind, None, original, {"strategy": strategy}) as sync:
        assert_follows(trainers, engine, sync, sharded=strategy != "NO_SHARD")
    assert engine.model.steps.tolist() == [3, 3, 3]


@ORIGINAL
def test_tied_slices_reach_a_model_with_no_head(trainers, original):
    partitioned.assert_tied_reaches_the_base_model(trainers, trainer, original)


@ORIGINAL
def test_the_module_inside_the_wrapper_is_enough_and_adamw_marks_its_slices(trainers, original):
    engine = model_of(seed=1)
    with job(
        trainers, engine, trainer, "dense", None, original, {}, True, transfer={"detector": "AdamW"}
    ) as sync:
        assert assert_follows(trainers, engine, sync).reason == ""


@pytest.mark.parametrize("original", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize("case", partitioned.LORA)
def test_lora_exchanges_only_its_factors(trainers, case, original):
    assert_lora_follows(trainers, case, trainer, original)


def test_an_adapter_is_merged_into_fused_experts(trainers):
    partitioned.assert_experts_merge(trainers, trainer, True)


def summoned(state, **options):
    return FSDP.summon_full_params(state["rank"].model, **options)


def publish_an_edit(state):
    with summoned(state), torch.no_grad():
        state["rank"].model.lm_head.weight.neg_()
        return partitioned.publish(state)


@ORIGINAL
def test_inside_summon_full_params_the_callers_edits_are_published(trainers, original):
    engine = model_of(seed=1)
    with job(trainers, engine, trainer, "dense", None, original) as sync:
        sync()
        before = logits(engine)
        for publishing in publish_an_edit, partitioned.publish:
            sync(publishing)
            assert torch.equal(logits(engine), -before)


def publish_alone(_, original, socket):
    model = wrap(model_of(), original)
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True):
        if dist.get_rank() == 0:
            with weightsync.Publisher(model.module, rank=0, world_size=1, socket=socket) as publisher:
                publisher.publish()


@ORIGINAL
def test_one_rank_may_publish_what_it_has_summoned(trainers, original):
    engine = model_of(seed=1)
    with cluster(1) as running, weightsync.Subscriber(engine) as subscriber:
        trainers.run(publish_alone, original, running.agents[0].socket)
        subscriber.update()
    assert_same(engine.state_dict(), model_of().state_dict())


def merge_with_one_rank_summoned(state):
    with (
        summoned(state, writeback=False, rank0_only=True),
        pytest.raises(weightsync.Error, match="rank0_only"),
    ):
        partitioned.publish(state)


def test_a_merge_that_one_rank_would_miss_is_refused_on_all(trainers):
    engine = model_of(seed=1)
    with job(trainers, engine, trainer, "dense", {}, True, lora={"mode": "Merged"}) as sync:
        trainers.run(merge_with_one_rank_summoned)
        sync()
    torch.testing.assert_close(logits(engine), logits(model_of()))


def test_verl_is_still_refused_with_fsdp1(trainers):
    with (
        cluster(1, trainer={"backend": "verl"}) as running,
        pytest.raises(AssertionError, match="FSDP2 only"),
    ):
        trainers.run(partitioned.join, [running.agents[0].socket] * 2, trainer, ("dense", None, True))


def odd_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(5, 7), nn.Linear(7, 1))
    model.scale = nn.Parameter(torch.tensor([2.0]))
    return model.to(memory_format=torch.channels_last)


# Doubles of what offloading needs a GPU for.
@mock.patch.object(torch.cpu.Stream, "synchronize", mock.Mock(), create=True)
@mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone)
def at_each_moment(_, original, options):
    """The views, and the whole tensors, before a step and at each point of one."""
    if "HYBRID" in options["strategy"]:
        options["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    module = odd_model()
    policy, ignored = ModuleWrapPolicy([nn.Conv2d]), [module[3]] * ("mixed_precision" not in options)
    model = wrap(module, original, auto_wrap_policy=policy, ignored_states=ignored or None, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def copied():
        views = resolve(model, writable=False)
        views.tensors = [tensor.clone() for tensor in views.tensors]
        return views

    before = [copied()]
    loss = model(torch.ones(1, 3, 3, 3)).sum()
    before.append(copied())
    loss.backward()
    before.append(copied())
    optimizer.step()
    after = copied()
    with FSDP.summon_full_params(model):
        return before, after, {name: each.detach().clone() for name, each in model.named_parameters()}


@pytest.fixture(scope="module")
def four():
    with Group(4) as group:
        yield group


@ORIGINAL
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "FULL_SHARD", "mixed_precision": MixedPrecision(torch.bfloat16)},
        {"strategy": "FULL_SHARD", "cpu_offload": CPUOffload(offload_params=True)},
        {"strategy": "SHARD_GRAD_OP", "mixed_precision": MixedPrecision(torch.bfloat16)},
        {"strategy": "HYBRID_SHARD"},
        {"strategy": "_HYBRID_SHARD_ZERO2"},
        {"strategy": "NO_SHARD", "mixed_precision": MixedPrecision(torch.bfloat16)},
    ],
    ids=lambda options: "-".join([options["strategy"], *list(options)[1:]]),
)
def test_the_slices_are_the_stepped_weights_whatever_ran_last(four, options, original):
    before, after, stepped = zip(*four.run(at_each_moment, original, options), strict=True)
    for moment in zip(*before, strict=True):
        assert_same(assemble(*moment), odd_model().state_dict())
    assert_same(assemble(*after), stepped[0])
    assert not torch.equal(stepped[0]["0.weight"], odd_model()[0].weight)


def assigned(_):
    model = wrap(odd_model(), True)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    return resolve(model, writable=False)


def test_what_is_assigned_to_an_original_parameter_is_published_before_fsdp_copies_it(trainers):
    expected = {name: tensor + 1 for name, tensor in odd_model().state_dict().items()}
    assert_same(assemble(*trainers.run(assigned)), expected)


def refusals(_):
    with pytest.raises(LayoutError, match=r"weight is flattened by FullyShardedDataParallel.*fully_shard"):
        resolve(wrap(nn.Linear(2, 2), False))
    line = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))
    parallel = parallelize_module(nn.Linear(2, 2), line["tensor"], ColwiseParallel())
    with pytest.raises(LayoutError, match=r"weight is tensor-parallel.*fully_shard"):
        resolve(wrap(parallel, True, device_mesh=line["data"]), writable=False)
    model = wrap(nn.Linear(2, 2), True)
    model.weight.data = torch.ones(2, 2)
    with pytest.raises(LayoutError, match=r"weight has shape \(2, 2\).*summon_full_params"):
        resolve(model, writable=False)


def test_what_cannot_be_carried_is_refused_by_name(trainers):
    trainers.run(refusals)


def test_the_boxes_of_any_slice_hold_its_elements_once():
    draw = random.Random(0)
    for _ in range(300):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 4))]
        count = math.prod(shape)
        whole = torch.arange(count).view(shape).permute(draw.sample(range(len(shape)), len(shape)))
        first, end = sorted(draw.randint(0, count) for _ in range(2))
        local, held = torch.arange(first, end), []
        parts = FlatSlice(whole.shape, whole.stride(), True, local, first, None, CPU).parts(0)
        for part in parts:
            box = whole[slices(part.offset, part.extent)]
            assert torch.equal(box, local.as_strided(part.extent, part.strides, part.start))
            held += box.flatten().tolist()
        assert sorted(held) == local.tolist()
        assert len(parts) <= max(1, 2 * len(shape) - 1)
