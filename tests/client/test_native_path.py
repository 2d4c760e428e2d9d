"""Whole calls on the rank library: what they cost, and what a faulty rank costs."""

import mmap
import multiprocessing
import os
import signal
import struct
import time

import pytest
import torch
from torch.overrides import TorchFunctionMode

import weightsync
from harness import (
    MIB,
    background,
    cluster,
    held,
    metric,
    nudge,
    part,
    same,
    size,
    snapshot,
    together,
    weights,
)
from weightsync import Publisher, Subscriber
from weightsync._rank.executors.lists import RESULT, Op, aligned
from weightsync._rank.executors.runner import Runner
from weightsync._rank.window import Window

pytestmark = pytest.mark.sanitized

STEP_BYTES, CHANGES_AT = 48, 24  # See agent/executor/list.h.


class TorchCalls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.fixture
def meddle(monkeypatch):
    """Has the ranks' batches go through a function, which is given the window, the batch and its own run."""
    windows = {}

    def construct(self, descriptor, length, *, writable, real=Window.__init__):
        real(self, descriptor, length, writable=writable)
        windows[id(self)] = mmap.mmap(descriptor, length)

    def meddle(patch, function, real=Window.run):
        patch.setattr(
            Window, "run", lambda self, batch: function(windows[id(self)], batch, lambda: real(self, batch))
        )

    monkeypatch.setattr(Window, "__init__", construct)
    return meddle


@pytest.mark.parametrize("rows", [16, 2048])
def test_a_delta_of_four_tensors_makes_few_torch_calls(rows):
    trainer = {f"w{number}": torch.randn(rows, 1024).bfloat16().float() for number in range(4)}
    engine = {name: torch.zeros(rows, 1024, dtype=torch.bfloat16) for name in trainer}
    with cluster(2) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        publisher.publish()
        subscriber.update()
        for tensor in trainer.values():
            tensor[::3, ::20] += 1
        with TorchCalls() as calls:
            reports = publisher.publish(), subscriber.update()
        assert [(report.mode, report.executor) for report in reports] == [("delta", "cpu")] * 2
        assert calls.count <= 60
        assert same(engine, trainer)


def test_the_portable_executor_can_be_chosen(monkeypatch):
    trainer, engine = weights(1, dtype=torch.float32), weights(0)
    with cluster():
        monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch")
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        for mode in "full", "delta":
            trainer["big"][::7, ::9] += 1
            with TorchCalls() as calls:
                publisher.publish()
                report = subscriber.update()
            assert (report.mode, report.executor, report.verified) == (mode, "torch", "memory")
            assert calls.count > 60
            assert same(engine, trainer)
        monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "fast")
        with pytest.raises(weightsync.SpecError, match="WEIGHTSYNC_EXECUTOR is 'fast'"):
            Subscriber(weights(0))


def test_a_prefetched_update_needs_nothing_more_of_the_trainers_node():
    trainer, engine = weights(1), weights(0)
    with cluster(3) as c:
        _, source, rollout = c.agents
        publisher, subscriber = (
            Publisher(trainer, socket=source.socket),
            Subscriber(engine, socket=rollout.socket),
        )
        publisher.publish()
        subscriber.update()
        nudge(trainer, 1)
        published = publisher.publish()
        publisher.wait(published.version, staged=True)
        # Decoded, a change takes four bytes of position and two of difference.
        assert held(rollout, "staging") >= published.wire_bytes + 6 * published.changed
        os.kill(source.pid, signal.SIGSTOP)
        try:
            report = subscriber.update()
        finally:
            os.kill(source.pid, signal.SIGCONT)
        assert (report.version, report.mode, report.verified) == (2, "delta", "memory")
        assert same(engine, trainer)


def test_an_engine_with_a_hook_is_paused_only_when_its_changes_are_decoded():
    trainer, engine, staged = weights(1), weights(0), []
    with cluster() as c:
        subscriber = Subscriber(engine, before_update=lambda: staged.append(held(c.agents[0], "staging")))
        publisher = Publisher(trainer)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 1)
        published = publisher.publish()
        subscriber.update()
        assert staged[-1] >= published.wire_bytes + 6 * published.changed


