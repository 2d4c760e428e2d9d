"""A rank's own view of its tensors: what is listed, what is noticed, and what is refused."""

import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from weightsync import LayoutError, Shard
from weightsync._rank.views import Resolver, ShardInfo


def resolve(source, writable=True):
    return Resolver(source, writable=writable).resolve()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2, bias=False)
        self.register_buffer("count", torch.tensor(7))
        self.register_buffer("table", torch.ones(4), persistent=False)
        self.register_buffer("absent", None)
        self.register_module("nothing", None)

    def get_extra_state(self):
        return {"note": 1}


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.state_dict(), lambda m: lambda: m, lambda m: m.state_dict]
)
def test_parameters_and_persistent_buffers_are_listed(form):
    model = Stateful()
    views = resolve(form(model))
    assert views.infos == (
        ShardInfo("count", "int64", (1,), (0,), (1,), 0),
        ShardInfo("linear.weight", "float32", (2, 3), (0, 0), (2, 3), 1),
    )
    assert views.strategy == ""
    views.tensors[0].fill_(9)
    assert model.count == 9


def test_shards_keep_their_boxes_even_when_empty():
    memory = torch.zeros(4, 6)
    views = resolve(
        [
            Shard("w", memory[1:3, ::2].t(), [5, torch.tensor(1)], torch.Size([8, 3])),
            Shard("w", memory[:0, :3], (8, 0), (8, 3)),
            Shard("w", memory[:0, :3], (8, 0), (8, 3)),
            Shard("s", memory[0, 0], (), ()),
        ]
    )
    assert views.infos == (
        ShardInfo("w", "float32", (8, 3), (5, 1), (3, 2), 0),
        ShardInfo("w", "float32", (8, 3), (8, 0), (0, 3), 1),
        ShardInfo("w", "float32", (8, 3), (8, 0), (0, 3), 2),
        ShardInfo("s", "float32", (1,), (0,), (1,), 3),
    )
    assert [tensor.shape for tensor in views.tensors] == [info.extent for info in views.infos]
    views.tensors[0].copy_(torch.arange(1, 7).view(3, 2))
    assert memory[1:3].tolist() == [[1, 0, 3, 0, 5, 0], [2, 0, 4, 0, 6, 0]]


def test_every_name_of_a_tied_tensor_points_at_the_first():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), shared)
    model[2].weight = nn.Parameter(shared.weight.data)
    assert [info.view for info in resolve(model).infos] == [0, 1, 0, 0]


def test_a_transpose_or_another_dtype_is_no_tie():
    w = torch.zeros(2, 2)
    views = resolve({"a": w, "b": w.t(), "c": w.view(torch.int32), "d": w[:]}, writable=False)
    assert [info.view for info in views.infos] == [0, 1, 2, 0]


class Watchful(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} reached the subclass")


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.zeros(2, 3)


@pytest.mark.parametrize("resolve_inside", [False, True])
@pytest.mark.parametrize("write_inside", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        made_in_inference_mode,
        lambda: nn.Parameter(torch.zeros(2, 3)),
        lambda: torch.zeros(3, 2, requires_grad=True).t(),
        lambda: Watchful(torch.zeros(2, 3)),
    ],
)
def test_views_are_plain_and_writable_in_any_mode(make, resolve_inside, write_inside):
    tensor = make()
    with torch.inference_mode(resolve_inside):
        (view,) = resolve({"w": tensor}).tensors
    assert type(view) is torch.Tensor
    assert not view.requires_grad
    with torch.inference_mode(write_inside):
        view[1].fill_(2)
    with torch._C.DisableTorchFunctionSubclass():
        assert tensor.tolist() == [[0, 0, 0], [2, 2, 2]]


def test_unchanged_memory_gives_the_same_object():
    memory = torch.zeros(4, 4)
    resolver = Resolver(lambda: [Shard("w", memory[:2], (0, 0), (2, 4))], writable=True)
    views = resolver.resolve()
    memory.add_(1)
    assert resolver.resolve() is views


