"""Both LoRA modes, from a PEFT trainer through real agents."""

import contextlib
import copy
from typing import NamedTuple

import peft
import pytest
import torch

import weightsync
from harness import background, cluster, eventually, metric, part, together
from lora_models import (
    OPTIONS,
    Line,
    adapt,
    adapted_line,
    answer,
    base,
    frozen,
    logits,
    nbytes,
    peft_loader,
    set_factors,
    train,
)
from ranks import assert_same
from weightsync._rank.threads import OneThread

NODES = pytest.mark.parametrize("nodes", [1, 2], ids=["one_node", "two_nodes"])
MODES = pytest.mark.parametrize("mode", ["Adapter", "Merged"])
# A base of a few MiB, against which the adapter and the ledger's rounding are small.
LARGE = {"vocab_size": 40_000}


@pytest.fixture(autouse=True)
def one_thread():
    """For models this small, more threads would only spin on CPUs that the agents need."""
    with OneThread():
        yield


class Pair(NamedTuple):
    agents: list
    publisher: weightsync.Publisher
    subscriber: weightsync.Subscriber

    def sync(self, step=None):
        version = self.publisher.publish(step).version
        report = self.subscriber.update()
        assert (report.version, report.repaired) == (version, 0)
        return report

    def memory(self, tag):
        return sum(metric(agent, "host_memory_bytes", tag=tag) for agent in self.agents)


@contextlib.contextmanager
def pair(mode, trainer, engine, nodes=1, spec=None, **options):
    with (
        cluster(nodes, lora={"mode": mode}, **spec or {}) as running,
        weightsync.Subscriber(engine, socket=running.agents[-1].socket, **options) as subscriber,
        weightsync.Publisher(trainer) as publisher,
    ):
        yield Pair(running.agents, publisher, subscriber)


def assert_computes_as(engine, trainer):
    """Exactly if the engine has the adapter, and otherwise as PEFT does, merged or not."""
    if isinstance(engine, peft.PeftModel):
        assert torch.equal(logits(engine), logits(trainer))
    else:
        for reference in trainer, copy.deepcopy(trainer).merge_and_unload():
            torch.testing.assert_close(logits(engine), logits(reference), rtol=0, atol=1e-5)


@NODES
@pytest.mark.parametrize("way", ["in_place", "loader", "merged"])
def test_each_version_is_served_and_empties_the_cache(way, nodes):
    trainer = adapted_line()
    engine = {"in_place": adapted_line(alpha=1), "loader": adapted_line(), "merged": Line()}[way]
    cache = {}
    target, options = ({}, {"load": peft_loader(engine)}) if way == "loader" else (engine, {})
    mode = "Merged" if way == "merged" else "Adapter"
    with pair(mode, trainer, target, nodes, after_update=cache.clear, **options) as job:
        for b, expected in (3.0, 18), (4.0, 24):
            cache.setdefault("prompt", answer(engine))
            set_factors(trainer, b)
            assert job.sync().verified == ("loader-input" if way == "loader" else "memory")
            assert cache.setdefault("prompt", answer(engine)) == expected


@NODES
@pytest.mark.parametrize("way", ["in_place", "loader"])
def test_another_prefix_is_an_error(way, nodes):
    trainer, engine = adapted_line(), adapted_line()
    set_factors(trainer, 3.0)
    if way == "loader":
        target, options = {}, {"load": peft_loader(engine, "base_model.model.language_model.")}
    else:
        target, options = {"proj.weight": engine.proj.base_layer.weight}, {}
        for side in "lora_A", "lora_B":
            target[f"language_model.proj.{side}.weight"] = getattr(engine.proj, side)["default"].weight
    with pair("Adapter", trainer, target, nodes, **options) as job:
        with contextlib.suppress(weightsync.LayoutError):
            job.publisher.publish()
        with pytest.raises(weightsync.LayoutError, match=r"proj\.lora_[AB]"):
            job.subscriber.update()


