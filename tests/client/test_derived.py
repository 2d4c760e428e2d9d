"""An engine's views of its weights need nothing, and its copies of them are refreshed where they are."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import weightsync
from engine_doubles import ModelDouble, checkpoint, receiver
from harness import cluster, nudge, poison, same, snapshot
from weightsync import Publisher, Subscriber
from weightsync.frameworks.receiver import Settings
from weightsync.layouts import Manifest, discover


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class Deriving(ModelDouble):
    """Its loader, its `finalise` and its first forward pass each keep copies, as engines' do."""

    def __init__(self, state):
        super().__init__({})
        self.impl = types.SimpleNamespace(sinks=None)
        self.register_buffer("offset", torch.empty_like(self.norm), persistent=False)
        self.doubled, self.wide = torch.empty_like(self.norm), None
        self.load_weights(state.items())
        self.finalise()

    def load_weights(self, weights):
        for name, tensor in weights:
            super().load_weights([(name, tensor)])
            if name == "norm":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(lambda: self.offset.copy_(self.norm).add_(1)).result()
                self.doubled.copy_(self.norm).mul_(2)
            elif name in ("0.q", "0.k"):
                self.rebound = self.qk0.t().contiguous()

    def finalise(self):
        self.keys, self.values = map(parameter, self.out0.data.t().split(8, 1))
        self.fused = parameter(torch.cat([self.out0, self.out1]))
        self.impl.sinks = self.out1[0].float()

    def forward(self):
        if self.wide is None:
            self.wide = self.out1.float()
        return self

    def copies(self):
        names = "offset", "doubled", "rebound", "fused", "wide"
        return {name: getattr(self, name) for name in names} | {"sinks": self.impl.sinks}

    def addresses(self):
        return [tensor.data_ptr() for tensor in (*self.parameters(), *self.copies().values())]


def assert_fresh(engine, state):
    fresh = Deriving(state)()
    assert same(engine.state_dict() | engine.copies(), fresh.state_dict() | fresh.copies())


@pytest.mark.parametrize("audit", [{}, {"audit": "Startup"}, {"audit": "Periodic", "auditEvery": 1}], ids=str)
def test_a_found_layout_refreshes_copies_with_no_hook_of_the_users(audit):
    trainer, engine = checkpoint(0), Deriving(checkpoint(0))()
    before, addresses = snapshot(engine.copies()), engine.addresses()
    layout = discover(
        engine, Manifest(trainer), torch.bfloat16, engine.load_weights, finalise=engine.finalise
    )
    assert same(engine.copies(), before)
    with cluster(checker=audit), Subscriber(layout) as subscriber, Publisher(trainer) as publisher:
        for version in 1, 2, 3:
            publisher.publish(version - 1)
            report = subscriber.update()
            assert report.verified == "memory"
            if audit.get("auditEvery") or (audit and version == 1):
                assert report.audit.result == "passed"
            assert_fresh(engine, trainer)
            nudge(trainer, version, 0.5)
    assert engine.addresses() == addresses
    assert not any(torch.equal(copy, before[name]) for name, copy in engine.copies().items())


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("reason", ["", "it repacks"], ids=["in_place", "loader"])
def test_copies_are_refreshed_after_a_wake(reason, published):
    engine = Deriving(checkpoint(0))
    rank = receiver(engine, reason=reason, finalise=engine.finalise)
    addresses = engine().addresses()
    with cluster():
        rank.join(Settings())
        rank.sleep(discard=True)
        poison(engine), poison(engine.copies())
        if published:
            Publisher(checkpoint(1)).publish()
        rank.wake(weights=True, generating=True)
        assert_fresh(engine, checkpoint(int(published)))
        rank.close()
    if not reason:
        assert engine.addresses() == addresses


def test_copies_stay_where_they_are_when_a_layout_is_proven_on_dummy_weights():
    engine = Deriving(checkpoint(5))()
    rank, before = receiver(engine, dummy=True, finalise=engine.finalise), engine.copies()
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        assert rank.update().verified == "memory"
        rank.close()
    assert_fresh(engine, checkpoint(1))
    assert [name for name, copy in engine.copies().items() if copy is not before[name]] == []


def test_views_are_left_out_behind_a_loader_too():
    engine = Deriving(checkpoint(0))
    layout = discover(
        engine, Manifest(checkpoint(0)), torch.bfloat16, engine.load_weights, reason="it repacks"
    )
    names = {shard.name for shard in layout()}
    assert {"engine.out0", "engine.fused", "engine.keys", "engine.values"} & names == {
        "engine.out0",
        "engine.fused",
    }


def test_a_loader_that_would_do_harm_if_run_again_is_given_the_trainers_tensors():
    class Scaling(Deriving):
        def load_weights(self, weights):
            super().load_weights(weights)
            self.scale.mul_(2)

    engine = Scaling(checkpoint(0))()
    rank = receiver(engine, finalise=engine.finalise)
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        assert rank.update().verified == "loader-input"
        rank.close()
    fresh = Scaling(checkpoint(1))()
    assert same(engine.state_dict() | engine.copies(), fresh.state_dict() | fresh.copies())


