"""snapshot, reset and compare, called by hand."""

import math
import os
import time

import pytest
import torch
from safetensors.torch import load_file

import weightsync
from checked import Derived, bytes_of
from harness import (
    MIB,
    bits,
    cluster,
    eventually,
    held,
    metric,
    overwrite,
    part,
    same,
    size,
    snapshot,
    weights,
)
from weightsync import CheckError, Publisher, Shard, Subscriber

pytestmark = pytest.mark.sanitized


def failure(checker):
    with pytest.raises(CheckError) as caught:
        checker.compare()
    return caught.value, {mismatch.tensor: mismatch for mismatch in caught.value.report.mismatches}


def test_a_sync_of_ones_own_is_checked_with_no_trainer():
    engine = weights(1)
    saved = snapshot(engine)
    with cluster() as c, Subscriber(engine) as subscriber:
        taken = subscriber.checker.snapshot()
        assert (taken.tensors, taken.bytes) == (3, size(engine))
        assert size(engine) <= held(c.agents[0], "checker") <= size(engine) + 8192
        subscriber.checker.reset()
        overwrite(engine, saved)
        assert subscriber.checker.compare().result == "passed"
        assert held(c.agents[0], "checker") == 0
        assert metric(c.agents[0], "checks_total", kind="compare", result="passed") == 1
        assert subscriber.update().version == 0


def test_a_skipped_scale_is_left_alone_and_one_flipped_bit_is_located():
    whole = {"scale": torch.tensor(0.5), "w": torch.full((6, 4), 2.0)}
    shards = part(whole, 1, 2)
    with (
        cluster(checker={"skip": ["sca*"]}),
        Subscriber(shards, replica="r", rank=1, world_size=2) as subscriber,
    ):
        assert subscriber.checker.snapshot().skipped == ("scale",)
        subscriber.checker.reset()
        assert whole["scale"] == 0.5
        whole["w"].fill_(2.0)
        bits(whole["w"])[4, 1] ^= 1 << 22
        error, found = failure(subscriber.checker)
    assert found == {"w": weightsync.Mismatch("w", 1, 1, 12, (4, 1), 1.0, 1.0, "unknown", None)}
    assert error.report.skipped == ("scale",)
    assert 'rank 1 of replica "default/r"' in str(error)
    assert "w: 1 of 12 elements, first at [4, 1], max error 1, mean error 1" in str(error)


