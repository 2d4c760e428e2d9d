"""Quantised engines, while agents, ranks and plans come and go."""

import random

import pytest

import weightsync
from harness import ANY_BITS, background, cluster, nudge, part, retry, same, together
from quantized_jobs import Sync, blank, floats, scattered, succeeded
from quantized_references import FORMATS
from restartable import Nodes
from weightsync import Publisher, Subscriber
from weightsync._rank.quantized.quantizer import Quantizer

pytestmark = pytest.mark.sanitized
FP8, INT4 = FORMATS["fp8 small block"], FORMATS["int4"]
SHAPES = {"q_proj.weight": (50, 96), "k_proj.weight": (30, 96), "norm.weight": (96,)}


def halves(state):
    """They cut through blocks."""
    return [part(state, rank, 2) for rank in range(2)]


@pytest.mark.parametrize("killed", range(3))
def test_the_sync_goes_on_after_any_agent_is_killed(killed):
    state = floats(0, SHAPES)
    engine = blank(FP8.quantize(state))
    with Nodes({"transfer": {"timeout": "5s"}}, 3) as nodes:
        publishers = [
            nodes.enter_context(Publisher(shards, rank=rank, world_size=2, socket=nodes.agents[rank].socket))
            for rank, shards in enumerate(halves(state))
        ]
        subscriber = nodes.enter_context(
            Subscriber(engine, quantization=FP8.config, socket=nodes.agents[2].socket)
        )

        def sync(step):
            report = succeeded(together(*(lambda each=each: each.publish(step) for each in publishers)))[0]
            assert subscriber.update(report.version).verified == "memory"

        sync(1)
        nodes.kill(killed)
        nodes.start(killed)
        for step in 2, 3:
            nudge(state, step, 0.5)
            retry(lambda step=step: sync(step))
            assert same(engine, FP8.quantize(state))


def test_a_rank_that_fails_before_the_exchange_fails_the_publish_and_the_next_is_right(monkeypatch):
    state = floats(0, SHAPES)
    engine, before = blank(FP8.quantize(state)), FP8.quantize(state)
    with Sync() as sync:
        sync.trainer(*halves(state))
        ranks = sync.engine(engine, quantization=FP8.config)
        sync.publish()
        state["q_proj.weight"] *= 3
        faults, measure = iter([None, MemoryError("no room")]), Quantizer.measure

        def failing(*arguments):
            if fault := next(faults, None):
                raise fault
            measure(*arguments)

        monkeypatch.setattr(Quantizer, "measure", failing)
        errors = together(*(publisher.publish for publisher in sync.publishers))
        assert set(map(type, errors)) == {MemoryError, weightsync.Unavailable}
        assert ranks[0].update().version == 1
        assert same(engine, before)
        sync.update(ranks)
        assert same(engine, FP8.quantize(state))


@pytest.mark.parametrize("checker", [{}, ANY_BITS])
def test_a_version_streams_from_the_trainers_floats_through_a_relay(checker):
    state = floats(0, SHAPES)
    engines = [blank(INT4.quantize(state)) for _ in range(2)]
    with cluster(3, transfer={"mode": "Full"}, checker=checker) as c:
        sources = scattered(random.Random(0), state, 2)
        publishers = [Publisher(shards, rank=rank, world_size=2) for rank, shards in enumerate(sources)]
        subscribers = [
            Subscriber(engine, quantization=INT4.config, socket=agent.socket)
            for engine, agent in zip(engines, c.agents[1:], strict=True)
        ]
        for version in 1, 2:
            nudge(state, version, 0.5)
            updates = [background(subscriber.update, version) for subscriber in subscribers]
            succeeded(together(*(publisher.publish for publisher in publishers)))
            assert {update.result().verified for update in updates} == {"memory"}
            assert all(same(engine, INT4.quantize(state)) for engine in engines)


def test_copies_that_differ_give_the_lowest_ranks_codes_with_its_scales():
    state, other = floats(0, SHAPES), floats(1, SHAPES)
    engine = blank(FP8.quantize(state))
    with Sync() as sync:
        sync.trainer(state, other)
        sync.update(sync.engine(engine, quantization=FP8.config))
        assert "differs from rank 0's" in sync.published.reason
        assert same(engine, FP8.quantize(state))


def test_formats_and_the_trainers_layout_may_change_between_versions():
    state = floats(0, SHAPES)
    sources = halves(state)
    with Sync() as sync:
        sync.trainer(lambda: sources[0], lambda: sources[1])
        for turn, reference in enumerate([FP8, INT4, None, INT4, INT4]):
            if turn == 4:
                sources = scattered(random.Random(0), state, 2)
            nudge(state, turn, 0.5)
            wanted = reference.quantize(state) if reference else state
            ranks = sync.engine(engine := blank(wanted), quantization=reference and reference.config)
            sync.update(ranks)
            assert same(engine, wanted)
            assert ("measure" in sync.published.seconds) == bool(reference)
            ranks[0].close()
