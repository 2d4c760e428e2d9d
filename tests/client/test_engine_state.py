"""What an update owes an engine beside its bytes: version counters, the truth about a frozen base, and all
that its own loader does not bring back.
"""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import weightsync
from harness import background, cluster, nudge, part, poison, same, snapshot, weights
from restartable import Nodes
from weightsync import CheckError, Publisher, Shard, Subscriber
from weightsync._rank.offload import spare

ADAPTER = {"lora": {"mode": "Adapter"}}


@pytest.mark.parametrize(
    "form", [lambda model: model, nn.Module.state_dict, lambda model: part(model.state_dict(), 0, 1)]
)
def test_a_write_moves_the_version_counters_before_after_update_runs(form):
    trainer, engine, seen = nn.Linear(8, 8), nn.Linear(8, 8), []
    with (
        cluster(),
        Publisher(trainer) as publisher,
        Subscriber(form(engine), after_update=lambda: seen.append(engine.weight._version)) as subscriber,
    ):
        for change in subscriber.checker.reset, subscriber.checker.restore, None, None:
            nudge(trainer.state_dict(), len(seen), share=0.2)
            publisher.publish()
            before = engine.weight._version
            (change or subscriber.update)()
            assert engine.weight._version > before
        assert seen[-1] == engine.weight._version
        subscriber.update()
        assert seen[-1] == engine.weight._version


def test_an_engine_is_intact_until_something_is_written():
    trainer, engine, failures = weights(1), weights(0), {}

    def hook(name):
        return lambda: failures.pop(name, lambda: None)()

    with cluster(checker={"onFailure": "Halt"}), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, before_update=hook("before"), after_update=hook("after"))
        for name in "before", "after":
            subscriber.update(publisher.publish().version)
            assert subscriber.intact
            nudge(trainer, 1)
            publisher.publish()
            failures[name] = lambda: 1 / 0
            with pytest.raises(ZeroDivisionError):
                subscriber.update()
            assert subscriber.intact == (name == "before")
        subscriber.update()
        engine["small"][0] += 1
        with pytest.raises(CheckError):
            subscriber.update()
        assert not subscriber.intact


def adapted():
    return {"w": torch.randn(700, 1024), "w.lora_A.weight": torch.randn(4, 1024)}


@pytest.mark.parametrize("keep", ["Never", "Always"])
def test_a_write_to_any_element_of_the_frozen_base_reaches_the_engine(keep):
    trainer, engine = adapted(), adapted()
    with cluster(rollouts=[{"keepBase": keep}], **ADAPTER), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine)
        subscriber.update(publisher.publish().version)
        assert publisher.publish().elements == 4 * 1024
        trainer["w"].data[699, 3] += 1
        assert subscriber.update(publisher.publish().version).reason
    assert same(engine, trainer)


def test_the_report_says_that_a_frozen_base_behind_an_empty_target_was_not_checked():
    trainer = adapted()
    with cluster(**ADAPTER), Publisher(trainer) as publisher:
        blind, seeing = Subscriber({}, load=list), Subscriber({"w": trainer["w"].clone()}, load=list)
        for _ in range(2):
            publisher.publish()
            assert "frozen base was not checked" in blind.update().reason
            assert "not checked" not in seeing.update().reason


