"""A delta is applied once, in order, and only to the bytes that it was made from."""

import math

import pytest
import torch

from harness import (
    ANY_BITS,
    background,
    bits,
    cluster,
    eventually,
    metric,
    nudge,
    overwrite,
    same,
    scrape,
    size,
    snapshot,
    weights,
)
from weightsync import CheckError, Publisher, Shard, Subscriber
from weightsync._rank.window import Window
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
both = pytest.mark.parametrize("nodes", [1, 2])


@both
@pytest.mark.parametrize("length", [2, 4096], ids=["dense", "sparse"])
@pytest.mark.parametrize("written", [False, True], ids=["before the write", "after the write"])
def test_a_failed_apply_is_not_taken_for_done(nodes, length, written, monkeypatch):
    trainer, engine = torch.zeros(length), torch.full((length,), 9.0)
    # With no read-back to fall back on, only the bookkeeping stands between [1, 2] and [0, 2].
    with cluster(nodes, checker={"verifyEvery": 0}) as c:
        publisher, subscriber = (
            Publisher({"w": trainer}),
            Subscriber({"w": engine}, socket=c.agents[-1].socket),
        )
        publisher.publish()
        subscriber.update()
        trainer[0] = 1
        publisher.publish()

        with monkeypatch.context() as patch:

            def failing(window, batch, real=Window.run):
                if written:
                    real(window, batch)
                raise MemoryError("out of device memory")

            patch.setattr(Window, "run", failing)
            with pytest.raises(MemoryError):
                subscriber.update()
        assert engine[:2].tolist() == [float(written), 0]

        trainer[1] = 2
        publisher.publish()
        assert subscriber.update().version == 3
        assert engine.tolist() == [1, 2] + [0] * (length - 2)


@both
def test_deltas_are_applied_once_and_in_order(nodes):
    """tests/agent/sync/inbox_test.cc does the same to frames on their way between agents."""
    trainer, engine = weights(1), weights(1)
    with cluster(nodes, checker={"verifyEvery": 0}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        start, sent = snapshot(trainer), 0
        for seed in 0, 0, 1:  # The same elements change twice.
            nudge(trainer, seed)
            sent += publisher.publish().wire_bytes
        report = subscriber.update()
        assert (report.version, report.mode, report.wire_bytes) == (4, "delta", sent)
        assert same(engine, trainer)
        assert subscriber.update().wire_bytes == 0
        assert same(engine, trainer)

        # There and back again: the deltas now form a cycle, of which the engine needs nothing.
        end = snapshot(trainer)
        for state in start, end:
            overwrite(trainer, state)
            publisher.publish()
        assert subscriber.update().wire_bytes == 0
        assert same(engine, end)


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("length", [5, 4096], ids=["dense", "sparse"])
def test_bits_are_compared_and_not_values(nodes, dtype, length):
    trainer, engine = torch.zeros(length, dtype=dtype), torch.ones(length, dtype=dtype)
    trainer[1:4] = torch.tensor([math.inf, -math.inf, math.nan])
    with cluster(nodes, checker=ANY_BITS) as c:
        publisher, subscriber = (
            Publisher({"w": trainer}),
            Subscriber({"w": engine}, socket=c.agents[-1].socket),
        )

        def sync():
            changed = publisher.publish().changed
            assert subscriber.update().repaired == 0
            assert torch.equal(bits(engine), bits(trainer))
            return changed

        sync()
        assert sync() == 0  # A NaN is no change, although it differs from itself.
        trainer[0] = -0.0
        assert sync() == 1
        bits(trainer)[3] ^= 1  # Another NaN.
        assert sync() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "arrange", [torch.clone, lambda t: t.t().contiguous().t(), lambda t: t.repeat_interleave(2, 1)[:, ::2]]
)
def test_every_kind_of_nan_and_denormal_keeps_its_bits_under_any_strides(dtype, arrange):
    integers = bits(torch.zeros(1, dtype=dtype)).dtype
    tops = torch.arange(-(2**15), 2**15).view(256, 256) << (8 * dtype.itemsize - 16)
    expected = (tops | (dtype.itemsize > 2)).to(integers)
    trainer, engine = (arrange(each).view(dtype) for each in (expected, torch.zeros_like(expected)))
    with cluster(checker=ANY_BITS):
        subscriber = Subscriber({"w": engine})
        Publisher({"w": trainer}).publish()
        assert subscriber.update().repaired == 0
    assert torch.equal(engine.view(integers), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nans_survive_a_cast_however_the_rows_are_cut(dtype):
    """A vectorised cast and its scalar tail may give different NaNs, so each cut could give other bits."""
    trainer = torch.full((4, 75), -math.nan)
    halves = torch.zeros(4, 37, dtype=dtype), torch.zeros(4, 38, dtype=dtype)
    with cluster(timeout="3s", transfer={"mode": "Full"}, checker=ANY_BITS) as c:
        shards = [Shard("w", halves[0], (0, 0), (4, 75)), Shard("w", halves[1], (0, 37), (4, 75))]
        publisher, subscriber = Publisher({"w": trainer}), Subscriber(shards)
        publisher.publish()
        subscriber.update()
        eventually(lambda: metric(c.agents[0], "host_memory_bytes", tag="staging") == 0)
        for half in halves:
            half.zero_()
        with publisher.serving():
            assert subscriber.update().repaired == 2
    assert all(half.isnan().all() for half in halves)


@both
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_patch_larger_than_a_slot(nodes, dtype):
    trainer, engine = weights(1, dtype=dtype), weights(1, dtype=dtype)
    with cluster(nodes) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 0, share=0.49)
        publisher.publish()
        report = subscriber.update()
        assert (report.mode, report.repaired) == ("delta", 0)
        assert report.wire_bytes < size(trainer) / 3
        assert same(engine, trainer)


