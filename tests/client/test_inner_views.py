"""A parameter or buffer that lies inside a synced tensor follows it, and some tensors need no counterpart."""

import pytest
import torch
from torch import nn

from harness import cluster, nudge, poison, same, snapshot
from lora_models import adapt
from weightsync import LayoutError, Publisher, Shard, Subscriber
from weightsync.shard import Ignored

pytestmark = pytest.mark.sanitized


def attention(seed, kind=None, split=8):
    """As multi-latent attention keeps the halves of one projection."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({"kv": nn.Linear(32, 64, bias=False)})
    keys, values = model.kv.weight.data.T.view(32, 4, 16).split([split, 16 - split], dim=-1)
    views = {"keys": keys.permute(1, 2, 0), "values": values.transpose(0, 1), "all": model.kv.weight.data.T}
    for name, view in views.items() if kind else ():
        if kind == "parameter":
            model.register_parameter(name + "_view", nn.Parameter(view, requires_grad=False))
        else:
            model.register_buffer(name + "_view", view)
    return model


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
@pytest.mark.parametrize("sides", ["engine", "both", "trainer"])
def test_views_follow_through_deltas_audits_and_sleep(kind, sides):
    trainer = attention(1, None if sides == "engine" else kind)
    engine = attention(2, None if sides == "trainer" else kind)
    with cluster(checker={"audit": "Periodic", "auditEvery": 2}):
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        for _ in range(4):
            nudge(trainer.kv.state_dict(), 1)
            publisher.publish()
            report = subscriber.update()
            assert same(engine.kv.state_dict(), trainer.kv.state_dict())
            assert (report.elements, report.verified) == (64 * 32, "memory")
            assert subscriber.offload().tags["weights"] <= engine.kv.weight.nbytes
            poison(engine)
        assert report.audit.result == "passed"


def test_views_are_no_obstacle_to_a_loader():
    trainer, engine = attention(1), attention(2, "parameter")
    with cluster():
        subscriber = Subscriber(engine, load=lambda pairs: engine.load_state_dict(dict(pairs), strict=False))
        Publisher(trainer).publish()
        subscriber.update()
    assert same(engine.state_dict(), attention(1, "parameter").state_dict())


@pytest.mark.parametrize(
    ("trainer", "exclude"),
    [
        (lambda: {name: t.clone() for name, t in attention(1, "buffer").state_dict().items()}, []),
        (lambda: attention(1, "buffer", split=4), []),
        (lambda: attention(1, "buffer"), ["kv.weight"]),
    ],
)
def test_a_view_that_would_not_get_the_trainers_values_is_refused(trainer, exclude):
    engine = attention(2, "buffer")
    with cluster(transfer={"exclude": exclude}):
        subscriber = Subscriber(engine)
        with pytest.raises(LayoutError, match=r"holds keys_view inside the memory of kv\.weight"):
            Publisher(trainer()).publish(), subscriber.update()
    assert same(engine.state_dict(), attention(2, "buffer").state_dict())


@pytest.mark.parametrize(
    ("adapted", "advice"), [("outer", "only has to follow"), ("inner", "merges an adapter")]
)
def test_a_merge_into_one_of_two_weights_that_share_memory_is_refused(adapted, advice):
    def build():
        model = nn.ModuleDict({"outer": nn.Linear(8, 8, bias=False), "inner": nn.Linear(8, 4, bias=False)})
        model.inner.weight.data = model.outer.weight.data[:4]
        return model

    trainer = adapt(build(), target_modules=[adapted], init_lora_weights=False)
    with cluster(lora={"mode": "Merged"}):
        subscriber = Subscriber(build())
        with pytest.raises(LayoutError, match=rf"holds inner\.weight inside the memory.*{advice}"):
            Publisher(trainer).publish(), subscriber.update()


@pytest.mark.parametrize("self_kept", [False, True])
def test_an_optional_shard_sleeps_through_a_change_to_a_trainer_that_lacks_it(self_kept):
    first, second = {"target": torch.randn(8), "draft": torch.randn(8)}, {"target": torch.randn(8)}
    engine = {name: torch.zeros(8) for name in first}
    draft = Shard("draft", engine["draft"], (0,), (8,), optional=True, self_kept=self_kept)
    with cluster():
        subscriber = Subscriber([Shard("target", engine["target"], (0,), (8,)), draft])
        with Publisher(first) as publisher:
            publisher.publish()
            subscriber.update()
        subscriber.offload()
        for tensor in engine.values():
            tensor.fill_(7)
        Publisher(second).publish()
        subscriber.update()
    assert same(engine, second | {"draft": torch.full((8,), 7.0) if self_kept else first["draft"]})


@pytest.mark.parametrize("trained", [["draft"], []])
def test_an_optional_shard_is_written_if_the_trainer_has_it_and_an_ignored_name_needs_no_place(trained):
    trainer = {name: torch.randn(8) for name in ["target", "unused", *trained]}
    engine = {name: torch.randn(8) for name in ("target", "draft")}
    before = snapshot(engine)
    shards = [Shard(name, tensor, (0,), (8,), optional=name == "draft") for name, tensor in engine.items()]
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}):
        subscriber = Subscriber([*shards, Ignored.named("unused"), Ignored.named("absent")])
        Publisher(trainer).publish()
        assert subscriber.update().audit.result == "passed"
        subscriber.offload()
        poison(engine)
        subscriber.update()
    assert same(engine, {name: trainer.get(name, before[name]) for name in engine})