def test_an_executor_that_does_nothing_fails_verification(meddle, monkeypatch):
    trainer, engine = weights(1), weights(0)
    with cluster():
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 1)
        publisher.publish()
        with monkeypatch.context() as patch:
            meddle(patch, lambda window, batch, run: None)
            with pytest.raises(weightsync.CheckError, match="did not carry out"):
                subscriber.update()
        assert subscriber.update().verified == "memory"
        assert same(engine, trainer)


def point_outside_the_shard(window, batch, run):
    struct.pack_into("<I", window, batch.list_offset + STEP_BYTES, 1 << 20)
    run()


def spoil(where):
    """Flips bits in what the first step has sent: at an offset that `where` gives, from its places."""

    def meddling(window, batch, run):
        run()
        op, axes = window[batch.list_offset : batch.list_offset + 2]
        changes, room = struct.unpack_from("<II", window, batch.list_offset + CHANGES_AT)
        result = batch.list_offset + aligned(batch.list_bytes)
        if axes == 2:  # Of the large tensor, which has changes.
            assert op == Op.READ or 0 < RESULT.unpack_from(window, result)[1] <= room
            window[where(changes, changes + aligned(4 * room), result)] ^= 0x40

    return meddling


@pytest.mark.parametrize(
    ("share", "meddling", "message"),
    [
        (0.02, point_outside_the_shard, "points outside the shard"),
        (0.02, spoil(lambda positions, values, result: positions + 3), "do not lead to their fingerprint"),
        (0.02, spoil(lambda positions, values, result: values), "do not lead to their fingerprint"),
        (0.02, spoil(lambda positions, values, result: result), "do not lead to their fingerprint"),
        (0.02, spoil(lambda positions, values, result: result + 11), "outside its step"),
        (1, spoil(lambda data, values, result: data + 100), "do not have their fingerprint"),
    ],
    ids=["list", "position", "value", "fingerprint", "count", "whole block"],
)
def test_rubbish_in_a_publish_costs_that_call_alone(share, meddling, message, meddle, monkeypatch):
    trainer, engine = weights(1, rows=8000), weights(0, rows=8000)
    with cluster():
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        nudge(trainer, 1, share)
        publisher.publish()
        committed, batches = snapshot(trainer), []
        nudge(trainer, 2, share)

        def after_the_first(window, batch, run):
            batches.append(batch)
            return run() if len(batches) == 1 else meddling(window, batch, run)

        with monkeypatch.context() as patch:
            meddle(patch, after_the_first)
            with pytest.raises(weightsync.Error, match=message):
                publisher.publish()
        assert subscriber.update().version == 2
        assert same(engine, committed)
        publisher.publish()
        assert subscriber.update().repaired == 0
        assert same(engine, trainer)


def test_a_failed_publish_leaves_a_block_of_which_one_piece_went_whole(meddle, monkeypatch):
    trainer, engine = weights(1, rows=4000), weights(0, rows=4000)
    with cluster():
        publisher = Publisher(trainer)
        ranks = [Subscriber(part(engine, n, 2, axis=1), replica="a", rank=n, world_size=2) for n in range(2)]
        for seed in range(3):
            nudge({"left": trainer["big"][:, :1024]}, seed, 0.7)
            if seed < 2:
                committed, version = snapshot(trainer), publisher.publish().version
        batches = iter(range(4))
        with monkeypatch.context() as patch:
            meddle(patch, lambda window, batch, run: run() if next(batches, None) is not None else None)
            with pytest.raises(weightsync.CheckError):
                publisher.publish()
        assert [report.version for report in together(*(rank.update for rank in ranks))] == [version] * 2
        assert same(engine, committed)


def publish_and_die_half_way(socket):
    trainer = weights(1, rows=16000)
    publisher = Publisher(trainer, socket=socket)
    publisher.publish()
    nudge(trainer, 1)
    batches = iter(range(3))
    real = Window.run
    Window.run = lambda self, batch: real(self, batch) if next(batches, None) is not None else os._exit(7)
    publisher.publish()