DTYPES = [
    *(torch.bool, torch.complex64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def test_a_reset_changes_every_element_of_every_dtype_and_the_snapshot_is_no_alias():
    values = torch.tensor([0.0, 1.0, 1.5, -1.25]).repeat(300)
    engine = {str(dtype): values.abs().to(dtype) for dtype in DTYPES}
    saved = snapshot(engine)
    with cluster(), Subscriber(engine) as subscriber:
        subscriber.checker.snapshot()
        subscriber.checker.reset()
        subscriber.checker.reset()
        error, found = failure(subscriber.checker)
        assert {name: (m.count, m.cause) for name, m in found.items()} == dict.fromkeys(
            engine, (1200, "scrambled")
        )
        assert "still scrambled, so never synced" in str(error)
        for name, tensor in engine.items():
            if not tensor.is_complex():
                errors = (tensor.double() - saved[name].double()).abs()
                assert errors.isfinite().all()
                assert (found[name].max_error, found[name].mean_error) == pytest.approx(
                    (errors.max().item(), errors.mean().item())
                ), name
        subscriber.checker.restore()
        assert same(engine, saved)


def test_errors_are_torchs_for_any_bits():
    generator = torch.Generator().manual_seed(0)
    engine = {f"{dtype}/{i}": torch.ones(1).to(dtype) for dtype in DTYPES[2:] for i in range(40)}
    with cluster(), Subscriber(engine) as subscriber:
        subscriber.checker.snapshot()
        for tensor in engine.values():
            tensor.view(torch.uint8).random_(generator=generator)
        _, found = failure(subscriber.checker)
    for name, tensor in engine.items():
        error = abs(tensor.double().item() - 1)
        assert (found[name].max_error if name in found else 0) == (
            math.inf if math.isnan(error) else error
        ), name


def test_bits_are_compared_and_not_values():
    engine = {"w": torch.tensor([0.0, math.nan, math.inf])}
    with cluster(), Subscriber(engine) as subscriber:
        subscriber.checker.snapshot()
        engine["w"][0] = -0.0
        _, found = failure(subscriber.checker)
    assert (found["w"].count, found["w"].first_index, found["w"].max_error) == (1, (0,), 0)


@pytest.mark.parametrize("refreshed", [True, False])
def test_a_derived_buffer_passes_only_if_it_was_refreshed(refreshed):
    trainer, engine = Derived(1), Derived(1)
    weightsync.skip_check(engine.table)
    with cluster(), Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh if refreshed else None)
        publisher.publish()
        assert subscriber.checker.snapshot().skipped == ("rotary_inv_freq", "table")
        subscriber.checker.reset()
        assert "after the checker's reset" in subscriber.update().reason
        if refreshed:
            assert subscriber.checker.compare().tensors == 3
        else:
            error, found = failure(subscriber.checker)
            assert {name: mismatch.cause for name, mismatch in found.items()} == {"norms": "scrambled"}
            assert "Refresh it in after_update" in str(error)
            subscriber.checker.restore()
        assert bytes_of(engine) == bytes_of(trainer)


def test_a_pass_releases_the_snapshot_and_a_failure_keeps_it():
    engine = weights(1)
    with cluster() as c, Subscriber(engine) as subscriber:
        checker = subscriber.checker
        for call in checker.compare, checker.restore:
            with pytest.raises(CheckError, match="has no snapshot"):
                call()
        checker.snapshot()
        bits(engine["big"])[599, 2047] ^= 1
        for _ in range(2):
            assert failure(checker)[1]["big"].first_index == (599, 2047)
        assert held(c.agents[0], "checker") >= size(engine)
        bits(engine["big"])[599, 2047] ^= 1
        checker.compare()
        with pytest.raises(CheckError, match="has no snapshot"):
            checker.compare()


@pytest.mark.parametrize("shape", [(8, 8), (1000, 700), (3, 5, 7)])
@pytest.mark.parametrize("backwards", [False, True])
def test_a_transposed_tensor_is_recognised(shape, backwards):
    tensor = torch.randn(shape)
    with cluster(), Subscriber({"w": tensor}) as subscriber:
        subscriber.checker.snapshot()
        matrices = tensor.view(tensor.mT.shape) if backwards else tensor
        tensor.copy_(matrices.mT.clone().reshape(shape))
        assert failure(subscriber.checker)[1]["w"].cause == "transposed"


def test_swaps_are_recognised_and_a_copy_is_not_one():
    engine = {name: torch.randn(600, 1024) for name in "abcdef"}
    engine["a"][:300] = engine["b"][:300]
    saved = snapshot(engine)
    with cluster(), Subscriber(engine) as subscriber:
        subscriber.checker.snapshot()
        overwrite(engine, {name: saved[source] for name, source in zip("abcdef", "badecc", strict=True)})
        engine["e"].add_(1)
        _, found = failure(subscriber.checker)
    assert {name: m.swapped_with for name, m in found.items() if m.cause == "swapped"}.items() >= {
        ("a", "b"),
        ("b", "a"),
    }
    assert found["d"].cause == found["e"].cause == "unknown"


def test_marks_follow_the_memory_into_views_and_ties():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(5)))
    model[1].weight = model[0].weight
    weightsync.skip_check(model[2])
    model[3].weight._skip_weight_check = True
    saved = snapshot(model.state_dict())
    targets = [model, lambda: [Shard(name, p[1:], (1, 0), (4, 4)) for name, p in model.named_parameters()]]
    with cluster(checker={"skip": ["0.*"]}):
        for target in targets:
            with Subscriber(target) as subscriber:
                assert set(subscriber.checker.reset().skipped) >= {"0.weight", "2.weight", "3.weight"}
                changed = [name for name, t in model.state_dict().items() if not torch.equal(t, saved[name])]
                assert changed == ["4.weight"]
                subscriber.checker.restore()
        with Subscriber(model.state_dict()) as subscriber:
            assert "2.weight" in subscriber.checker.snapshot().skipped
    with pytest.raises(weightsync.SpecError, match="a tensor or a module, not str"):
        weightsync.skip_check("0.weight")


