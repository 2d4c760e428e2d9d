"""What the tests of offload and of the base share."""

import contextlib

import pytest

from harness import (
    cluster,
    held,
    metric,
    weights,
)
from weightsync import Publisher, Subscriber

MODES = pytest.mark.parametrize("mode", ["Delta", "Full"])
NODES = pytest.mark.parametrize("nodes", [1, 2])


@contextlib.contextmanager
def synced(nodes=1, mode="Delta", keep="Auto", transfer=None, **spec):
    """A trainer on the first node and an engine on the last, at version 1."""
    trainer, engine = weights(1), weights(0)
    transfer = {"mode": mode, **(transfer or {})}
    with cluster(nodes, transfer=transfer, rollouts=[{"keepBase": keep}], **spec) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        yield c, trainer, engine, publisher, subscriber


def received(agent, **labels):
    return metric(agent, "transfer_bytes_total", direction="received", **labels)


def weights_held(agent):
    return held(agent) - held(agent, "window") - held(agent, "plan")