def test_a_rank_that_dies_in_a_publish_leaves_the_last_version_whole():
    engine = weights(0, rows=16000)
    with cluster() as c:
        subscriber = Subscriber(engine)
        rank = multiprocessing.get_context("spawn").Process(
            target=publish_and_die_half_way, args=[c.agents[0].socket]
        )
        rank.start()
        rank.join()
        assert rank.exitcode == 7
        assert subscriber.update().version == 1
        assert same(engine, weights(1, rows=16000))


def test_a_store_that_is_damaged_is_noticed_and_replaced():
    trainer, engine = weights(1), weights(0)
    with cluster() as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        pid = c.agents[0].pid
        with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            [store] = [line for line in maps if "weightsync-store" in line]
            memory.seek(int(store.split("-")[0], 16) + 100_000)
            memory.write(b"rubbish!")
        nudge(trainer, 1)
        assert "no snapshot to compare" in publisher.publish().reason
        assert subscriber.update().repaired == 0
        assert same(engine, trainer)


def test_a_rank_maps_the_store_only_to_read_and_lets_go_when_it_is_freed():
    def mapped():
        with open("/proc/self/maps") as maps:
            return [line.split()[1] for line in maps if "weightsync-store" in line]

    before, trainer = mapped(), weights(1)
    with cluster(2) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(weights(0), socket=c.agents[1].socket)
        publisher.publish()
        publisher.publish()
        assert sorted(mapped()) == sorted([*before, "r--s"])
        weightsync.cluster.configure(c.agents, {"default": {"transfer": {"mode": "Full"}}})
        publisher.publish()
        subscriber.update()
        assert len(mapped()) <= len(before)
        assert metric(c.agents[0], "host_memory_bytes", tag="store") == 0


def test_memory_that_is_freed_while_it_is_served_is_not_read():
    trainer = weights(1)
    with cluster(timeout="1s", transfer={"mode": "Full"}, rollouts=[{"minReplicas": 0, "keepBase": "Never"}]):
        publisher, first = Publisher(trainer), Subscriber(weights(0), replica="first")
        publisher.publish()
        first.update()

        def serve_what_is_gone():
            with publisher.serving():
                trainer["big"].untyped_storage().resize_(0)
                with pytest.raises(weightsync.Timeout):
                    Subscriber(weights(0), replica="late").update(1)

        with pytest.raises(weightsync.LayoutError, match="freed or moved inside serving"):
            serve_what_is_gone()


def test_the_last_commits_copies_make_way_for_a_snapshot(meddle, monkeypatch):
    trainer, engine = weights(1, rows=8000), weights(0, rows=8000)
    with cluster(hostMemory={"limit": str(2 * size(trainer) + 16 * MIB)}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        nudge(trainer, 1, 1)
        batches = iter(range(13))
        with monkeypatch.context() as patch:
            meddle(patch, lambda window, batch, run: run() if next(batches, None) is not None else None)
            with pytest.raises(weightsync.CheckError):
                publisher.publish()
        assert held(c.agents[0], "staging") > size(trainer) / 2
        subscriber.checker.snapshot()
        assert held(c.agents[0], "checker") >= size(trainer)


@pytest.mark.parametrize("frees", [False, True])
def test_a_call_that_waits_never_reads_memory_that_has_gone_meanwhile(frees):
    trainer, engine = weights(1, rows=16), weights(0, rows=16)
    with cluster():
        publishing = background(Publisher(trainer).publish)
        time.sleep(0.5)
        if frees:
            trainer["big"].untyped_storage().resize_(0)
        else:
            trainer["big"].data = trainer["big"].clone()
        litter = [torch.full_like(engine["big"], 7) for _ in range(50)]
        subscriber = Subscriber(engine)
        if frees:
            with pytest.raises(weightsync.LayoutError, match="freed or moved"):
                publishing.result()
        else:
            assert subscriber.update(publishing.result().version).verified == "memory"
            assert same(engine, trainer)
        del litter


def test_an_unknown_instruction_set_is_a_bad_setting(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_SIMD", "MMX")
    with pytest.raises(weightsync.SpecError, match="WEIGHTSYNC_SIMD is MMX, and this CPU runs"):
        Runner(writable=False)
