"""Real DTensors and FSDP2 modules: the ranks' shards add up to the whole tensors."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.placement_types import _StridedShard

from full_scans import counting_full_scans
from ranks import Group, assemble, assert_same
from weightsync import LayoutError, Shard
from weightsync._rank.views import Resolver


@pytest.fixture(scope="module")
def group():
    with Group(4) as group:
        yield group


def resolve(source, writable=True):
    """Without the modules, which cannot be sent between processes."""
    views = Resolver(source, writable=writable).resolve()
    return SimpleNamespace(infos=views.infos, tensors=views.tensors, strategy=views.strategy)


def check(results):
    """Each result is a rank's views and the whole tensors."""
    assert_same(assemble(*(views for views, _ in results)), results[0][1])


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def plain_placements(_, mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    choices = [dt.Replicate(), dt.Shard(0), dt.Shard(1), dt.Shard(-1)]
    source = {
        f"{shape} {placements}": dt.distribute_tensor(numbered(*shape), mesh, placements, src_data_rank=None)
        for shape in [(8, 4, 4), (7, 5, 3), (1, 2, 9)]
        for placements in itertools.product(choices, repeat=mesh.ndim)
    }
    return resolve(source), {name: tensor.full_tensor() for name, tensor in source.items()}


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2), (1, 4)])
def test_even_uneven_and_empty_shards_equal_full_tensor(group, mesh_shape):
    check(group.run(plain_placements, mesh_shape))


def strided_placements(_):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    cases = [
        (line, [_StridedShard(0, split_factor=2)]),
        (line, [_StridedShard(1, split_factor=3)]),
        (square, [_StridedShard(0, split_factor=2), dt.Shard(0)]),
        (square, [dt.Shard(0), _StridedShard(1, split_factor=2)]),
        (square, [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]),
    ]
    source = {
        f"{shape} {placements}": dt.distribute_tensor(numbered(*shape), mesh, placements, src_data_rank=None)
        for shape in [(24, 24), (13, 7), (3, 2)]
        for mesh, placements in cases
    }
    return resolve(source), {name: numbered(*tensor.shape) for name, tensor in source.items()}


def test_strided_shards_become_several_boxes(group):
    check(group.run(strided_placements))


def on_two_ranks(_):
    mesh = DeviceMesh("cpu", [3, 1])
    matrix = dt.distribute_tensor(numbered(5, 2), mesh, [dt.Shard(0)], src_data_rank=None)
    scalar = dt.distribute_tensor(torch.tensor(3.0), mesh, [dt.Replicate()], src_data_rank=None)
    return resolve([Shard("w", matrix, (1, 0), (6, 2)), Shard("s", scalar, (), ())]).infos


def test_ranks_outside_the_mesh_hold_empty_shards(group):
    boxes = [[(info.shape, info.offset, info.extent) for info in rank] for rank in group.run(on_two_ranks)]
    assert boxes[0] == boxes[2] == [((6, 2), (0, 0), (0, 0)), ((1,), (0,), (0,))]
    assert boxes[3] == [((6, 2), (1, 0), (3, 2)), ((1,), (0,), (1,))]
    assert boxes[1] == [((6, 2), (4, 0), (2, 2)), ((1,), (0,), (1,))]


def refusals(_):
    mesh = init_device_mesh("cpu", (4,))
    with pytest.raises(LayoutError, match=r"w has the placement Partial.*redistribute"):
        resolve({"w": dt.DTensor.from_local(torch.ones(2), mesh, [dt.Partial()])})
    with pytest.raises(LayoutError, match=r"w has shape \(8,\).*local tensor has shape \(3,\)"):
        resolve({"w": dt.DTensor.from_local(torch.ones(3), mesh, [dt.Shard(0)], shape=(8,), stride=(1,))})
    model = fully_shard(nn.Sequential(nn.Linear(4, 4)), mesh=mesh)
    resolve(model[0])
    model.unshard()
    with pytest.raises(LayoutError, match="weight is a gathered copy"):
        resolve(model[0])


def test_what_has_no_boxes_is_refused(group):
    group.run(refusals)


def changed_placement(_):
    mesh, local = init_device_mesh("cpu", (4,)), torch.ones(2, 2)
    source = {"w": dt.DTensor.from_local(local, mesh, [dt.Shard(0)])}
    resolver = Resolver(source, writable=True)
    views = resolver.resolve()
    assert resolver.resolve() is views
    source["w"] = dt.DTensor.from_local(local, mesh, [dt.Shard(1)])
    assert resolver.resolve().infos[0].offset == (0, 2 * dist.get_rank())


