"""Several replicas, of which one is dead, frozen, new or slow."""

import contextlib
import threading
import time

import pytest
import torch

import weightsync
from chaos.processes import RankProcess
from chaos.ranks import Order, Placement, shards
from chaos.weights import Layout, Memory, Model
from harness import (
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
from weightsync import Publisher, Subscriber
from weightsync._rank.window import Window

pytestmark = pytest.mark.sanitized


class Three:
    """Three replicas of one layout, each on a node of its own, that hold version 1.

    The victim has a rank in another process and one in this. It is the first to update, so its node relays.
    """

    def __init__(self, stack, mode, timeout):
        self.cluster = stack.enter_context(cluster(4, timeout, {"mode": mode}))
        sockets, model = [agent.socket for agent in self.cluster.agents], Model()
        self.victim = RankProcess(model, Placement("victim", sockets[1], rank=0, world_size=2))
        stack.callback(self.victim.kill)
        self.victim.post(Order("join"))
        assert not self.victim.receive().error
        self.trainer, *self.engines = (Memory(model, Layout(), 0, step=0) for _ in range(4))
        self.publisher = Publisher(shards(self.trainer))
        self.sibling = Subscriber(
            shards(self.engines[0]), replica="victim", rank=1, world_size=2, socket=sockets[1]
        )
        self.others = [Subscriber(shards(self.engines[n]), socket=sockets[n + 1]) for n in (1, 2)]
        self.publish(1)
        self.victim.post(Order("update"))
        assert self.sibling.update().version == self.victim.receive().report.version == 1
        self.finish(self.begin(1), 1)

    def publish(self, step):
        self.trainer.load(step)
        return self.publisher.publish(step)

    def begin(self, version):
        return [background(other.update, version) for other in self.others]

    def finish(self, updates, version):
        assert [update.result(timeout=20).version for update in updates] == [version] * 2
        assert [engine.difference(version) for engine in self.engines[1:]] == ["", ""]

    def strike(self, blow, waiting):
        """Between two of the victim's copies of version 2. Returns the calls that have not ended."""
        self.victim.post(Order("update", 2, halt_at=4))
        sibling = background(self.sibling.update, 2)
        if waiting:
            others = self.begin(2)
            time.sleep(0.3)
        published = background(self.publish, 2)
        waited = background(lambda: self.publisher.wait(published.result().version))
        assert self.victim.receive() is None
        blow(self.victim)
        self.finish(others if waiting else self.begin(2), 2)
        return published, waited, sibling


# A version streams if every replica is waiting for it, and then `publish` waits for them.
ways = pytest.mark.parametrize(("mode", "waiting"), [("Delta", False), ("Full", False), ("Full", True)])


@ways
def test_a_replica_that_is_killed_mid_update_is_named_and_dropped_at_once(mode, waiting):
    with contextlib.ExitStack() as stack:
        three = Three(stack, mode, timeout="2m")
        published, waited, sibling = three.strike(RankProcess.kill, waiting)
        assert published.result(timeout=20).version == 2
        with pytest.raises(weightsync.Unavailable, match='rank 0 of replica "default/victim"'):
            sibling.result(timeout=20)
        waited.result(timeout=20)
        assert metric(three.cluster.agents[0], "replica_ready", replica="victim") == 0
        three.sibling.close()

        def mentions():
            lines = (line for agent in three.cluster.agents for line in scrape(agent).splitlines())
            return ['state="lost"' in line for line in lines if "victim" in line]

        eventually(lambda: mentions() == [True])

        three.finish(three.begin(three.publish(3).version), 3)


@ways
def test_a_replica_that_is_frozen_mid_update_is_named_and_costs_one_timeout(mode, waiting):
    with contextlib.ExitStack() as stack:
        three = Three(stack, mode, timeout="2s")
        published, waited, sibling = three.strike(RankProcess.freeze, waiting)
        complaints = [published.result().reason]
        assert mode == "Full" or not sibling.done()  # With a store, the trainer has not waited at all.
        try:
            waited.result()
        except weightsync.Timeout as error:
            complaints.append(str(error))
        assert sum('replica "default/victim" did not' in complaint for complaint in complaints) == 1
        with pytest.raises(weightsync.Timeout, match=r'rank 0 .*of replica "default/victim"'):
            sibling.result()
        assert metric(three.cluster.agents[0], "replica_ready", replica="victim") == 0

        updates = three.begin(3)
        assert "victim" not in three.publish(3).reason
        three.finish(updates, 3)
        three.publisher.wait(3)

        three.victim.thaw()
        three.victim.resume()
        assert three.victim.receive().error
        three.victim.post(Order("update"))
        with three.publisher.serving():
            assert three.sibling.update().version == 3
        repaired = three.victim.receive()
        assert (repaired.report.step, repaired.difference) == (3, "")


@pytest.mark.parametrize("mode", ["Delta", "Full"])
@pytest.mark.parametrize("come_back", [False, True], ids=["moved on", "version 5 is the checkpoint"])
def test_a_joiner_with_the_starting_checkpoint_is_not_ready_until_verified_at_5(mode, come_back):
    trainer, engine, late, seen = weights(0), weights(0), weights(0), []
    with cluster(3, transfer={"mode": mode}) as c:

        def standing():
            """On the coordinator, and on its own node."""
            return {
                (
                    metric(agent, "replica_ready", replica="late"),
                    metric(agent, "replica_version", replica="late"),
                )
                for agent in (c.agents[0], c.agents[2])
            }

        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        for step in range(5):
            if step:
                nudge(trainer, step)
            if step == 4 and come_back:
                overwrite(trainer, weights(0))
            publisher.publish(step)
            subscriber.update()

        def note():
            seen.append(standing())

        joiner = Subscriber(
            late, replica="late", socket=c.agents[2].socket, before_update=note, after_update=note
        )
        note()
        waiting = background(publisher.wait, 5)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.1)
        report = joiner.update()
        waiting.result()
        assert seen == [{(0, 0)}] * 3
        assert standing() == {(1, 5)}
    assert (report.version, report.step, report.verified) == (5, 4, "memory")
    assert (report.wire_bytes == 0) == come_back
    assert same(late, trainer)


