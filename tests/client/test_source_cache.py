"""The cache of an unchanged source, which must never differ from a full scan."""

import contextlib
import functools
import gc
import random
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import peft
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from full_scans import counting_full_scans
from weightsync import LayoutError, Shard
from weightsync._rank.sources import abi, pattern
from weightsync._rank.sources.parts import Spelling
from weightsync._rank.views import Resolver
from weightsync.shard import Ignored, Loaded, Spelt


def plain():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))
    model[2]._modules = OrderedDict(model[2]._modules, last=nn.Linear(4, 4))
    model[0].register_buffer("table", torch.ones(4, 4), persistent=False)
    return model


def adapted():
    def config():
        return peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["3"])

    model = peft.get_peft_model(plain(), config())
    model.add_adapter("other", config())
    return model


def mapping():
    return {**{f"w{n}": torch.zeros(4, 4) for n in range(5)}, "_extra_state": {}}


def shards():
    listed = [Shard(f"w{n}", torch.zeros(4, 4), [0, 0], (8, 8)) for n in range(4)]
    return [*listed, Loaded("kept", torch.zeros(4, 4), (0, 0), [4, 4])]


def fresh_shards(listed):
    return [Shard(shard.name, shard.tensor.detach(), tuple(shard.offset), shard.shape) for shard in listed]


# Each makes what is changed, and then the source that shows it.
SOURCES = {
    "module": (plain, lambda model: model),
    "peft": (adapted, lambda model: model),
    "state dict": (plain, lambda model: model.state_dict),
    "mapping": (mapping, lambda held: held),
    "proxy": (mapping, MappingProxyType),
    "shards": (shards, lambda held: held),
    "new shards": (shards, lambda held: lambda: fresh_shards(held)),
}


def tensors_of(held):
    if isinstance(held, nn.Module):
        return [*held.parameters(), *held.buffers()]
    values = held.values() if isinstance(held, dict) else [shard.tensor for shard in held]
    return [value for value in values if isinstance(value, torch.Tensor)]


def change_tensor(rng, held):
    """May return how to undo a change that makes the source unusable."""
    tensor = rng.choice(tensors_of(held))
    data, storage = tensor.data, tensor.untyped_storage()
    size, grad = storage.nbytes(), tensor.requires_grad

    def assign(value):
        tensor.requires_grad_(grad and value.is_floating_point()).data = value

    def free():
        storage.resize_(0)
        return lambda: storage.resize_(size)

    def negate():
        torch._C._set_neg(tensor, True)
        return lambda: torch._C._set_neg(tensor, False)

    same_width = {torch.float32: torch.int32, torch.int32: torch.float32}.get(data.dtype, data.dtype)
    changes = [
        lambda: assign(data.clone()),
        lambda: assign(data.t()),
        lambda: assign(data[1:] if data.ndim else data[None]),
        lambda: assign(data[:-1] if data.ndim else data),
        lambda: assign(data.flatten()),
        lambda: assign(data.view(same_width)),
        lambda: assign(data.bfloat16()),
        lambda: tensor.requires_grad_(not grad and data.is_floating_point()),
        lambda: tensor.set_(data.clone()),
        lambda: storage.resize_(size + 64),
        lambda: data.zero_(),
        free,
        negate,
    ]
    with torch.no_grad():
        chosen = rng.choice(changes)
        undo = chosen()
    return undo if chosen in (free, negate) else None