@both
def test_a_replica_that_lags_past_the_held_deltas_gets_whole_pieces_and_is_told_why(nodes):
    trainer, engine = weights(1, rows=8), weights(1, rows=8)
    with cluster(nodes) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        for step in range(70):
            nudge(trainer, step)
            publisher.publish()
        report = subscriber.update()
        assert same(engine, trainer)
        assert (report.mode, "no delta leads" in report.reason) == ("full", True)
        assert metric(c.agents[-1], "fallbacks_total", reason="no_base") == 1


@pytest.mark.parametrize(("mode", "nodes"), [("Delta", 1), ("Delta", 2), ("Full", 1), ("Full", 2)])
@pytest.mark.parametrize("share", [0.02, 1.0], ids=["sparse", "dense"])
def test_a_slow_reader_gets_the_version_it_began_while_newer_ones_overwrite_the_store(mode, nodes, share):
    trainer, engine = weights(1), weights(0)
    with cluster(nodes, transfer={"mode": mode}) as c:
        publisher = Publisher(trainer)

        def publish_twice():
            for step in range(2):
                nudge(trainer, step, share)
                background(publisher.publish).result()

        hooks = [publish_twice, lambda: None]
        subscriber = Subscriber(engine, socket=c.agents[-1].socket, before_update=lambda: hooks.pop(0)())
        publisher.publish()
        assert subscriber.update().version == 1
        assert same(engine, weights(1))
        assert subscriber.update().version == 3
        assert same(engine, trainer)
        eventually(lambda: sum(metric(agent, "host_memory_bytes", tag="staging") for agent in c.agents) == 0)


@both
def test_a_piece_whose_delta_has_been_dropped_is_not_reported_as_a_delta(nodes):
    trainer, engine = weights(1), weights(1)
    with cluster(nodes) as c:
        publisher = Publisher(trainer)
        with Subscriber(engine, socket=c.agents[-1].socket) as subscriber:
            publisher.publish()
            subscriber.update()
        eventually(lambda: "weightsync_replica_ready" not in scrape(c.agents[0]))
        nudge(trainer, 0)
        assert publisher.publish().mode == "delta"
        eventually(lambda: metric(c.agents[0], "host_memory_bytes", tag="staging") == 0)
        report = Subscriber(engine, socket=c.agents[-1].socket).update()
        assert (report.mode, "no delta leads" in report.reason) == ("full", True)
        assert metric(c.agents[-1], "fallbacks_total", reason="no_base") == 1
        assert metric(c.agents[-1], "transfer_bytes_total", mode="delta") == 0
        assert same(engine, trainer)


