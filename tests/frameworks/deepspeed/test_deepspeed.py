"""Real DeepSpeed on two CPU ranks reaches a transformers engine."""

import pytest
import torch
import torch.distributed as dist
from zero_ranks import engine_of, gathering, resolve, start, trainer, whole

import partitioned
import weightsync
from harness import cluster
from lora_models import logits
from partitioned import assert_follows, assert_lora_follows, job, model_of
from ranks import Group, assemble, assert_same
from weightsync import LayoutError


@pytest.fixture(scope="module")
def trainers():
    with Group(2) as group:
        group.run(start)
        yield group


CASES = {
    "experts": ("experts", {}, {}),
    "tied_and_persistent": ("tied", {"stage3_param_persistence_threshold": 200}, {}),
    "zero_init": ("dense", {}, {"zero_init": True}),
    "the_module_alone": ("dense", {}, {"inner": True}),
    "offloaded": ("dense", {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}, {}),
    "bf16": ("dense", {}, {"dtype": torch.bfloat16}),
    "stage_1": ("tied", {"stage": 1}, {}),
    "stage_2": ("dense", {"stage": 2}, {"dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_engine_follows_the_steps_and_nothing_is_gathered(trainers, case):
    kind, zero, options = CASES[case]
    engine = model_of(kind, seed=1, dtype=options.get("dtype", torch.float32))
    with job(trainers, engine, trainer, kind, None, zero, options) as sync:
        assert_follows(trainers, engine, sync, sharded="stage" not in zero)
    assert engine.model.steps.tolist() == [3, 3, 3]


def test_tied_slices_reach_a_model_with_no_head(trainers):
    partitioned.assert_tied_reaches_the_base_model(trainers, trainer, {}, {})


@pytest.mark.parametrize("case", partitioned.LORA)
def test_lora_exchanges_only_its_factors(trainers, case):
    some_factors = {"stage3_param_persistence_threshold": 60}
    assert_lora_follows(trainers, case, trainer, some_factors, {})


def test_an_adapter_is_merged_into_fused_experts(trainers):
    partitioned.assert_experts_merge(trainers, trainer, {}, {})


@pytest.mark.parametrize(
    ("stage", "given", "reason"),
    [
        (3, "wrapper", "DeepSpeedZeroOptimizer_Stage3"),
        (3, "torch", "does not own it"),
        (2, "torch", "does not own it"),
    ],
)
def test_the_adamw_detector_falls_back_and_says_why(trainers, stage, given, reason):
    engine, options = model_of(seed=1), {"optimizer": given}
    with job(
        trainers, engine, trainer, "dense", None, {"stage": stage}, options, transfer={"detector": "AdamW"}
    ) as sync:
        for _ in range(2):
            trainers.run(partitioned.train)
            report, _ = sync()
            assert torch.equal(partitioned.on_one_thread(engine), trainers.run(partitioned.forward)[0][0])
    assert reason in report.reason


def publish_an_edit(state):
    module = state["rank"].model.module
    with gathering(module, modifier_rank=0), torch.no_grad():
        module.lm_head.weight.neg_()
        return partitioned.publish(state)


def test_inside_gathered_parameters_the_callers_edits_are_published(trainers):
    engine = model_of(seed=1)
    with job(trainers, engine, trainer, "dense", None, {}, {}) as sync:
        sync()
        before = logits(engine)
        for publishing in publish_an_edit, partitioned.publish:
            sync(publishing)
            assert torch.equal(logits(engine), -before)


def publish_gathered(state):
    publisher = state["rank"].publisher
    with gathering(state["rank"].model):
        published = partitioned.publish(state)
    publisher.wait(published[0].version, staged=True)
    return published


def test_a_trainer_that_gathers_only_to_publish_still_sends_deltas(trainers):
    engine = model_of(seed=1)
    with job(trainers, engine, trainer, "dense", None, {}, {}) as sync:
        for mode in "full", "delta":
            trainers.run(partitioned.train)
            assert sync(publish_gathered)[0].mode == mode
            assert torch.equal(partitioned.on_one_thread(engine), trainers.run(partitioned.forward)[0][0])


def publish_alone(_, socket):
    module = engine_of(model_of(), {}).module
    publisher = dist.get_rank() == 0 and weightsync.Publisher(module, rank=0, world_size=1, socket=socket)
    with gathering(module):
        if publisher:
            with publisher:
                publisher.publish()


def test_one_rank_may_publish_what_it_has_gathered(trainers):
    engine = model_of(seed=1)
    with cluster(1) as running, weightsync.Subscriber(engine) as subscriber:
        trainers.run(publish_alone, running.agents[0].socket)
        subscriber.update()
    assert_same(engine.state_dict(), model_of().state_dict())


def set_a_persistent_parameter(_):
    rank = trainer("dense", None, {"stage3_param_persistence_threshold": 200}, {})
    model = rank["model"]
    rank["step"](model(input_ids=partitioned.PROMPT, labels=partitioned.PROMPT).loss)
    weight = model.module.model.norm.weight
    weight.ds_tensor.fill_(7)
    assert weight.shape == (18,)
    assert not weight.eq(7).any()
    return resolve(model)


def test_the_partition_counts_and_not_a_persistent_copy(trainers):
    assert assemble(*trainers.run(set_a_persistent_parameter))["model.norm.weight"].eq(7).all()


def after_a_step(_, zero):
    rank = trainer("dense", None, zero, {})
    rank["step"](rank["model"](input_ids=partitioned.PROMPT, labels=partitioned.PROMPT).loss)
    rank["model"].backward(rank["model"](input_ids=partitioned.PROMPT, labels=partitioned.PROMPT).loss)
    assert any(each.ds_secondary_tensor is not None for each in rank["model"].parameters())
    return resolve(rank["model"]), whole(rank["model"].module)


def test_hpz_publishes_the_primary_partitions():
    with Group(4) as group:
        group.run(start)
        views, expected = zip(*group.run(after_a_step, {"zero_hpz_partition_size": 2}), strict=True)
    assert_same(assemble(*views), expected[0])


def refusals(_, socket):
    import deepspeed

    def publish(source):
        with weightsync.Publisher(source, socket=socket) as publisher:
            publisher.publish()

    model = engine_of(model_of(), {})
    with pytest.raises(LayoutError, match=r"embed_tokens.weight is flattened by ZeRO-3.*fully_shard"):
        weightsync.Subscriber(model, socket=socket)
    for mapping in model.module.state_dict(), dict(model.module.named_parameters()):
        with pytest.raises(LayoutError, match=r"embed_tokens.weight is empty.*the DeepSpeed engine"):
            publish(mapping)

    # NVMe and the quantiser need compiled operators, so these two attributes are doubles.
    weight = model.module.lm_head.weight
    weight.nvme_swapper = object()
    with pytest.raises(LayoutError, match=r"lm_head.weight cannot be published.*NVMe"):
        publish(model)
    weight.nvme_swapper, weight.ds_tensor.ds_quant_scale = None, torch.ones(1)
    with pytest.raises(LayoutError, match=r"lm_head.weight cannot be published.*quantised"):
        publish(model)

    experts = deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
    with pytest.raises(LayoutError, match=r"0 is a MoE, which DeepSpeed's tensor or expert parallelism"):
        publish(torch.nn.Sequential(experts))
    layer = deepspeed.module_inject.layers.LinearLayer(torch.nn.Linear(4, 128), dist.group.WORLD, name="0")
    with pytest.raises(LayoutError, match=r"0 is a LinearLayer, which DeepSpeed's tensor or expert"):
        publish(torch.nn.Sequential(layer))


def test_what_cannot_be_carried_is_refused_by_name(trainers):
    with cluster(1) as running:
        trainers.run(refusals, running.agents[0].socket)
