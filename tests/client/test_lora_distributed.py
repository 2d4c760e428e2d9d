"""Both LoRA modes from trainer ranks in processes of their own."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

import lora_models as models
import weightsync
from harness import cluster
from lora_models import OPTIONS, PROMPT, Line, adapt, adapted_line, answer, base, frozen, logits, nbytes
from ranks import Group, Job, assert_same

NODES = pytest.mark.parametrize("nodes", [1, 2], ids=["one_node", "two_nodes"])


@pytest.fixture(scope="module")
def trainers():
    with Group(2) as group:
        yield group


@contextlib.contextmanager
def job(trainers, mode, engine, build, *arguments, nodes=2, checker=None, transfer=None, **options):
    """Yields a function that syncs one version. With two nodes, the trainer has a rank on each."""
    with (
        cluster(nodes, transfer=transfer, lora={"mode": mode}, checker=checker or {}) as running,
        weightsync.Subscriber(engine, socket=running.agents[-1].socket, **options) as subscriber,
    ):

        def sync():
            published = trainers.run(publish)
            report = subscriber.update()
            assert {(one.version, 0) for one in published} == {(report.version, report.repaired)}
            return published, report

        trainers.run(join, [agent.socket for agent in running.agents], build, arguments)
        try:
            yield sync
        finally:
            trainers.run(leave)


def join(state, sockets, build, arguments):
    state["model"] = build(*arguments)
    state["publisher"] = weightsync.Publisher(state["model"], socket=sockets[dist.get_rank() % len(sockets)])


def leave(state):
    state["publisher"].close()
    state.clear()


def publish(state):
    return state["publisher"].publish()


def sharded_line():
    return fully_shard(adapted_line(), mesh=init_device_mesh("cpu", (2,)))


def sharded(case="plain", axis=0):
    model = adapt(base(**OPTIONS[case][0]), **OPTIONS[case][1])
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in *blocks, model:
        fully_shard(
            module,
            mesh=init_device_mesh("cpu", (2,)),
            shard_placement_fn=lambda parameter: dt.Shard(min(axis, parameter.ndim - 1)),
        )
    return model


def replicated(case):
    return DistributedDataParallel(adapt(base(**OPTIONS[case][0]), **OPTIONS[case][1]))


def strided():
    """Each rank holds two runs of the base's rows, and the factors are cut along the rank."""
    model, mesh = adapt(base(), init_lora_weights=False), init_device_mesh("cpu", (2,))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    for module, placement in (
        (layer.base_layer, _StridedShard(0, split_factor=2)),
        (layer.lora_A["default"], dt.Shard(0)),
        (layer.lora_B["default"], dt.Shard(1)),
    ):
        module.weight = torch.nn.Parameter(dt.distribute_tensor(module.weight.data, mesh, [placement]))
    return model


def set_factors(state, b):
    models.set_factors(state["model"], b)


def train(state):
    models.train(state["model"], tokens=PROMPT + dist.get_rank())
    return logits(state["model"])


def randomise(state):
    for parameter in state["model"].parameters():
        if parameter.requires_grad:
            parameter.detach().to_local().normal_(std=0.1)


def gathered(state):
    model = state["model"]
    tensors = (model.module if isinstance(model, DistributedDataParallel) else model).state_dict()
    return {name: t.full_tensor() if isinstance(t, dt.DTensor) else t for name, t in tensors.items()}


def edit_base(state, through_local):
    weight = state["model"].base_model.model.lm_head.weight
    with torch.no_grad():
        if through_local:
            weight.to_local()[7, 3] += 1
        else:
            change = torch.zeros(weight.shape)
            change[8, 3] = 1
            weight.add_(dt.distribute_tensor(change, weight.device_mesh, weight.placements))


@NODES
@pytest.mark.parametrize("way", ["in_place", "loader", "merged"])
def test_each_version_from_fsdp2_is_served_and_empties_the_cache(trainers, way, nodes):
    engine = Line() if way == "merged" else adapted_line()
    target, options = ({}, {"load": models.peft_loader(engine)}) if way == "loader" else (engine, {})
    mode = "Merged" if way == "merged" else "Adapter"
    with job(trainers, mode, target, sharded_line, nodes=nodes, **options) as sync:
        for b, expected in (3.0, 18), (4.0, 24):
            trainers.run(set_factors, b)
            sync()
            assert answer(engine) == expected


def test_another_prefix_is_an_error_from_fsdp2(trainers):
    load = models.peft_loader(adapted_line(), "base_model.model.language_model.")
    refused = pytest.raises(weightsync.LayoutError, match="no place for")
    with job(trainers, "Adapter", {}, sharded_line, load=load) as sync, refused:
        sync()


@NODES
def test_many_versions_from_fsdp2_leave_one_adapter_and_the_same_frozen_weights(trainers, nodes):
    engine = adapt(base())
    before = frozen(engine)
    with job(trainers, "Adapter", engine, sharded, nodes=nodes) as sync:
        for _ in range(100):
            trainers.run(randomise)
            assert 0 < sync()[1].wire_bytes < 2 * nbytes(engine, trained=True)
        assert_same(engine.state_dict(), trainers.run(gathered)[0])
    assert_same(frozen(engine), before)