@NODES
def test_a_hundred_versions_leave_one_adapter_and_the_same_frozen_base(nodes):
    trainer, engine = adapt(base()), adapt(base())
    before = frozen(engine)
    addresses = {name: p.data_ptr() for name, p in engine.named_parameters()}
    with pair("Adapter", trainer, engine, nodes) as job:
        for _ in range(100):
            for parameter in trainer.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(std=0.1)
            assert 0 < job.sync().wire_bytes < 2 * nbytes(trainer, trained=True)
    assert_computes_as(engine, trainer)
    assert list(engine.peft_config) == ["default"]
    assert {name: p.data_ptr() for name, p in engine.named_parameters()} == addresses
    assert_same(frozen(engine), before)
    assert_same(frozen(trainer), before)


@NODES
@pytest.mark.parametrize("scope", ["All", "Adapter"])
@pytest.mark.parametrize("audit", ["Startup", "Periodic"])
def test_an_audit_resends_the_frozen_base_only_if_it_scrambled_it(audit, scope, nodes):
    trainer, engine = adapt(base()), adapt(base())
    size, before = nbytes(trainer, trained=False), frozen(engine)
    checker = {"audit": audit, "auditEvery": 3, "scope": scope}
    with pair("Adapter", trainer, engine, nodes, {"checker": checker}) as job:
        reports = []
        for step in range(7):
            job.publisher.publish(step)
            with job.publisher.serving():
                reports.append(job.subscriber.update())
            assert_computes_as(engine, trainer)
            train(trainer)
    audited = [report for report in reports if report.audit]
    assert len(audited) >= (1 if audit == "Startup" else 2)
    for report in audited:
        assert report.audit.result == "passed"
        assert (report.audit.bytes >= size) == (report.wire_bytes >= size) == (scope == "All")
    assert all(report.wire_bytes < size / 4 for report in reports if not report.audit)
    assert_same(frozen(engine), before)


@NODES
def test_a_startup_audit_of_the_frozen_base_works_from_one_thread(nodes):
    trainer, engine = adapt(base()), adapt(base())
    with pair("Adapter", trainer, engine, nodes, {"checker": {"audit": "Startup", "scope": "All"}}) as job:
        assert job.sync(step=0).audit.result == "passed"
    assert_computes_as(engine, trainer)


def test_an_adapter_unlike_the_engines_own_leaves_the_startup_audit_unproven():
    trainer, engine = adapt(base(), init_lora_weights=False), adapt(base())
    with pair("Adapter", trainer, engine, spec={"checker": {"audit": "Startup"}}) as job:
        assert job.sync(step=0).audit.result == "unproven"
    assert_computes_as(engine, trainer)


@MODES
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.sanitized) if case == "plain" else case for case in OPTIONS]
)
def test_training_reaches_the_engine(mode, case):
    kind, options = OPTIONS[case]
    trainer = adapt(base(**kind), **options)
    engine = base(**kind)
    if mode == "Adapter":
        engine = adapt(engine, **options | {"init_lora_weights": True, "lora_alpha": 1, "alpha_pattern": {}})
    before = frozen(trainer)
    with pair(mode, trainer, engine, nodes=2) as job:
        for _ in range(3):
            earlier = logits(engine)
            train(trainer)
            assert job.sync().verified == "memory"
            assert_computes_as(engine, trainer)
            assert not torch.allclose(logits(engine), earlier, atol=1e-4)
    assert_same(frozen(trainer), before)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({}, {"use_dora": True}),
        (
            {"kind": "mixtral", "num_local_experts": 2},
            {
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
                "alpha_pattern": {"down_proj": 3},
            },
        ),
    ],
    ids=["dora", "target_parameters"],
)
def test_an_engine_takes_the_scaling_of_each_wrapper_and_forgets_doras_cache(kind, options):
    trainer = adapt(base(**kind), **options)
    engine = adapt(base(**kind), **options | {"alpha_pattern": {}})
    with pair("Adapter", trainer, engine) as job, peft.helpers.DoraCaching():
        for _ in range(2):
            logits(engine)
            with peft.helpers.DoraCaching(enabled=False):
                train(trainer)
                expected = logits(trainer)
            job.sync()
            assert torch.equal(logits(engine), expected)


