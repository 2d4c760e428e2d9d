"""Adapter settings and extra state, when several trainer ranks have some, or some is excluded."""

import peft
import pytest
from torch import nn

from harness import cluster, together
from weightsync import LayoutError, Publisher, Subscriber


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(8, 8)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def stages(*states):
    """Each has an adapted layer, and one with extra state."""
    model = nn.ModuleDict(
        {
            str(n): nn.ModuleDict({"q": nn.Linear(8, 8), "s": Stateful(state)})
            for n, state in enumerate(states)
        }
    )
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q"]), model)


def stage(model, name):
    held = nn.ModuleDict({name: model[name]})
    held.peft_config = model.peft_config
    return held


def publish(*sources):
    ranks = [Publisher(source, rank=n, world_size=len(sources)) for n, source in enumerate(sources)]
    return ranks, together(*(rank.publish for rank in ranks))


@pytest.mark.parametrize("mode", ["None", "Adapter"])
def test_every_stage_of_a_pipeline_has_its_own_scaling_and_state_carried(mode):
    trainer, engine = stages(1, 2), stages(0, 0)
    trainer["1"].q.set_scale("default", 4)
    with cluster(lora={"mode": mode}), Subscriber(engine) as subscriber:
        _ranks = publish(stage(trainer, "0"), stage(trainer, "1"))
        assert "differ" not in subscriber.update().reason
    assert [(each.q.scaling["default"], each.s.state) for each in engine.values()] == [(1, 1), (4, 2)]


def test_of_replicas_the_lowest_ranks_state_goes_and_a_difference_is_reported():
    first, second, engine = Stateful(1), Stateful(2), Stateful(0)
    second.weight, second.bias = first.weight, first.bias
    with cluster(), Subscriber(engine) as subscriber:
        _ranks = publish(first, second)
        assert "rank 1's adapter settings or extra state differ" in subscriber.update().reason
    assert engine.state == 1


def test_state_that_is_cleared_is_carried_and_state_that_is_excluded_is_not():
    trainer = nn.Sequential(Stateful({"clip": 2}), Stateful(1))
    engine = nn.Sequential(Stateful(), Stateful(7), Stateful(8))
    with cluster(transfer={"exclude": ["[12].*"]}), Subscriber(engine) as subscriber:
        publisher = Publisher(trainer)
        for state in {"clip": 2}, None:
            trainer[0].state = state
            subscriber.update(publisher.publish().version)
            assert [each.state for each in engine] == [state, 7, 8]


@pytest.mark.parametrize("scale", [1, 4])
def test_a_refused_update_leaves_an_engine_intact_only_if_its_scaling_is(scale):
    trainer, engine = stages(1), stages(1)
    with cluster(), Subscriber(engine) as subscriber, Publisher(trainer) as publisher:
        subscriber.update(publisher.publish().version)
        trainer["0"].q.set_scale("default", scale)
        trainer["0"].s.state = object()
        with pytest.raises(LayoutError, match="no plain data"):
            subscriber.update(publisher.publish().version)
        assert subscriber.intact == (engine["0"].q.scaling["default"] == 1) == (scale == 1)