def test_one_new_tensor_does_not_make_a_delta_a_full_update():
    trainer, engine = weights(1), weights(0)
    with cluster(transfer={"exclude": ["small"]}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        c.configure({"default": {}})
        nudge(trainer, 0)
        published, updated = publisher.publish(), subscriber.update()
        assert (published.mode, updated.mode, published.changed) == ("delta", "delta", None)
        assert "no snapshot to compare 300 elements" in published.reason
        assert "1 piece came whole" in updated.reason
        assert same(engine, trainer)


@pytest.mark.parametrize(("rate", "whole"), [("125M", False), ("50G", True)])
def test_pieces_go_whole_where_the_link_makes_that_faster(rate, whole):
    trainer, engine = weights(1), weights(0)
    with Agent(flags=["--link-rate", rate, "--threads", "1"]) as sender, Agent() as receiver:
        configure([sender, receiver], {"default": None})
        publisher = Publisher(trainer, socket=sender.socket)
        subscriber = Subscriber(engine, socket=receiver.socket)
        publisher.publish()
        subscriber.update()
        for share, expected in (0.1, whole), (0.0005, False):
            nudge(trainer, 2, share)
            reports = publisher.publish(), subscriber.update()
            assert same(engine, trainer)
            assert [report.wire_bytes > 0.9 * size(trainer) for report in reports] == [expected] * 2
            assert ["46.6 GiB a second" in report.reason for report in reports] == [expected] * 2
        assert metric(sender, "fallbacks_total", reason="fast_link") == whole


def test_a_fast_link_keeps_the_deltas_that_undo_a_publish_where_no_copy_fits():
    trainer, engine = weights(1, rows=8192), weights(0, rows=8192)
    flags = ["--link-rate", "50G", "--threads", "1", "--memory-limit", str(size(trainer) * 3 // 2)]
    with Agent(flags=flags) as sender, Agent() as receiver:
        configure([sender, receiver], {"default": {"checker": {"rejectNonFinite": True}}})
        publisher = Publisher(trainer, socket=sender.socket)
        subscriber = Subscriber(engine, socket=receiver.socket)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 2)
        assert publisher.publish().wire_bytes < size(trainer) / 10
        committed = snapshot(trainer)

        nudge(trainer, 3)
        trainer["small"][-1] = math.nan
        with pytest.raises(CheckError, match="NaN"):
            publisher.publish()
        late = weights(0, rows=8192)
        assert Subscriber(late, replica="late", socket=receiver.socket).update().version == 2
        assert same(late, committed)


def test_a_pinned_version_survives_a_block_whose_last_piece_has_no_delta():
    """The store is patched piece by piece, and must be whole again when it is set aside."""
    trainer, engine = weights(1, rows=64), weights(0, rows=64)
    with cluster(checker={"rejectNonFinite": True}):
        publisher = Publisher(trainer)
        halves = [
            Shard("big", half, (0, 1024 * n), (64, 2048)) for n, half in enumerate(engine["big"].chunk(2, 1))
        ]
        rest = [
            Shard(name, engine[name], (0,) * engine[name].ndim, engine[name].shape)
            for name in ("small", "count")
        ]
        subscriber = Subscriber(halves + rest)
        publisher.publish()
        first = snapshot(trainer)

        nudge({"left": trainer["big"][:, :1024]}, 2)
        trainer["big"][:, 1024:].neg_()
        trainer["small"][-1] = math.nan
        with pytest.raises(CheckError, match="NaN"):
            publisher.publish()
        assert subscriber.update().version == 1
        assert same(engine, first)