def change_module(rng, model):
    if isinstance(model, peft.PeftModel) and rng.random() < 0.4:
        # Without set_adapter, which also changes requires_grad.
        layers = [module for module in model.modules() if "_active_adapter" in vars(module)]
        layer, active = rng.choice(layers), [rng.choice(["default", "other"])]
        if isinstance(layer._active_adapter, list):
            layer._active_adapter[:] = active
        else:
            layer._active_adapter = active
        return
    module = rng.choice([module for module in model.modules() if type(module) in (nn.Linear, nn.Sequential)])
    name = rng.choice("abc")
    changes = [
        lambda: module.register_parameter("p" + name, nn.Parameter(torch.zeros(4, 4))),
        lambda: module.register_parameter("p" + name, rng.choice(list(model.parameters()))),
        lambda: module.register_parameter("p" + name, None),
        lambda: module._parameters.pop("bias", None),
        lambda: module.register_buffer("b" + name, torch.zeros(4), persistent=rng.random() < 0.5),
        lambda: module._non_persistent_buffers_set.symmetric_difference_update(module._buffers),
        lambda: module.add_module("m" + name, rng.choice([nn.Linear(2, 2), nn.ReLU(), None])),
        lambda: module._modules.pop("m" + name, None),
        lambda: setattr(module, "_parameters", dict(reversed(module._parameters.items()))),
        lambda: [
            m._modules.move_to_end("last", name == "a") for m in model.modules() if "last" in m._modules
        ],
    ]
    rng.choice(changes)()


def change_mapping(rng, held):
    key = rng.choice([key for key in held if key != "_extra_state"])
    changes = [
        lambda: held.update({f"w{rng.randrange(9)}": torch.zeros(4, 4)}),
        lambda: held.update({key: held[key].detach()}),
        lambda: held.update({key: nn.Parameter(held[key].data, requires_grad=False)}),
        lambda: held.update({key: held.pop(key)}),
        lambda: held.update({key + "x": held.pop(key)}),
        lambda: len(held) > 3 and held.pop(key),
    ]
    rng.choice(changes)()


def change_shards(rng, held):
    at = rng.randrange(len(held))
    old = held[at]

    def put(shard):
        held[at] = shard

    changes = [
        lambda: put(Shard(old.name + "x", old.tensor, old.offset, old.shape)),
        lambda: put(Shard(old.name, torch.zeros(4, 4), [0, 0], (8, rng.choice([8, 9])))),
        lambda: put(Loaded(old.name, old.tensor, old.offset, old.shape, rng.random() < 0.5)),
        lambda: put(Shard(old.name, old.tensor, old.offset, old.shape, optional=not old.optional)),
        lambda: put(Ignored(old.name, old.tensor, old.offset, old.shape)),
        lambda: isinstance(old.offset, list) and old.offset.__setitem__(0, rng.randrange(4)),
        lambda: held.append(Shard(f"n{rng.random()}", torch.zeros(2), (0,), (2,))),
        lambda: len(held) > 2 and held.pop(),
        held.reverse,
    ]
    rng.choice(changes)()


def outcome(resolver):
    try:
        views = resolver.resolve()
    except LayoutError as error:
        return str(error)
    found = views.found
    return (
        (views.infos, views.traits, views.addresses, views.strategy, views.shards),
        [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in (*views.tensors, *found.tensors)],
        (found.names, found.modules, found.prefixes, found.adapted, found.buffers, found.loaded),
    )


@pytest.mark.parametrize("kind", SOURCES)
def test_a_resolver_agrees_with_a_fresh_one_after_random_changes(kind):
    make, show = SOURCES[kind]
    rng, quick = random.Random(kind), 0
    for _ in range(12):
        held = make()
        source = show(held)
        resolver = Resolver(source, writable=False)
        resolver.resolve()
        others = {dict: change_mapping, list: change_shards}.get(type(held), change_module)
        for _ in range(10):
            undo = rng.choice([change_tensor, others])(rng, held)
            expected = outcome(Resolver(source, writable=False))
            assert outcome(resolver) == expected
            with counting_full_scans() as scans:
                assert outcome(resolver) == expected
            quick += not scans
            if undo:
                undo()
                outcome(resolver)
    assert quick > 50


def test_a_shards_spelling_is_cached_and_followed():
    tensor, aliases = torch.zeros(4), ["old"]
    resolver = Resolver(
        lambda: [
            Spelt("w", tensor, (0,), (4,), spelling=Spelling(aliases=((aliases[0], 2),))),
            Ignored.named("unused"),
        ],
        writable=True,
    )
    first = resolver.resolve()
    with counting_full_scans() as scans:
        assert resolver.resolve() is first
    assert not scans
    aliases[0] = "new"
    assert resolver.resolve().infos[0].spelling.aliases == (("new", 2),)