def test_what_no_sync_could_bring_back_is_compared_and_not_scrambled():
    model = torch.nn.Linear(4, 4)
    model.register_buffer("bias_view", model.bias.detach()[1:], persistent=False)
    model.register_buffer("expanded", torch.ones(1).expand(5), persistent=False)
    model.register_buffer("sparse", torch.eye(3).to_sparse(), persistent=False)
    model.register_buffer("empty", torch.empty(0), persistent=False)
    bias = model.bias.clone()
    with cluster(transfer={"exclude": ["bias"]}), Subscriber(model) as subscriber:
        assert subscriber.checker.snapshot().skipped == ("sparse",)
        subscriber.checker.reset()
        assert torch.equal(model.bias, bias)
        assert list(failure(subscriber.checker)[1]) == ["weight"]
        model.bias.data[3] += 1
        model.expanded = torch.ones(6)
        causes = {name: mismatch.cause for name, mismatch in failure(subscriber.checker)[1].items()}
        assert causes == {
            "weight": "scrambled",
            "bias": "unknown",
            "bias_view": "unknown",
            "expanded": "gone",
        }


@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_a_reset_alone_loses_nothing_even_when_no_node_holds_the_version(mode):
    trainer, engine = Derived(1), Derived(0)
    with cluster(transfer={"mode": mode}) as c:
        agent = c.agents[0]
        publisher, subscriber = Publisher(trainer), Subscriber(engine, after_update=engine.refresh)
        publisher.publish()
        subscriber.update()
        eventually(lambda: mode == "Delta" or held(agent, "staging") == 0)
        subscriber.checker.reset()
        assert metric(agent, "replica_ready") == 0
        with pytest.raises(CheckError, match="has no snapshot"):
            subscriber.checker.compare()
        report = subscriber.update()
        assert bytes_of(engine) == bytes_of(trainer)
        assert ("the engine's own copy" in report.reason) == (mode == "Full")
        assert (report.verified, held(agent, "checker"), metric(agent, "replica_ready")) == ("memory", 0, 1)


@pytest.mark.parametrize(
    "calls",
    [
        "snapshot reset update compare update",
        "snapshot reset compare update",
        "snapshot reset update update",
        "snapshot step update reset update",
        "reset expire update",
        "reset reset hang_up update",
        "snapshot reset update expire step update",
    ],
)
def test_no_order_of_calls_leaves_a_table_scrambled_for_good(calls):
    trainer, engine = Derived(1), Derived(1)
    with cluster(timeout="1s", checker={"keepFailedSnapshot": "1s"}) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, after_update=engine.refresh)
        actions = {
            "snapshot": subscriber.checker.snapshot,
            "reset": subscriber.checker.reset,
            "compare": lambda: failure(subscriber.checker),
            "update": subscriber.update,
            "step": lambda: (trainer.step(), publisher.publish()),
            "expire": lambda: eventually(lambda: held(c.agents[0], "checker") == 0),
            "hang_up": subscriber._session.hang_up,
        }
        publisher.publish()
        for call in calls.split():
            actions[call]()
        assert bytes_of(engine) == bytes_of(trainer)


def test_scrambled_memory_is_not_taken_for_a_snapshot():
    engine = weights(1)
    saved = snapshot(engine)
    with cluster(), Subscriber(engine) as subscriber:
        subscriber.checker.reset()
        with pytest.raises(weightsync.SpecError, match="is still scrambled in big"):
            subscriber.checker.snapshot()
        overwrite(engine, saved)
        subscriber.checker.snapshot()
        assert subscriber.checker.compare().result == "passed"


