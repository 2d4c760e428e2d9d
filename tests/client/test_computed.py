"""Shards whose canonical values are a formula of the trainer's memory."""

import math
import random

import pytest
import torch

import weightsync
from harness import bits, cluster, nudge, same, snapshot, weights
from ranks import Job, assert_same, slices
from weightsync import Computed, Offset, Permuted, Shard

HALVES = torch.arange(600).view(-1, 10, 2).transpose(1, 2).flatten()  # from interleaved pairs, in heads of 20


def computed(name, tensor, formula):
    return Computed(name, tensor, [0] * tensor.ndim, tensor.shape, formula=formula)


def described(state):
    return [computed("big", state["big"], Permuted(0, HALVES)), computed("small", state["small"], Offset(1))]


def canonical(state):
    return {"big": state["big"][HALVES], "small": state["small"] + 1}


def zeros(state, dtype=None):
    return {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in state.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_two_ranks_send_whole_tensors_and_then_deltas_and_are_not_written(dtype):
    state = weights(0)
    ranks = [
        [
            Computed(
                "big", state["big"][at : at + 300], (at, 0), (600, 2048), formula=Permuted(0, HALVES[:300])
            ),
            computed("small", state["small"], Offset(1)),
        ]
        for at in (0, 300)
    ]
    engine = zeros(canonical(state), dtype)
    with Job(ranks, [engine], nodes=2) as job:
        (first,) = job.sync()
        assert same(engine, canonical(state))
        nudge(state, 1)
        before = snapshot(state)
        (second,) = job.sync()
    assert same(engine, canonical(state))
    assert second.mode == "delta"
    assert second.wire_bytes < first.wire_bytes / 4
    assert_same(state, before)


def test_a_late_engine_is_served_computed_values():
    state = weights(0)
    rollouts = [{"name": "default", "minReplicas": 0}]
    with cluster(rollouts=rollouts), weightsync.Publisher(described(state)) as publisher:
        publisher.publish(will_serve=True)
        with publisher.serving(), weightsync.Subscriber(engine := zeros(canonical(state))) as subscriber:
            subscriber.update()
    assert same(engine, canonical(state))


def test_the_adamw_detector_does_not_take_marks_in_memory_order_for_a_permuted_shard():
    state = {name: torch.nn.Parameter(weights(0, columns=64)[name]) for name in ("big", "small")}
    optimizer = torch.optim.AdamW(state.values(), lr=0.1, weight_decay=0)
    engine = zeros(state)
    with (
        cluster(transfer={"detector": "AdamW"}),
        weightsync.Subscriber(engine) as subscriber,
        weightsync.Publisher(described(state), optimizer=optimizer) as publisher,
    ):
        for row in 1, 2, 3:
            (state["big"][row].sum() + state["small"][row]).backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.publish()
            assert subscriber.update().repaired == 0
            assert same(engine, canonical(state))


def test_a_changed_formula_is_noticed():
    tensor, by = torch.arange(4.0), 0
    with Job([lambda: [computed("w", tensor, Offset(by))]], [engine := {"w": torch.zeros(4)}]) as job:
        for by in 1, 1, 1, 2, 2, 3:
            job.sync()
            assert torch.equal(engine["w"], tensor + by)


def test_the_same_memory_under_another_formula_is_not_tied():
    tensor = torch.arange(4.0)
    source = [
        Shard("a", tensor, (0,), (4,)),
        computed("b", tensor, Offset(1)),
        computed("c", tensor, Offset(2)),
    ]
    with Job([source], [engine := {name: torch.zeros(4) for name in "abc"}]) as job:
        job.sync()
    assert_same(engine, {"a": tensor, "b": tensor + 1, "c": tensor + 2})


def test_an_engine_that_starts_from_the_same_checkpoint_is_not_taken_for_a_misplaced_one():
    matrix, order = torch.randn(64, 64), torch.arange(64).roll(32)
    # In memory each is the other, so samples of the memory would show the two swapped.
    source = [computed("a", matrix, Permuted(0, order)), computed("b", matrix[order], Permuted(0, order))]
    with Job([source], [engine := {"a": matrix[order], "b": matrix.clone()}]) as job:
        job.sync()
    assert_same(engine, {"a": matrix[order], "b": matrix})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_any_box_of_joined_formulas_has_the_bits_of_the_whole_and_reads_no_more_than_its_size(dtype):
    choose, shape = random.Random(0), (5, 37, 11)
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    tensor[1, 2] = math.nan
    rows, columns = (choose.sample(range(size), size) for size in shape[1:])
    formula = Permuted(1, rows).then(Offset(-1)).then(Permuted(-1, columns))
    expected = (tensor[:, rows] - 1)[..., columns].masked_fill(
        tensor[:, rows][..., columns].isnan(), math.nan
    )
    sizes = []

    def read(offset, extent):
        sizes.append(math.prod(extent))
        return tensor[slices(offset, extent)]

    for _ in range(50):
        offset = tuple(choose.randrange(size) for size in shape)
        extent = tuple(choose.randint(1, size - at) for size, at in zip(shape, offset, strict=True))
        sizes.clear()
        assert torch.equal(
            bits(formula.evaluate(read, offset, extent)), bits(expected[slices(offset, extent)])
        )
        assert max(sizes) <= math.prod(extent)


@pytest.mark.parametrize(
    ("side", "tensor", "formula", "message"),
    [
        (weightsync.Subscriber, torch.zeros(4), lambda: Offset(1), "engine's w is a Computed shard"),
        (weightsync.Publisher, torch.zeros(4), lambda: abs, "w has a formula of type"),
        (weightsync.Publisher, torch.arange(4), lambda: Offset(1), "of w .* Offset needs floats"),
        (weightsync.Publisher, torch.zeros(4), lambda: Offset(math.nan), "finite"),
        (weightsync.Publisher, torch.zeros(4), lambda: Permuted(0, [1, 0]), "of w .* orders 2 indices"),
        (weightsync.Publisher, torch.zeros(2), lambda: Permuted(1, [1, 0]), "of w .* of axis 1"),
        (weightsync.Publisher, torch.zeros(2), lambda: Permuted(0, [1, 1]), "each of 0 to 1 once"),
    ],
)
def test_what_does_not_fit_is_named(side, tensor, formula, message):
    with cluster(), pytest.raises(weightsync.LayoutError, match=message):
        side([computed("w", tensor, formula())])