@NODES
@pytest.mark.parametrize("scope", ["All", "Adapter"])
def test_an_audit_resends_frozen_weights_from_fsdp2_only_if_it_scrambled_them(trainers, scope, nodes):
    engine, checker = adapt(base()), {"audit": "Startup", "scope": scope}
    size, before = nbytes(engine, trained=False), frozen(engine)
    with job(trainers, "Adapter", engine, sharded, nodes=nodes, checker=checker) as sync:
        _, report = sync()
    assert report.audit.result == "passed"
    assert (report.audit.bytes >= size) == (report.wire_bytes >= size) == (scope == "All")
    assert_same(frozen(engine), before)


@pytest.mark.parametrize("mode", ["Adapter", "Merged"])
@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        *((sharded, (case,)) for case in ("patterns", "embedding", "lora_bias", "modules_to_save")),
        (sharded, ("conv1d_and_linear", 1)),
        (sharded, ("dora_embedding",)),
        (sharded, ("experts",)),
        (sharded, ("interleaved_experts", 1)),
        (replicated, ("embedding",)),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value[0],
)
def test_training_reaches_the_engine(trainers, mode, build, arguments):
    kind, options = OPTIONS[arguments[0]]
    engine = adapt(base(**kind), **options) if mode == "Adapter" else base(**kind)
    with job(trainers, mode, engine, build, *arguments) as sync:
        for _ in range(3):
            expected = trainers.run(train)[0]
            assert not torch.allclose(logits(engine), expected, atol=1e-4)
            sync()
            # The ranks compute with fewer threads, so even equal weights give slightly other logits.
            torch.testing.assert_close(logits(engine), expected, rtol=0, atol=1e-5)
        if mode == "Adapter":
            assert_same(engine.state_dict(), trainers.run(gathered)[0])


def trained(case):
    if case != "four_bit":
        return models.perturb(adapt(base(**OPTIONS[case][0]), **OPTIONS[case][1]))
    import bitsandbytes as bnb

    model = base()
    for attention in (layer.self_attn for layer in model.model.layers):
        for name in "q_proj", "o_proj":
            # FSDP can only shard what is stored as floats.
            packed = bnb.nn.Linear4bit(32, 32, bias=False, quant_type="nf4", quant_storage=torch.float32)
            packed.weight.data = getattr(attention, name).weight.data
            setattr(attention, name, packed.to("cpu"))
    model.is_loaded_in_4bit = True
    return models.perturb(adapt(model, use_dora=True))


def trained_and_cut(case, way):
    model, mesh = trained(case), init_device_mesh("cpu", (2,))
    if way == "flat":  # With an odd number before them, the weights are cut inside rows.
        model.get_base_model().register_parameter("odd", torch.nn.Parameter(torch.zeros(7)))
        return FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))
    axis = ["rows", "columns"].index(way)
    return fully_shard(model, mesh=mesh, shard_placement_fn=lambda each: dt.Shard(min(axis, each.ndim - 1)))


@pytest.mark.parametrize(
    ("case", "way"),
    [
        *(("dora_embedding", "rows"), ("dora_conv1d", "columns"), ("dora", "columns"), ("dora", "flat")),
        *(("experts", "flat"), ("interleaved_experts", "flat"), ("four_bit", "rows"), ("four_bit", "flat")),
    ],
)
def test_merged_bits_do_not_depend_on_the_sharding(trainers, case, way):
    alone, engine = (base(seed=1, **OPTIONS.get(case, [{}])[0]) for _ in range(2))
    if case == "experts":  # It has only the live spelling, so the trainer sends its alternates.
        engine = engine.state_dict()
    with Job([trained(case)], [alone], lora={"mode": "Merged"}) as whole:
        whole.sync()
    with job(trainers, "Merged", engine, trained_and_cut, case, way, transfer={"exclude": ["odd"]}) as sync:
        sync()
    assert_same(engine if case == "experts" else engine.state_dict(), alone.state_dict())


def test_a_frozen_base_in_several_runs_is_merged(trainers):
    with job(trainers, "Merged", engine := base(), strided) as sync:
        sync()
    expected = logits(adapt(base(), init_lora_weights=False))
    torch.testing.assert_close(logits(engine), expected, rtol=0, atol=1e-5)


def test_a_sharded_frozen_base_is_read_again_only_when_it_is_written(trainers):
    engine = adapt(base())
    with job(trainers, "Adapter", engine, sharded) as sync:
        sync()
        for through_local in False, True:
            trainers.run(train)
            assert sum(report.elements for report in sync()[0]) == nbytes(engine, trained=True) // 4
            trainers.run(edit_base, through_local)
            sync()
            assert_same(engine.state_dict(), trainers.run(gathered)[0])