def reallocate(model):
    storage = model[0].weight.untyped_storage()
    storage.resize_(2 * storage.nbytes())


def swap(model):
    model[0].weight, model[1].weight = model[1].weight, model[0].weight


CHANGES = {
    "new data": lambda m: setattr(m[0].weight, "data", torch.ones(4, 4)),
    "new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(torch.ones(4, 4))),
    "new module": lambda m: m.__setitem__(0, nn.Linear(4, 4)),
    "added module": lambda m: m.append(nn.Linear(4, 4)),
    "added buffer": lambda m: m.register_buffer("b", torch.ones(1)),
    "removed parameter": lambda m: setattr(m[1], "bias", None),
    "transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.t()),
    "shortened": lambda m: setattr(m[0].weight, "data", m[0].weight.data[:2]),
    "reinterpreted": lambda m: setattr(
        m[0].weight.requires_grad_(False), "data", m[0].weight.view(torch.int32)
    ),
    "cast": lambda m: m.bfloat16(),
    "tied": lambda m: setattr(m[1], "weight", m[0].weight),
    "swapped": swap,
    "reallocated": reallocate,
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    resolver = Resolver(model, writable=True)
    before = resolver.resolve()
    CHANGES[change](model)
    after = resolver.resolve()
    assert (before.infos, before.addresses) != (after.infos, after.addresses)
    assert after.infos == resolve(model).infos
    assert all(map(torch.Tensor.is_set_to, after.tensors, model.state_dict().values()))


@pytest.mark.parametrize("index", [0, 255, 256, 599])
def test_a_change_is_seen_anywhere_among_many_tensors(index):
    source = {str(n): torch.zeros(2, 2) for n in range(600)}
    resolver = Resolver(source, writable=True)
    before = resolver.resolve()
    source[str(index)].t_()
    turned = resolver.resolve()
    source[str(index)] = source[str(index)].view(torch.int32)
    assert turned.addresses != before.addresses
    assert resolver.resolve().infos[index].dtype == "int32"


def test_scanning_many_tensors_sets_off_no_collection_of_older_objects():
    resolver = Resolver({str(n): torch.zeros(1) for n in range(20_000)}, writable=True)
    resolver.resolve()
    gc.collect()
    before = gc.get_stats()
    for _ in range(3):
        resolver.resolve()
    assert gc.get_stats()[1:] == before[1:]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_by_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(LayoutError):
            resolve([])
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_the_collector_stays_on_if_another_thread_ends_its_pause_first(monkeypatch):
    monkeypatch.setattr(gc, "isenabled", lambda: False)  # as it was a moment ago
    resolve({"w": torch.zeros(1)})
    monkeypatch.undo()
    enabled = gc.isenabled()
    gc.enable()
    assert enabled


def test_new_storage_at_an_old_address_is_a_change():
    memory = bytearray(16)
    source = {"w": torch.frombuffer(memory, dtype=torch.float32)}
    resolver = Resolver(source, writable=True)
    before = resolver.resolve()
    source["w"] = torch.frombuffer(memory, dtype=torch.float32)
    assert resolver.resolve().addresses != before.addresses


def test_a_moved_box_is_seen():
    offset = [0]
    resolver = Resolver([Shard("w", torch.zeros(2), offset, [4])], writable=True)
    before = resolver.resolve()
    offset[0] = 2
    assert (before.infos[0].offset, resolver.resolve().infos[0].offset) == ((0,), (2,))


def test_the_resolver_keeps_no_memory_alive():
    model = nn.Linear(4, 4)
    resolver = Resolver(model, writable=True)
    infos = resolver.resolve().infos
    storage = weakref.ref(model.weight.untyped_storage())
    assert storage() is not None
    model.weight.data = torch.ones(4, 4)
    assert storage() is None
    assert resolver.resolve().infos is infos


def test_freed_memory_is_refused_until_it_is_back():
    weight = torch.zeros(8)[4:]
    resolver = Resolver({"w": weight}, writable=True)
    resolver.resolve()
    weight.untyped_storage().resize_(0)
    for _ in range(2):
        with pytest.raises(LayoutError, match="w needs 32 bytes of storage and has 0"):
            resolver.resolve()
    assert weight.untyped_storage().nbytes() == 0
    weight.untyped_storage().resize_(32)
    assert resolver.resolve().tensors[0].is_set_to(weight)


def box(offset, shape):
    return [Shard("w", torch.zeros(2, 3), offset, shape)]


REFUSED = {
    "no tensors": lambda: nn.ReLU(),
    "has no tensors": lambda: [],
    "type Tensor": lambda: torch.zeros(2),
    "type generator": lambda: nn.Linear(1, 1).parameters(),
    "type NoneType": lambda: lambda: None,
    "type str": lambda: "model",
    "Item 0 .* Tensor": lambda: [torch.zeros(2)],
    "w has type list": lambda: {"w": [1.0]},
    "name 3 is not a string": lambda: {3: torch.zeros(1)},
    "name None is not a string": lambda: [Shard(None, torch.zeros(1), (0,), (1,))],
    "name is empty": lambda: {"": torch.zeros(1)},
    "1026 bytes": lambda: {"é" * 513: torch.zeros(1)},
    "not valid Unicode": lambda: {"\ud800": torch.zeros(1)},
    "Two tensors .* name a.w": lambda: {"a.w": torch.zeros(1), "a._orig_mod.w": torch.zeros(1)},
    "w .* outside it on axis 1": lambda: box((0, 1), (2, 3)),
    "w .* same number of axes": lambda: box((0,), (6,)),
    r"w .* offset \(-1, 0\)": lambda: box((-1, 0), (2, 3)),
    r"w .* offset \(0.0, 0\). Use integers": lambda: box((0.0, 0), (2, 3)),
    r"w .* offset \(True, 0\). Use integers": lambda: box((True, 0), (3, 3)),
    "w .* over 63 bits": lambda: box((0, 0), (2**63, 3)),
    "w .* one integer per axis": lambda: box(0, (2, 3)),
    r"w give two shapes, \(4, 3\) and \(5, 3\)": lambda: box((0, 0), (4, 3)) + box((2, 0), (5, 3)),
    "w have two dtypes": lambda: [*box((0, 0), (4, 3)), Shard("w", torch.zeros(2, 3).half(), (2, 0), (4, 3))],
    "w has 9 axes": lambda: {"w": torch.zeros([1] * 9)},
    "weight is on the meta device": lambda: nn.Linear(2, 2, device="meta"),
    "weight belongs to a lazy module": lambda: nn.LazyLinear(2),
    "w has the layout torch.sparse_coo": lambda: {"w": torch.eye(2).to_sparse()},
    "w has the layout torch.sparse_csr": lambda: {"w": torch.eye(2).to_sparse_csr()},
    "w is quantized": lambda: {"w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)},
    "w is a nested tensor": lambda: {"w": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])},
    "weight is a nested": lambda: {
        "weight": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).byte()
    },
    "w is of the tensor subclass TwoTensor": lambda: {"w": TwoTensor(torch.ones(2), torch.ones(2))},
    "w is a lazily conjugated": lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()},
    "w is a lazily negated": lambda: {"w": torch.ones(2, dtype=torch.complex64).conj().imag},
    "w is torch.complex128": lambda: {"w": torch.ones(2, dtype=torch.complex128)},
}


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("message", REFUSED)
def test_bad_sources_are_refused_by_name(message, writable):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls several of these tensor kinds experimental
        source = REFUSED[message]()
    with pytest.raises(LayoutError, match=message):
        resolve(source, writable)


def test_the_limits_themselves_are_accepted():
    assert resolve({"n" * 1024: torch.zeros([1] * 8)}).infos[0].shape == (1,) * 8


def test_optional_packages_are_not_imported():
    script = (
        "import sys, torch; from weightsync._rank.views import Resolver;"
        "Resolver(torch.nn.Linear(2, 2), writable=True).resolve();"
        "assert not {'transformers', 'peft', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