def test_a_new_placement_of_the_same_memory_is_seen(group):
    group.run(changed_placement)


def changed_dtensors(_):
    mesh = init_device_mesh("cpu", (4,))
    model = fully_shard(nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 16)), mesh=mesh)
    weight = model[0].weight
    changes = [
        lambda: setattr(weight, "_local_tensor", torch.ones(4, 4)),
        lambda: setattr(weight._local_tensor, "data", torch.ones(4, 4)),
        lambda: weight.requires_grad_(False),
        lambda: setattr(weight._spec, "mesh", DeviceMesh("cpu", [3, 2, 1, 0])),
    ]
    resolvers = [Resolver(source, writable=False) for source in (model, model.state_dict)]
    for resolver in resolvers:
        resolver.resolve()
    model.unshard()
    with counting_full_scans() as scans:
        for resolver in resolvers:
            resolver.resolve()
    assert not scans
    for change in changes:
        before = resolvers[0].resolve()
        change()
        after, fresh = resolvers[0].resolve(), Resolver(model, writable=False).resolve()
        facts = [(views.infos, views.traits, views.addresses) for views in (before, after, fresh)]
        assert facts[0] != facts[1] == facts[2]
    weight._spec.placements = (dt.Partial(),)
    with pytest.raises(LayoutError, match="Partial"):
        resolvers[0].resolve()


def test_an_fsdp2_module_is_resharded_without_a_full_scan_and_its_changes_are_seen(group):
    group.run(changed_dtensors)


def fsdp_over_tensor_parallel(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    cases = [(8, dt.Shard(0)), (7, dt.Shard(0)), (5, dt.Shard(1)), (8, _StridedShard(0, split_factor=2))]
    model = nn.ParameterList(
        dt.distribute_tensor(numbered(rows, 4), mesh["tp"], [placement], src_data_rank=None)
        for rows, placement in cases
    )
    whole = nn.Module()
    for name, parameter in model.named_parameters():
        whole.register_parameter(name, parameter)
    fully_shard(whole, mesh=mesh["dp"])
    return resolve(whole), {str(index): numbered(rows, 4) for index, (rows, _) in enumerate(cases)}


def test_fsdp2_over_tensor_parallel_shards(group):
    check(group.run(fsdp_over_tensor_parallel))


def fused_experts(_, dim):
    sizes = {"hidden_size": 8, "intermediate_size": 5, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=3, vocab_size=11, **sizes)
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(config)
    expected = assemble(resolve(model))
    mesh = init_device_mesh("cpu", (4,))
    experts = model.model.layers[0].mlp.experts
    for name, parameter in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(dt.distribute_tensor(parameter.data, mesh, [dt.Shard(dim)])))
    for module in model.model, model:
        fully_shard(module, mesh=mesh, ignored_params=set(experts.parameters()))
    return resolve(model), expected


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_fused_experts_split_by_name_under_any_sharding(group, dim):
    results = group.run(fused_experts, dim)
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in results[0][1]
    assert len({frozenset(info.name for info in views.infos) for views, _ in results}) == 1
    check(results)


def write_after_forward(_, reshard_after_forward, prefetch):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))

    model, wanted, inputs = build(0), build(1), torch.ones(1, 4)
    options = {"mesh": init_device_mesh("cpu", (4,)), "mp_policy": MixedPrecisionPolicy(torch.float64)}
    fully_shard(model[0], reshard_after_forward=reshard_after_forward, **options)
    fully_shard(model, **options)
    resolver = Resolver(model, writable=True)
    with torch.no_grad():
        model(inputs)
        before = resolver.resolve()
        model(inputs)
        if prefetch:
            model[0].unshard(async_op=True)
        views = resolver.resolve()
        assert views is before
        assert views.strategy == "fsdp2"
        for info, tensor in zip(views.infos, views.tensors, strict=True):
            assert info.dtype == "float32"
            tensor.copy_(wanted.get_parameter(info.name).narrow(0, info.offset[0], info.extent[0]))
        assert torch.equal(model(inputs), wanted.double()(inputs.double()))


@pytest.mark.parametrize(("reshard", "prefetch"), [(True, False), (False, False), (2, False), (True, True)])
def test_an_fsdp2_engine_keeps_no_stale_copy(group, reshard, prefetch):
    group.run(write_after_forward, reshard, prefetch)