class AtTheEnd(ModelDouble):
    def load_weights(self, weights):
        weights = dict(weights)
        super().load_weights(weights.items())
        if weights.keys() == checkpoint(0).keys():
            self.made = self.norm * 2


class Strict(ModelDouble):
    def load_weights(self, weights):
        weights = dict(weights)
        super().load_weights((name, weights[name]) for name in checkpoint(0))
        self.made = self.norm * 2


class InTwoSteps(ModelDouble):
    """`finalise` reads no parameter, but only what the loader has derived."""

    def load_weights(self, weights):
        super().load_weights(weights)
        self.halfway = self.norm * 2

    def finalise(self):
        self.made = self.halfway + 1


class InTwoStepsInPlace(InTwoSteps):
    def load_weights(self, weights):
        ModelDouble.load_weights(self, weights)
        if not hasattr(self, "halfway"):
            self.register_buffer("halfway", torch.empty_like(self.norm), persistent=False)
        self.halfway.copy_(self.norm)


class Nested(ModelDouble):
    def load_weights(self, weights):
        super().load_weights(weights)
        kernel = vars(self).setdefault("kernel", types.SimpleNamespace(caches=({"norm": [None]},)))
        kernel.caches[0]["norm"][0] = self.norm * 2

    @property
    def made(self):
        return self.kernel.caches[0]["norm"][0]


class KeepsItsInput(ModelDouble):
    def load_weights(self, weights):
        for name, tensor in weights:
            super().load_weights([(name, tensor)])
            if name == "norm":
                self.inputs = {"norm": (tensor,)}

    @property
    def made(self):
        return self.inputs["norm"][0]


@pytest.mark.parametrize("quirks", [{}, {"norm": torch.neg}], ids=["copied", "computed"])
@pytest.mark.parametrize("kind", [AtTheEnd, Strict, InTwoSteps, InTwoStepsInPlace, Nested, KeepsItsInput])
def test_however_an_engine_derives_a_tensor_it_is_as_a_fresh_engines(kind, quirks):
    def started(seed):
        engine = kind(checkpoint(seed), **quirks)
        getattr(engine, "finalise", bool)()
        return engine

    engine = started(0)
    rank = receiver(engine, finalise=getattr(engine, "finalise", None))
    assert torch.equal(engine.made, started(0).made)
    with cluster(), Publisher(trainer := checkpoint(0)) as publisher:
        rank.join(Settings())
        for seed in 1, 2:
            trainer.update(checkpoint(seed))
            publisher.publish()
            rank.update()
            assert same(engine.state_dict(), started(seed).state_dict())
            assert torch.equal(engine.made, started(seed).made)
        rank.close()


def test_casts_of_constants_buffers_and_childrens_weights_and_transposes_are_refreshed():
    def build(state):
        model = nn.ModuleDict({"proj": nn.Linear(3, 4, dtype=torch.bfloat16)})
        model.register_buffer("bias", torch.empty(5).bfloat16())
        model.load_state_dict(state)
        return model

    def first_forward(model):
        model.proj.wide = model.proj.bias.detach().float()
        model.casts = model.bias.float(), model.proj.weight.detach().t().contiguous()
        return {"constant": model.proj.wide, "buffer": model.casts[0], "child": model.casts[1]}

    trainer = {"proj.weight": torch.randn(4, 3), "proj.bias": torch.ones(4), "bias": torch.randn(5)}
    engine = build(trainer)
    layout = discover(
        engine, Manifest(trainer), torch.bfloat16, lambda w: engine.load_state_dict(dict(w), strict=False)
    )
    copies = first_forward(engine)
    trainer = {name: torch.randn_like(tensor) for name, tensor in trainer.items()}
    with cluster(), Subscriber(layout) as subscriber:
        Publisher(trainer).publish()
        subscriber.update()
    assert same(copies, first_forward(build(trainer)))


def test_a_tensor_that_only_happens_to_equal_a_parameter_is_no_copy():
    state = checkpoint(0) | {"norm": torch.ones(16).bfloat16()}
    engine = ModelDouble(state)
    engine.ones = torch.ones(16)
    with (
        cluster(),
        Subscriber(discover(engine, Manifest(state), torch.bfloat16, engine.load_weights)) as subscriber,
    ):
        Publisher(checkpoint(1)).publish()
        subscriber.update()
    assert torch.equal(engine.norm, checkpoint(1)["norm"])
    assert (engine.ones == 1).all()


def test_a_parameter_that_reaches_beyond_a_synced_one_is_refused_by_name():
    engine, flat = ModelDouble(checkpoint(0)), torch.zeros(24).bfloat16()
    engine.norm, engine.beyond = parameter(flat[:16]), parameter(flat[8:])
    layout = discover(engine, Manifest(checkpoint(0)), torch.bfloat16, engine.load_weights)
    with cluster(), pytest.raises(weightsync.LayoutError, match="beyond"), Subscriber(layout):
        Publisher(checkpoint(1)).publish()