class Fused(nn.Module):
    """An engine that joins two of the trainer's tensors, and has two that no trainer does."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.ModuleDict({"gate_up": nn.Linear(64, 128, bias=False)})
        self.visual, self.draft = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def places(self):
        gate, up = self.mlp.gate_up.weight.data.chunk(2)
        return {"mlp.gate.weight": gate, "mlp.up.weight": up, "visual.weight": self.visual.weight.data}

    def load(self, pairs):
        for name, tensor in pairs:
            self.places()[name].copy_(tensor)


def discovered(engine):
    del engine.draft
    manifest = weightsync.layouts.Manifest(snapshot(engine.places()))
    return weightsync.layouts.discover(engine, manifest, torch.float32, engine.load, reason="it quantises")


@pytest.mark.parametrize("form", [lambda engine: engine, discovered])
@pytest.mark.parametrize("exclude", [[], ["visual.*"], ["mlp.up.*"]])
def test_a_wake_through_a_loader_brings_back_what_the_loader_does_not(form, exclude):
    trainer, engine = Fused().places(), Fused()
    audit = {"audit": "Periodic", "auditEvery": 1, "skip": ["draft.*"]}
    with cluster(transfer={"exclude": exclude}, checker=audit), Publisher(trainer) as publisher:
        subscriber = Subscriber(form(engine), load=engine.load)
        subscriber.update(publisher.publish().version)
        before = snapshot(engine.state_dict())
        saved = subscriber.offload().tags["weights"]
        poison(engine)
        assert subscriber.update(publisher.publish().version).audit.result == "passed"
    assert same(engine.state_dict(), before)
    assert exclude or saved <= 64 * 64 * 4


def test_a_tensor_that_is_excluded_while_its_loader_sleeps_is_not_left_as_garbage():
    trainer, engine = Fused().places(), Fused()
    with cluster() as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(discovered(engine), load=engine.load)
        subscriber.update(publisher.publish().version)
        subscriber.offload()
        c.configure({"default": {"transfer": {"exclude": ["visual.*"]}}})
        with pytest.raises(CheckError, match=r"no source for engine\.visual\.weight"):
            subscriber.update(publisher.publish().version)


@pytest.mark.parametrize("call", ["offload", "snapshot", "reset", "update"])
@pytest.mark.parametrize("lora", ["None", "Adapter"])
def test_every_call_works_with_a_resident_loader_straight_after_its_agent_restarts(lora, call):
    trainer, base, got = adapted(), torch.zeros(700, 1024), {}
    checker = {"audit": "Periodic", "auditEvery": 1, "scope": "All"}
    with (
        Nodes({"lora": {"mode": lora}, "checker": checker, "rollouts": [{"minReplicas": 0}]}) as nodes,
        Publisher(trainer) as publisher,
        Subscriber([Shard("w", base, (0, 0), base.shape)], load=got.update) as subscriber,
    ):
        subscriber.update(publisher.publish().version)
        nodes.kill(0), nodes.start(0)
        getattr(subscriber if hasattr(subscriber, call) else subscriber.checker, call)()
        if call == "offload":
            base.zero_()
        trainer["w.lora_A.weight"] += 1
        with publisher.serving():
            subscriber.update(publisher.publish().version)
    assert same(got | {"w": base}, trainer)


def test_buffers_that_are_not_plain_memory_come_back_at_a_wake():
    trainer, engine = nn.Linear(4, 4), nn.Linear(4, 4)
    engine.register_buffer("sparse", torch.eye(3).to_sparse(), persistent=False)
    engine.register_buffer("wide", torch.ones(3, dtype=torch.complex128), persistent=False)
    with cluster(), Publisher(trainer) as publisher, Subscriber(engine) as subscriber:
        subscriber.update(publisher.publish().version)
        subscriber.offload()
        engine.sparse.values().fill_(7), engine.wide.fill_(7)
        subscriber.update()
    assert torch.equal(engine.sparse.to_dense(), torch.eye(3))
    assert engine.wide.tolist() == [1, 1, 1]


def in_part(engine, name, tensor):
    engine[name][: len(tensor) - 1].copy_(tensor[:-1])


def by_columns(engine, name, tensor):
    for place, half in zip(engine[name].chunk(2, 1), tensor.chunk(2, 1), strict=True):
        place.copy_(half)


def onto_itself(engine, name, tensor):
    engine[name] = engine[name].clone()


def on_a_thread(engine, name, tensor):
    background(engine[name].copy_, tensor).result()


def anew(engine, name, tensor):
    engine[name] = tensor.clone()


@pytest.mark.parametrize(
    ("write", "saved"),
    [(in_part, True), (by_columns, False), (onto_itself, True), (on_a_thread, True), (anew, False)],
)
def test_an_offload_saves_what_the_loader_was_not_seen_to_write_anew(write, saved):
    trainer, engine = {"w": torch.randn(16, 8)}, {"own name": torch.randn(16, 8)}
    with cluster(), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, load=lambda pairs: [write(engine, "own name", t) for _, t in pairs])
        subscriber.update(publisher.publish().version)
        before = snapshot(engine)
        assert subscriber.offload().tags["weights"] == 16 * 8 * 4 * saved
        poison(engine)
        subscriber.update()
    assert same(engine, before)


@pytest.mark.parametrize("write", [by_columns, in_part])
def test_when_its_copy_is_lost_with_the_agent_the_loader_must_bring_a_tensor_back(monkeypatch, write):
    monkeypatch.setattr(spare, "MAX_BYTES", 100)
    trainer, engine = {"w": torch.randn(16, 8)}, {"w": torch.randn(16, 8)}
    with (
        Nodes({}) as nodes,
        Subscriber(engine, load=lambda pairs: [write(engine, *p) for p in pairs]) as subscriber,
    ):
        subscriber.offload()
        poison(engine)
        nodes.kill(0), nodes.start(0)
        Publisher(trainer).publish()
        with (
            pytest.raises(CheckError, match="no source for w")
            if write is in_part
            else contextlib.nullcontext()
        ):
            subscriber.update()
    assert same(engine, trainer) == (write is by_columns)


def test_watching_a_load_does_not_import_torchs_compiler_inside_the_pause():
    program = """
import sys, torch, weightsync
engine = {"w": torch.zeros(4, 4)}
with weightsync.local(), weightsync.Publisher({"w": torch.ones(4, 4)}) as publisher:
    subscriber = weightsync.Subscriber(engine, load=lambda pairs: [engine[n].copy_(t) for n, t in pairs])
    subscriber.update(publisher.publish().version)
    print("torch._dynamo" in sys.modules, subscriber.offload().tags["weights"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False 0\n"