def test_a_call_that_is_refused_leaves_the_replica_ready():
    with cluster(hostMemory={"limit": "16Mi"}) as c, Publisher(weights(1, rows=4096)) as publisher:
        subscriber = Subscriber(weights(0, rows=4096))
        publisher.publish(will_serve=True)
        with publisher.serving():
            subscriber.update()
        for call in subscriber.checker.reset, subscriber.checker.restore:
            with pytest.raises((weightsync.BudgetError, CheckError)):
                call()
            assert metric(c.agents[0], "replica_ready") == 1


def test_a_scrambled_engine_is_never_told_that_all_is_well():
    with cluster(timeout="300ms"), Subscriber(weights(1)) as subscriber:
        subscriber.checker.reset()
        with pytest.raises(weightsync.Timeout, match="for version 1"):
            subscriber.update()


@pytest.mark.parametrize("call", ["snapshot", "reset"])
def test_a_copy_that_cannot_fit_is_refused_and_the_engine_is_intact(call):
    engine = weights(1, rows=16384)
    saved = snapshot(engine)
    with cluster(hostMemory={"limit": "32Mi"}) as c, Subscriber(engine, replica="r") as subscriber:
        with pytest.raises(
            weightsync.BudgetError, match=r'needs 64.0 MiB .*32.0 MiB. Holders: rank 0 .*"default/r"'
        ):
            getattr(subscriber.checker, call)()
        assert same(engine, saved)
        assert held(c.agents[0]) <= 32 * MIB
        assert subscriber.update().version == 0


@pytest.mark.parametrize("ending", ["failed", "forgotten", "closed"])
def test_no_snapshot_stays_for_the_whole_run(ending):
    with cluster(timeout="1s", checker={"keepFailedSnapshot": "1s" if ending != "closed" else "1h"}) as c:
        subscriber = Subscriber(weights(1))
        start = time.monotonic()
        subscriber.checker.snapshot()
        subscriber.checker.reset()
        if ending == "failed":
            failure(subscriber.checker)
        assert held(c.agents[0], "checker") > 0
        if ending == "closed":
            subscriber.close()
        eventually(lambda: held(c.agents[0], "checker") == 0)
        if ending != "closed":
            assert time.monotonic() - start >= 1
            with pytest.raises(CheckError, match=r"released after spec\.checker\.keepFailedSnapshot"):
                subscriber.checker.compare()


def test_a_failed_snapshot_is_saved_as_safetensors(tmp_path):
    engine = {
        "flags": torch.tensor([True, False, True]),
        **weights(3),
        "fp8": torch.ones(5).to(torch.float8_e5m2),
    }
    engine["tied"] = engine["small"]
    engine['a "naïve" name'] = torch.randn(6, 4, dtype=torch.float64).T
    saved = snapshot(engine)
    with cluster(), Subscriber(engine) as subscriber:
        with pytest.raises(CheckError, match="has no snapshot"):
            subscriber.checker.save(tmp_path / "none")
        subscriber.checker.snapshot()
        subscriber.checker.reset()
        failure(subscriber.checker)
        for path, says in [
            (tmp_path, "is a folder"),
            (tmp_path / "no/file", "No such file"),
            (3, "must be a path"),
        ]:
            with pytest.raises(weightsync.SpecError, match=says):
                subscriber.checker.save(path)
        subscriber.checker.save(tmp_path / "snapshot.safetensors")
        assert len(failure(subscriber.checker)[1]) == 6
    loaded = load_file(tmp_path / "snapshot.safetensors")
    assert {name: (t.dtype, t.shape) for name, t in loaded.items()} == {
        name: (t.dtype, t.shape) for name, t in saved.items()
    }
    assert same(loaded, saved)
    assert os.listdir(tmp_path) == ["snapshot.safetensors"]


def test_a_ranks_part_is_saved_under_its_box(tmp_path):
    whole = {"w": torch.randn(6, 4)}
    with cluster(), Subscriber(part(whole, 1, 2), replica="r", rank=1, world_size=2) as subscriber:
        subscriber.checker.snapshot()
        subscriber.checker.save(str(tmp_path / "part"))
    assert same(load_file(tmp_path / "part"), {"w[3:6, 0:4]": whole["w"][3:]})
