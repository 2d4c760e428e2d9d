"""The AdamW detector on trainers of two processes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import weightsync
from adamw_models import RATE, DistributedOptimizerDouble, cast, network, step
from harness import bits, cluster
from ranks import Group, assert_same


@pytest.fixture(scope="module")
def trainers():
    with Group(2) as group:
        yield group


def join(state, strategy, socket):
    model = source = state["plain"] = network()
    if strategy == "flat":
        optimizer = DistributedOptimizerDouble(model, dist.get_rank(), 2, lr=10 * RATE)
        watched = weightsync.FlatRanges(optimizer.inner, optimizer.ranges)
        source = watched.own(model)
    else:
        if strategy == "ddp":
            model = source = DistributedDataParallel(model)
        else:
            for module in model[0], model:
                fully_shard(module)
        optimizer = watched = torch.optim.AdamW(model.parameters(), lr=RATE, fused=strategy == "ddp")
    state.update(model=model, optimizer=optimizer)
    state["publisher"] = weightsync.Publisher(source, optimizer=watched, socket=socket)
    torch.manual_seed(dist.get_rank())


def train(state, steps):
    step(state["model"], state["optimizer"], steps)
    # As an offload and its return do, this leaves the same parameters in other memory.
    if isinstance(state["optimizer"], torch.optim.Optimizer):
        state["plain"]._apply(torch.clone)


def publish(state):
    return state["publisher"].publish()


def gathered(state):
    tensors = state["plain"].state_dict().items()
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).bfloat16() for name, t in tensors}


def leave(state):
    state.pop("publisher").close()
    state.clear()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "flat"])
def test_each_rank_marks_what_it_publishes(trainers, strategy):
    engine = cast(network(seed=1))
    with (
        cluster(nodes=2, transfer={"detector": "AdamW"}) as local,
        weightsync.Subscriber(engine, socket=local.agents[1].socket) as subscriber,
    ):
        trainers.run(join, strategy, local.agents[0].socket)
        subscriber.update(trainers.run(publish)[0].version)
        for steps in 1, 2, 1:
            before = {name: bits(tensor).clone() for name, tensor in engine.items()}
            trainers.run(train, steps)
            published = trainers.run(publish)
            updated = subscriber.update(published[0].version)

            assert_same(engine, trainers.run(gathered)[0])
            assert [(report.mode, report.reason) for report in [*published, updated]] == [("delta", "")] * 3
            assert (updated.verified, updated.repaired) == ("memory", 0)
            changed = sum(int((bits(engine[name]) != old).sum()) for name, old in before.items())
            marked = sum(report.changed for report in published)
            assert 0 < changed <= marked < (1.02 if steps == 1 else 1.5) * changed
        trainers.run(leave)
