"""What is sent follows from what is held."""

import time

import pytest
import torch

import weightsync
from harness import (
    background,
    bits,
    cluster,
    eventually,
    metric,
    nudge,
    overwrite,
    part,
    same,
    size,
    snapshot,
    together,
    weights,
)
from weightsync import Publisher, Subscriber

pytestmark = pytest.mark.sanitized
every_path = pytest.mark.parametrize(
    ("mode", "nodes"), [("Delta", 1), ("Delta", 2), ("Full", 1), ("Full", 2)]
)


@every_path
def test_weights_that_change_and_change_back_arrive(mode, nodes):
    trainer, engine = weights(1), weights(0)
    addresses = [tensor.data_ptr() for tensor in engine.values()]
    with cluster(nodes, transfer={"mode": mode}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        for version, seed in enumerate([1, 2, 1], start=1):
            overwrite(trainer, weights(seed))
            published, updated = publisher.publish(step=10 * version), subscriber.update()
            assert same(engine, weights(seed))
            assert same(trainer, weights(seed))
            assert (
                (published.version, published.step)
                == (updated.version, updated.step)
                == (version, 10 * version)
            )
            assert published.mode == updated.mode == ("delta" if mode == "Delta" and version > 1 else "full")
            assert updated.verified == "memory"
    assert addresses == [tensor.data_ptr() for tensor in engine.values()]


def test_a_delta_is_small_and_crosses_the_network_once_for_two_replicas():
    trainer, engines = weights(1), [weights(1), weights(1)]
    with cluster(2) as c:
        publisher = Publisher(trainer)
        subscribers = [Subscriber(engine, socket=c.agents[1].socket) for engine in engines]
        publisher.publish()
        for subscriber in subscribers:
            subscriber.update()
        before = snapshot(trainer)
        nudge(trainer, 0)
        published = publisher.publish()
        assert published.changed == sum(int((bits(before[n]) != bits(trainer[n])).sum()) for n in trainer)
        assert published.elements == sum(tensor.numel() for tensor in trainer.values())
        assert published.changed / 2 < published.wire_bytes < published.changed * 1.3

        # It arrives while the engines are busy with something else.
        eventually(lambda: metric(c.agents[1], "transfer_bytes_total") == published.wire_bytes)
        for subscriber, engine in zip(subscribers, engines, strict=True):
            updated = subscriber.update()
            assert (updated.mode, updated.reason, updated.wire_bytes) == ("delta", "", published.wire_bytes)
            assert same(engine, trainer)
        assert (
            metric(c.agents[0], "transfer_bytes_total", direction="sent", mode="delta")
            == published.wire_bytes
        )
        assert metric(c.agents[1], "transfer_bytes_total", direction="received") == published.wire_bytes


@every_path
def test_an_engine_that_loaded_the_trainers_weights_moves_nothing(mode, nodes):
    trainer = weights(1, dtype=torch.float32)
    engine = weights(1)
    with cluster(nodes, transfer={"mode": mode}) as c:
        subscriber = Subscriber(engine, socket=c.agents[-1].socket)
        Publisher(trainer).publish()
        report = subscriber.update()
        assert (report.version, report.mode, report.wire_bytes, report.verified) == (1, "none", 0, "memory")
        assert [metric(agent, "transfer_bytes_total") for agent in c.agents] == [0] * nodes


@every_path
@pytest.mark.parametrize("change", [0, 0.02])
def test_a_flipped_bit_is_repaired_by_the_next_update(mode, nodes, change):
    trainer, engine = weights(1), weights(1)
    with cluster(nodes, transfer={"mode": mode}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        bits(engine["big"])[300, 7] ^= 1 << 3
        nudge(trainer, 0, change)
        publisher.publish()
        report = subscriber.update()
        assert same(engine, trainer)
        assert report.verified == "memory"
        if mode == "Delta" or not change:  # Otherwise the piece was overwritten anyway.
            assert report.repaired == metric(c.agents[-1], "repaired_pieces_total") == 1
            assert "big[256:512, 0:2048]" in report.reason
            assert report.wire_bytes < size(trainer) / 2


def test_a_flipped_bit_is_repaired_without_a_new_version_between_the_hooks_of_all_ranks():
    trainer, engine, events = weights(1), weights(1), []
    with cluster():
        subscribers = [
            Subscriber(
                part({"big": engine["big"]}, rank, 2, axis=1),
                replica="r",
                rank=rank,
                world_size=2,
                before_update=lambda: events.append("before"),
                after_update=lambda: events.append("after"),
            )
            for rank in range(2)
        ]
        Publisher({"big": trainer["big"]}).publish()
        updates = [subscriber.update for subscriber in subscribers]
        together(*updates)
        events.clear()
        assert [(report.mode, report.verified) for report in together(*updates)] == [("none", "memory")] * 2
        assert events == []

        bits(engine["big"])[0, -1] ^= 1
        assert [report.repaired for report in together(*updates)] == [0, 1]
        assert events == ["before", "before", "after", "after"]
        assert same(engine, trainer)


def test_halt_raises_where_repair_would_resend():
    trainer, engine = weights(1), weights(0)
    with cluster(checker={"onFailure": "Halt"}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        publisher.publish()
        subscriber.update()
        bits(engine["small"])[3] ^= 1
        with pytest.raises(weightsync.CheckError, match=r"small\[0:300\].*Halt"):
            subscriber.update()
        assert not same(engine, trainer)
        assert metric(c.agents[0], "replica_ready") == 0


def test_memory_that_will_not_take_a_write_is_a_check_error(replace_copy):
    trainer, engine = weights(1), weights(0)
    copy = torch.Tensor.copy_

    def stuck_bit(self, other):
        copy(self, other)
        bits(engine["small"])[0] = 12345
        return self

    with cluster():
        subscriber = Subscriber(engine)
        Publisher(trainer).publish()
        replace_copy(stuck_bit)
        with pytest.raises(weightsync.CheckError, match=r"small.*even after it was sent again"):
            subscriber.update()


@pytest.mark.parametrize("length", [1, 32, 4096])
def test_a_rank_that_copies_nothing_is_not_verified_by_the_write_that_it_left_undone(length, replace_copy):
    with cluster():
        subscriber = Subscriber({"w": torch.zeros(length)})
        Publisher({"w": torch.arange(1.0, length + 1)}).publish()
        replace_copy(lambda self, other: self)
        with pytest.raises(weightsync.CheckError, match="even after it was sent again"):
            subscriber.update()


@pytest.mark.parametrize(("every", "expected"), [(0, ["no"] * 4), (2, ["no", "memory"] * 2)])
def test_verify_every(every, expected):
    trainer, engine = weights(1), weights(0)
    with cluster(checker={"verifyEvery": every}):
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        for step, verified in enumerate(expected):
            nudge(trainer, step)
            publisher.publish()
            assert subscriber.update().verified == verified
            assert same(engine, trainer)


@pytest.mark.parametrize("nodes", [1, 2])
def test_full_every_sends_everything_even_what_has_not_changed(nodes):
    trainer, engine = weights(1), weights(0)
    with cluster(nodes, transfer={"fullEvery": 2}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        reports = []
        for step in range(5):
            nudge({"small": trainer["small"]}, step)
            publisher.publish()
            reports.append(subscriber.update())
            assert same(engine, trainer)
        assert [report.mode for report in reports] == ["full", "delta", "delta", "full", "delta"]
        assert "fullEvery" in reports[3].reason
        assert reports[3].wire_bytes > size(trainer)


def test_excluded_tensors_are_neither_needed_nor_written():
    trainer = {**weights(1), "value_head.weight": torch.ones(3)}
    engine = {**weights(0), "draft.0": torch.ones(2)}
    with cluster(transfer={"exclude": ["value_head.*", "draft.[0-9]", "small"]}):
        subscriber = Subscriber(engine)
        Publisher(trainer).publish()
        subscriber.update()
    assert same(engine, {**weights(1), "small": weights(0)["small"], "draft.0": torch.ones(2)})


@every_path
def test_replaced_tensors_are_followed_on_both_sides(mode, nodes):
    trainer, engine = weights(1), weights(0)
    with cluster(nodes, transfer={"mode": mode}, checker={"verifyEvery": 0}) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        for step, dtype in enumerate([torch.bfloat16, torch.bfloat16, torch.float32]):
            trainer.update(snapshot(trainer))
            nudge(trainer, step)
            engine.update(weights(5 + step, dtype=dtype))
            if dtype == torch.float32:  # The trainer must learn of the new dtype before it can fill it.
                updated = background(subscriber.update, step + 1)
                while not updated.done():
                    publisher.publish()
                updated.result()
            else:
                publisher.publish()
                subscriber.update()
            assert same(engine, trainer)


def test_before_update_may_move_the_tensors():
    trainer, engine = weights(1), weights(1)
    with cluster(checker={"verifyEvery": 0}):
        publisher = Publisher(trainer)
        subscriber = Subscriber(engine, before_update=lambda: engine.update(weights(9)))
        for step in range(2):
            nudge(trainer, step)
            publisher.publish()
            subscriber.update()
            assert same(engine, trainer)


def test_update_waits_only_for_min_version():
    trainer, engine = weights(1), weights(0)
    with cluster():
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        report = subscriber.update()
        assert (report.version, report.verified) == (0, "no")
        assert same(engine, weights(0))
        waiting = background(subscriber.update, min_version=2)
        publisher.publish()
        with pytest.raises(TimeoutError):
            waiting.exception(timeout=0.2)
        publisher.wait(publisher.publish().version)
        assert waiting.result().version == 2


def test_copies_take_one_thread_and_the_callers_setting_survives(replace_copy):
    copy, seen = torch.Tensor.copy_, set()

    def watched(self, other):
        seen.add(torch.get_num_threads())
        return copy(self, other)

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with cluster(), Subscriber(weights(0)):
            replace_copy(watched)
            Publisher(weights(1)).publish()
        assert (seen, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


def streamed(publisher, subscribers, version):
    """Publishes once the engines are waiting."""
    updates = [background(subscriber.update, min_version=version) for subscriber in subscribers]
    time.sleep(0.3)
    published = publisher.publish()
    assert "deliver" in published.seconds
    return [update.result() for update in updates]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_live_version_moves_only_what_differs_and_can_be_served_to_another_layout(nodes):
    trainer, engine = weights(1), weights(1)
    with cluster(nodes, transfer={"mode": "Full"}) as c, Publisher(trainer) as publisher:
        socket = c.agents[-1].socket
        subscriber = Subscriber(engine, socket=socket)
        (report,) = streamed(publisher, [subscriber], 1)
        assert (report.wire_bytes, report.verified) == (0, "memory")
        trainer["small"][0] += 1
        bits(engine["big"])[0, 0] ^= 1
        (report,) = streamed(publisher, [subscriber], 2)
        assert (report.repaired, report.wire_bytes < size(trainer) / 2) == (1, True)
        assert same(engine, trainer)

        late = weights(0)
        ranks = [
            Subscriber(part(late, rank, 2, axis=1), replica="late", rank=rank, world_size=2, socket=socket)
            for rank in range(2)
        ]
        with publisher.serving():
            assert [report.version for report in together(*(rank.update for rank in ranks))] == [2, 2]
        assert same(late, trainer)


def test_weights_that_have_moved_on_are_not_served_as_a_live_version():
    trainer = weights(1)
    with cluster(timeout="1s", transfer={"mode": "Full"}), Publisher(trainer) as publisher:
        streamed(publisher, [Subscriber(weights(0))], 1)
        nudge(trainer, 1)
        with publisher.serving(), pytest.raises(weightsync.Timeout, match="no node holds"):
            Subscriber(weights(0)).update()


@pytest.mark.parametrize(
    "spec", [{"checker": {"audit": "Startup"}}, {"rollouts": [{"keepBase": "Always"}]}, {}]
)
def test_a_live_version_reaches_engines_that_need_its_fingerprints_first(spec):
    trainer, engine = weights(1), weights(1)
    trainer["copy"], engine["copy"] = (
        trainer["big"].clone(),
        engine["big"] if not spec else engine["big"].clone(),
    )
    with cluster(2, transfer={"mode": "Full"}, **spec) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine, socket=c.agents[1].socket)
        for version in 1, 2:
            assert streamed(publisher, [subscriber], version)[0].verified == "memory"
            assert same(engine, trainer)
            trainer["big"].neg_(), trainer["copy"].neg_()