class Counter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["module", "peft", "mapping", "proxy", "shards"])
def test_an_unchanged_source_costs_no_torch_call_and_gives_the_same_objects(kind):
    make, show = SOURCES[kind]
    resolver = Resolver(show(make()), writable=True)
    views = resolver.resolve()
    before = views.infos, views.traits, views.addresses
    del views
    with Counter() as counter, counting_full_scans() as scans:
        views = resolver.resolve()
        assert views.found.tensors
    assert (counter.calls, scans) == (0, [])
    assert list(map(id, (views.infos, views.traits, views.addresses))) == list(map(id, before))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_match_leaks_no_reference_whether_it_passes_or_fails(kind):
    make, show = SOURCES[kind]
    held = make()
    resolver, tensors = Resolver(show(held), writable=True), tensors_of(held)
    watched = [held, *tensors, *(held.modules() if isinstance(held, nn.Module) else held)]
    resolver.resolve()
    before = list(map(sys.getrefcount, watched))
    for _ in range(3):
        resolver.resolve()
        tensors[-1].data = tensors[-1].data.clone()
        resolver.resolve()
    assert list(map(sys.getrefcount, watched)) == before


def test_only_views_keep_what_has_left_the_source():
    model = plain()
    resolver = Resolver(model, writable=True)
    resolver.resolve()
    views = resolver.resolve()
    gone = [weakref.ref(value) for value in (model[0], model[0].weight, model[0].weight.untyped_storage())]
    del model[0]
    assert all(reference() is not None for reference in gone)
    del views
    gc.collect()
    assert [reference() for reference in gone] == [None] * 3


def test_a_source_that_changed_at_every_call_becomes_quick_again():
    source = mapping()
    resolver = Resolver(source, writable=True)
    for _ in range(20):
        source["w0"] = torch.zeros(4, 4)
        resolver.resolve()
    with counting_full_scans() as scans:
        for _ in range(20):
            resolver.resolve()
    assert len(scans) < 8


def test_a_tensor_that_loses_its_strided_memory_is_refused_without_noise(capfd):
    source = mapping()
    resolver = Resolver(source, writable=True)
    resolver.resolve()
    source["w1"] = source["w1"].to_sparse()
    with pytest.raises(LayoutError, match="w1 has the layout"):
        resolver.resolve()
    assert capfd.readouterr().err == ""


def test_an_unknown_torch_is_scanned_in_full_with_a_warning(monkeypatch, caplog):
    table = abi.torch_table()
    monkeypatch.setattr(abi, "torch_table", lambda: [*table[:-1], 0])  # The dispatch keys are not there.
    monkeypatch.setattr(pattern, "_matcher", functools.cache(pattern._matcher.__wrapped__))
    resolver = Resolver(plain(), writable=True)
    with counting_full_scans() as scans:
        assert resolver.resolve().infos is resolver.resolve().infos
    assert len(scans) == 2
    assert caplog.text.count("cannot read a tensor's negation") == 1


@pytest.mark.parametrize("made", [False, True])
def test_freed_memory_is_noticed_from_another_thread(made):
    model = plain()
    views = Resolver(model, writable=True).resolve()
    if made:
        assert views.tensors
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(views.is_unmoved).result()
        model[3].bias.untyped_storage().resize_(0)
        assert not pool.submit(views.is_unmoved).result()
    with contextlib.nullcontext() if made else pytest.raises(LayoutError, match="moved or freed"):
        assert views.tensors
    assert model[3].bias.untyped_storage().nbytes() == 0


def test_tensors_that_are_made_stand_when_the_source_gets_new_data():
    model = nn.Linear(2, 2)
    views, before = Resolver(model, writable=True).resolve(), model.weight.tolist()
    weight = views.tensors[0]
    model.weight.data = torch.zeros(2, 2)
    assert views.is_unmoved()
    assert weight.tolist() == before
