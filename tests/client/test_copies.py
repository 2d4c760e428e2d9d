"""Trainer ranks that hold the same box, and should hold the same values there."""

from functools import partial

import pytest
import torch
from torch import nn

from harness import cluster, nudge, retry, same, snapshot, together, weights
from restartable import Nodes
from weightsync import Publisher, Shard, Subscriber

pytestmark = pytest.mark.sanitized


def join(sources, agents, **options):
    return [
        Publisher(source, rank=n, world_size=len(sources), socket=agents[n % len(agents)].socket, **options)
        for n, source in enumerate(sources)
    ]


def publish(ranks):
    return together(*(partial(rank.publish, will_serve=True) for rank in ranks))


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("transfer", [{}, {"mode": "Full"}, {"detector": "AdamW"}], ids=str)
def test_one_element_that_differs_makes_the_lowest_ranks_copy_go_whole_and_is_reported(transfer, nodes):
    copies, engine = [weights(1, rows=2000) for _ in range(3)], weights(0, rows=2000)
    optimizer = torch.optim.AdamW([nn.Parameter(torch.ones(1))])
    with cluster(nodes, transfer=transfer) as c, Subscriber(engine) as subscriber:
        ranks = join(copies, c.agents, optimizer=optimizer)
        reports = publish(ranks)
        assert all(report.elements > 0 and "differ" not in report.reason for report in reports)
        subscriber.update()

        for row in 0, 300, 600:  # Each rank sends one of these.
            copies[2]["big"][row, 9] += 1
        reports = [*publish(ranks), subscriber.update()]
        assert same(engine, copies[0])
        assert all("rank 2's copy of big differs from rank 0's" in report.reason for report in reports)

        nudge(copies[0], 1)
        for copy in copies[1:]:
            copy.update(snapshot(copies[0]))
        reports = [*publish(ranks), subscriber.update()]
        assert same(engine, copies[0])
        assert not any("differ" in report.reason for report in reports)


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_buffers_that_differ_come_from_the_lowest_rank_and_the_weights_stay_shared(form):
    models = []
    for seed in range(3):
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(1024, 1024), *(nn.BatchNorm1d(1024) for _ in range(4))))
        models[-1](torch.randn(4, 1024) + seed)
    engine = models.pop()
    with cluster() as c, Subscriber(engine) as subscriber:
        reports = publish(join([form(model) for model in models], c.agents))
        assert [(report.version, report.elements > 500_000) for report in reports] == [(1, True)] * 2
        assert "running_mean differs" in subscriber.update().reason
    assert same(engine.state_dict(), models[0].state_dict())


def test_boxes_that_only_overlap_are_compared_where_they_do():
    whole, engine = torch.randn(10, 8), {"w": torch.zeros(10, 8)}
    upper, lower = whole[:6].clone(), whole[4:].clone()
    with cluster() as c, Subscriber(engine) as subscriber:
        ranks = join([[Shard("w", upper, (0, 0), (10, 8))], [Shard("w", lower, (4, 0), (10, 8))]], c.agents)
        assert "differ" not in publish(ranks)[0].reason
        lower[:2] += 1
        assert "rank 1's copy of w differs from rank 0's" in publish(ranks)[0].reason
        subscriber.update()
    assert torch.equal(engine["w"], whole)


def test_a_new_coordinator_takes_up_a_version_whose_copies_differed():
    copies, engine = [weights(1), weights(2)], weights(0)
    with Nodes({}, 2) as nodes, Subscriber(engine, socket=nodes.agents[1].socket) as subscriber:
        ranks = join(copies, nodes.agents[1:])
        version = publish(ranks)[0].version
        nodes.kill(0), nodes.start(0)
        report = retry(partial(subscriber.update, version))
    assert same(engine, copies[0])
    assert "differs from rank 0's" in report.reason
    assert "not checked for swapped shards" in report.reason