class StopAtFirstWrite:
    """Keeps its thread from taking another batch once `row` has changed, until `go` is set."""

    def __init__(self, row, monkeypatch):
        self._row, self._before = bits(row), bits(row).clone()
        self.stopped, self.go = threading.Event(), threading.Event()
        self._thread = None

        def run(window, batch, real=Window.run):
            real(window, batch)
            if threading.current_thread() is self._thread and not torch.equal(self._row, self._before):
                self.stopped.set()
                assert self.go.wait(60)

        monkeypatch.setattr(Window, "run", run)

    def run(self, function):
        self._thread = threading.current_thread()
        return function()


@pytest.mark.parametrize(
    ("mode", "node", "joiner"),
    [("Delta", 0, True), ("Delta", 1, True), ("Delta", 1, False), ("Full", 0, False), ("Full", 1, False)],
)
def test_a_slow_reader_and_the_others_get_whole_versions_while_more_are_published(
    mode, node, joiner, monkeypatch
):
    # More than a window and a stream hold together, so the slow one has most of it still to fetch.
    trainer = {"w": torch.arange(8192 * 1024, dtype=torch.int32).view(8192, 1024)}
    slow, *fast = ({"w": torch.zeros_like(trainer["w"])} for _ in range(3))
    with cluster(3, "60s", {"mode": mode}) as c:
        publisher = Publisher(trainer)
        others = [
            Subscriber(engine, socket=c.agents[n].socket) for engine, n in zip(fast, (node, 2), strict=True)
        ]
        reader = Subscriber(slow, socket=c.agents[node].socket)

        def publish(every):
            trainer["w"][:, ::every] += 1
            return publisher.publish().version

        def others_take(version):
            for other, engine in zip(others, fast, strict=True):
                assert other.update().version == version
                assert same(engine, trainer)

        others_take(publish(50))
        if not joiner:
            reader.update()
        publish(50)
        second, stop = snapshot(trainer), StopAtFirstWrite(slow["w"][0], monkeypatch)
        reading = background(stop.run, reader.update)
        try:
            assert stop.stopped.wait(20)
            assert not same(slow, second)
            others_take(2)
            others_take(publish(70))
            others_take(publish(1))  # It leaves no delta to undo.
        finally:
            stop.go.set()
        report = reading.result()
        assert (report.version, report.repaired) == (2, 0)
        assert (report.wire_bytes < size(slow) / 10) == (mode == "Delta" and not joiner)
        assert same(slow, second)
        assert reader.update().version == 4
        assert same(slow, trainer)