@MODES
def test_a_trainer_is_refused_while_merged_and_accepted_after(mode):
    trainer = adapt(base(), init_lora_weights=False)
    engine = adapt(base()) if mode == "Adapter" else base()
    with pair(mode, trainer, engine) as job:
        job.sync()
        trainer.merge_adapter()
        with pytest.raises(weightsync.LayoutError, match="unmerge_adapter"):
            job.publisher.publish()
        trainer.unmerge_adapter()
        job.sync()
    assert_computes_as(engine, trainer)


def test_an_engine_is_refused_while_disabled_and_accepted_after():
    trainer, engine = adapt(base(), init_lora_weights=False), adapt(base(), lora_alpha=1)
    with pair("Adapter", trainer, engine) as job:
        job.publisher.publish()
        with engine.disable_adapter(), pytest.raises(weightsync.LayoutError, match="disabled"):
            job.subscriber.update()
        job.subscriber.update()
    assert_computes_as(engine, trainer)


@MODES
def test_a_change_of_scaling_alone_reaches_the_engine(mode):
    trainer, engine = adapted_line(), adapted_line() if mode == "Adapter" else Line()
    set_factors(trainer, 3.0)
    with pair(mode, trainer, engine, nodes=2) as job:
        job.sync()
        trainer.proj.set_scale("default", 0.5)
        job.sync()
        assert answer(engine) == 9
        assert (job.subscriber.adapter_config or {}).get("lora_alpha") == (1 if mode == "Adapter" else None)


