"""A replica's first update looks at what its memory already holds."""

import pytest
import torch

from harness import cluster, part, poison, same, snapshot, together
from weightsync import CheckError, Publisher, Shard, Subscriber

pytestmark = pytest.mark.sanitized


def checkpoint(seed=0, shape=(96, 64), names=("gate", "up", "down")):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name in names}


def trained(state, drift):
    return {name: t + drift * checkpoint(9, t.shape, state)[name] for name, t in state.items()}


def loaded(state, **holds):
    """In bf16. Each keyword is a name whose memory holds another's tensor."""
    return {name: state[holds.get(name, name)].bfloat16() for name in state}


def first_update(trainer, targets, **spec):
    """Gives each engine rank's report or error. The trainer has two ranks."""
    with cluster(**spec):
        ranks = [Publisher(part(trainer, n, 2), rank=n, world_size=2) for n in range(2)]
        engine = [Subscriber(t, replica="r", rank=n, world_size=len(targets)) for n, t in enumerate(targets)]
        together(*(rank.publish for rank in ranks))
        return together(*(rank.update for rank in engine))


@pytest.mark.parametrize("drift", [0, 1e-3, 0.1])
@pytest.mark.parametrize(("size", "axis"), [(1, 0), (4, 0), (3, 1)])
def test_swapped_tensors_are_refused_before_a_write_even_after_training(drift, size, axis):
    state = checkpoint()
    engine = loaded(state, gate="up", up="gate")
    before = snapshot(engine)
    for error in first_update(trained(state, drift), [part(engine, n, size, axis) for n in range(size)]):
        assert isinstance(error, CheckError)
        assert "up in the memory of gate, gate in the memory of up" in str(error)
    assert same(engine, before)


def test_experts_that_are_numbered_wrongly_across_ranks_are_refused():
    state = checkpoint(names=[f"experts.{n}" for n in range(4)])
    ranks = [
        {f"experts.{n}": state[f"experts.{(n + 2) % 4}"].clone() for n in own} for own in ((0, 1), (2, 3))
    ]
    assert all("experts.2 in the memory of experts.0" in str(e) for e in first_update(state, ranks))


@pytest.mark.parametrize(("shape", "size"), [((64, 64), 1), ((64, 64), 2), ((96, 64), 1), ((3, 4, 5), 1)])
def test_a_transposed_tensor_is_refused(shape, size):
    state = checkpoint(shape=shape)
    engine = loaded(state) | {"up": state["up"].mT.contiguous().view(shape).bfloat16()}
    for error in first_update(trained(state, 0.01), [part(engine, n, size) for n in range(size)]):
        assert "the trainer's up transposed." in str(error)


@pytest.mark.parametrize(
    ("shape", "axis", "size"), [((96, 64), 0, 2), ((96, 64), 1, 4), ((3, 4, 64), 2, 2), ((128,), 0, 8)]
)
def test_parts_of_one_tensor_that_are_registered_in_another_order_are_refused(shape, axis, size):
    state = checkpoint(shape=shape)
    engine = loaded(state) | {"up": torch.cat(state["up"].chunk(size, axis)[::-1], axis).bfloat16()}
    for error in first_update(trained(state, 0.01), [part(engine, n, size, axis) for n in range(size)]):
        assert "the trainer's up with its parts in another order." in str(error)


def test_a_start_up_audit_fails_on_a_swap_that_training_has_blurred():
    state = checkpoint()
    engine = loaded(state, gate="up", up="gate")
    before = snapshot(engine)
    (error,) = first_update(trained(state, 0.01), [engine], checker={"audit": "Startup"})
    assert "up in the memory of gate" in str(error)
    assert same(engine, before)


def test_the_refusal_lasts_until_the_memory_is_right_and_sees_through_an_offload():
    state = checkpoint()
    engine = loaded(state, gate="up", up="gate")
    with cluster(), Publisher(state) as publisher:
        with Subscriber(engine) as subscriber:
            publisher.publish()
            for _ in range(2):
                with pytest.raises(CheckError, match="Nothing was written"):
                    subscriber.update()
                assert subscriber.intact
            engine["gate"], engine["up"] = engine["up"], engine["gate"]
            assert subscriber.update().mode == "none"
        engine = loaded(state, gate="up", up="gate")
        with Subscriber(engine) as subscriber:
            subscriber.offload()
            poison(engine)
            with pytest.raises(CheckError, match="up in the memory of gate"):
                subscriber.update()


def ordinary_starts():
    state = checkpoint()
    alike = dict.fromkeys(state, state["gate"])
    yield "random", state, loaded(checkpoint(1))
    yield (
        "one random sequence",
        state,
        dict(zip(state, [*checkpoint(names=range(4)).values()][1:], strict=True)),
    )
    yield "zeros", state, {name: torch.zeros_like(t) for name, t in state.items()}
    yield "resumed", trained(state, 0.01), loaded(state)
    yield "resumed late", trained(state, 2), loaded(state)
    yield "a new head", state | {"up": checkpoint(2)["up"]}, loaded(state, up="gate")
    yield "upcycled experts", trained(alike, 0.05), loaded(alike)
    yield "symmetric", {"w": state["up"] @ state["up"].T}, {"w": state["up"] @ state["up"].T}
    constants = {"a": torch.zeros(64), "b": torch.ones(64)}
    yield "constants", constants, loaded(constants, a="b", b="a")
    many = [f"w{n}" for n in range(3000)]
    yield "many small", checkpoint(3, (8,), many), checkpoint(4, (8,), many)


@pytest.mark.parametrize(
    ("trainer", "engine"), [pytest.param(*case, id=name) for name, *case in ordinary_starts()]
)
def test_ordinary_starts_pass(trainer, engine):
    (report,) = first_update(trainer, [engine])
    assert report.verified == "memory"
    assert same(engine, trainer)


def test_names_that_the_checker_skips_are_no_evidence():
    state = checkpoint()
    engine = loaded(state, gate="up", up="gate")
    shards = [Shard(name, tensor, (0, 0), tensor.shape) for name, tensor in engine.items()]
    first_update(state, [shards], checker={"skip": ["up"]})
    assert same(engine, state)