@pytest.mark.sanitized
@NODES
def test_the_loader_gets_the_whole_adapter_and_the_target_its_frozen_base(nodes):
    options = {"modules_to_save": ["norm"], "use_rslora": True}
    trainer, engine, given = adapt(base(), **options), base(seed=1), []

    def load(weights):
        given.append((job.subscriber.adapter_config, dict(weights)))

    with pair("Adapter", trainer, engine, nodes, load=load) as job:
        for _ in range(3):
            train(trainer)
            assert job.sync().verified == "loader-input"
            config, tensors = given.pop()
            served = peft.get_peft_model(copy.deepcopy(engine), peft.LoraConfig(**config)).eval()
            state = peft.get_peft_model_state_dict(served)
            state |= {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
            assert not peft.set_peft_model_state_dict(served, state).unexpected_keys
            assert_computes_as(served, trainer)
        job.subscriber.update()
        assert given == []


def test_a_loader_with_no_target_is_sent_no_frozen_base():
    trainer, engine = adapt(base(), init_lora_weights=False), adapt(base())
    with pair("Adapter", trainer, {}, nodes=2, load=peft_loader(engine)) as job:
        assert 0 < job.sync().wire_bytes < 2 * nbytes(trainer, trained=True)
    assert_computes_as(engine, trainer)


def test_a_loader_that_fails_is_called_again():
    trainer, engine = adapted_line(), adapted_line()
    set_factors(trainer, 3.0)
    loaders = [peft_loader(engine), next]
    with pair("Adapter", trainer, {}, load=lambda weights: loaders.pop()(weights)) as job:
        with pytest.raises(weightsync.LayoutError, match="must take every tensor"):
            job.sync()
        job.subscriber.update()
    assert answer(engine) == 18


@pytest.mark.sanitized
@NODES
@pytest.mark.parametrize("seed", [0, 1], ids=["same_base", "wrong_base"])
def test_the_frozen_base_is_read_once_sent_if_wrong_and_never_kept(seed, nodes):
    trainer, engine = adapt(base(**LARGE)), adapt(base(seed=seed, **LARGE))
    size = nbytes(trainer, trained=False)
    with pair("Adapter", trainer, engine, nodes) as job:
        first = job.sync()
        assert first.wire_bytes > 0.99 * size if seed else first.wire_bytes < size / 100
        assert_computes_as(engine, trainer)
        eventually(lambda: job.memory("store") + job.memory("staging") < size / 2)

        train(trainer)
        assert job.publisher.publish().elements == nbytes(trainer, trained=True) // 4
        assert job.subscriber.update().wire_bytes < size / 100
        assert job.memory("store") + job.memory("staging") < size / 2
    assert_computes_as(engine, trainer)


@NODES
def test_a_frozen_base_that_is_edited_in_place_is_sent(nodes):
    trainer, engine = adapt(base(**LARGE)), adapt(base(**LARGE))
    with pair("Adapter", trainer, engine, nodes) as job:
        job.sync()
        job.sync()
        trainer.base_model.model.lm_head.weight[7, 3] += 1
        assert 0 < job.sync().wire_bytes < 0.6 * nbytes(trainer, trained=False)
    assert_same(frozen(engine), frozen(trainer))


@MODES
@NODES
@pytest.mark.parametrize("way", ["serving", "publish"])
def test_a_late_joiner_with_a_wrong_frozen_base_is_served(way, mode, nodes):
    trainer = adapt(base())
    early, late = (adapt(base(seed=seed)) if mode == "Adapter" else base(seed=seed) for seed in (0, 1))
    with pair(mode, trainer, early, nodes) as job:
        for _ in range(2):
            train(trainer)
            job.sync()
        with weightsync.Subscriber(late, socket=job.agents[-1].socket) as joiner:
            if way == "serving":
                with job.publisher.serving():
                    joiner.update()
            else:
                joining = background(joiner.update)
                eventually(lambda: job.sync() and joining.done())
                joining.result()
    assert_computes_as(late, trainer)


def test_merged_values_move_as_deltas_and_a_new_adapter_moves_nothing():
    trainer, engine = adapt(base()), base(dtype=torch.bfloat16)
    engine.load_state_dict(base().state_dict())
    with pair("Merged", trainer, engine, nodes=2) as job:
        assert job.sync().wire_bytes == 0
        trainer.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data[5] = 0.1
        assert 0 < job.publisher.publish().changed <= 32
        assert job.subscriber.update().mode == "delta"
    expected = trainer.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(engine.state_dict(), expected, rtol=2**-7, atol=0)


@pytest.mark.sanitized
@pytest.mark.parametrize("transfer", ["Delta", "Full"])
@pytest.mark.parametrize("axis", [0, 1])
def test_merged_boxes_feed_a_two_rank_engine_as_they_do_a_whole_one(transfer, axis):
    trainer = adapt(base(**LARGE), target_modules=["embed_tokens", "lm_head", "q_proj"])
    whole, halves = base(seed=1, **LARGE), base(seed=2, **LARGE)
    with (
        pair("Merged", trainer, whole, 2, {"transfer": {"mode": transfer}}) as job,
        contextlib.ExitStack() as stack,
    ):
        ranks = [
            stack.enter_context(
                weightsync.Subscriber(
                    part(halves.state_dict(), rank, 2, axis),
                    replica="halves",
                    rank=rank,
                    world_size=2,
                    socket=job.agents[rank].socket,
                )
            )
            for rank in range(2)
        ]
        for version in 1, 2:
            train(trainer)
            calls = [lambda rank=rank, version=version: rank.update(version) for rank in ranks]
            assert [report.version for report in together(*calls, job.sync)] == [version] * 3
            assert_same(halves.state_dict(), whole.state_dict())
            assert_computes_as(halves, trainer)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_one_of_two_tied_weights_needs_an_untied_engine(target):
    trainer = adapt(base(tie_word_embeddings=True), target_modules=[target], init_lora_weights=False)
    with pair("Merged", trainer, engine := base()) as job:
        job.sync()
    torch.testing.assert_close(logits(engine), logits(trainer), rtol=0, atol=1e-4)

    refused = pytest.raises(weightsync.LayoutError, match="lm_head")
    with pair("Merged", trainer, base(tie_word_embeddings=True)) as job, refused:
        job.sync()
