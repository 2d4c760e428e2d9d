"""What more rollout nodes cost: the trainer's egress, and the agents' threads and connections."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import weightsync
from harness import (
    background,
    cluster,
    eventually,
    metric,
    nudge,
    part,
    retry,
    same,
    size,
    status,
    together,
    weights,
)
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary, configure

# A limit on processes does not bind root, and counts all the threads of a user.
UNUSED_USER = 54322


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def sent(agent):
    return metric(agent, "transfer_bytes_total", direction="sent")


def model(seed, tensors):
    """Of tensors of 4 MiB."""
    tile = weights(seed, rows=1024)["big"]
    return {f"w{number}": tile.roll(number, 0) for number in range(tensors)}


def publish_to_waiting(publisher, subscribers, version):
    updates = [background(subscriber.update, version) for subscriber in subscribers]
    time.sleep(0.2)  # No state tells a current replica that waits from one that does not.
    publisher.publish()
    assert [update.result().version for update in updates] == [version] * len(updates)


@pytest.mark.parametrize(
    ("mode", "waiting"), [("Delta", True), ("Full", False), long("Delta", False), long("Full", True)]
)
def test_engines_with_loaders_cost_the_trainer_one_copy(mode, waiting):
    trainer, engines = model(1, 2), [{} for _ in range(4)]
    with cluster(5, transfer={"mode": mode}) as c:
        subscribers = [
            Subscriber({}, load=engine.update, socket=agent.socket)
            for engine, agent in zip(engines, c.agents[1:], strict=True)
        ]
        publisher = Publisher(trainer)
        for version in 1, 2, 3:
            before = sent(c.agents[0])
            for name, tensor in model(version, 2).items():
                trainer[name].copy_(tensor)
            if waiting:
                publish_to_waiting(publisher, subscribers, version)
            else:
                publisher.publish()
                for subscriber in subscribers:
                    subscriber.update()
            assert all(same(engine, trainer) for engine in engines)
            assert sent(c.agents[0]) - before <= 1.01 * size(trainer), version


@pytest.mark.parametrize(("mode", "tensors"), [("Delta", 24), long("Delta", 128), long("Full", 128)])
def test_four_nodes_limited_to_a_tenth_of_the_model_take_a_first_version_for_one_copy(mode, tensors):
    trainer = model(1, tensors)
    engines = [{name: torch.zeros_like(tensor) for name, tensor in trainer.items()} for _ in range(4)]
    limit = size(trainer) // 10
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(Agent())
        nodes = [stack.enter_context(Agent(flags=["--memory-limit", str(limit)])) for _ in engines]
        configure([source, *nodes], {"default": {"transfer": {"timeout": "60s", "mode": mode}}})
        subscribers = [
            Subscriber(engine, socket=node.socket) for engine, node in zip(engines, nodes, strict=True)
        ]
        publish_to_waiting(Publisher(trainer, socket=source.socket), subscribers, 1)
        assert all(same(engine, trainer) for engine in engines)
        assert sent(source) <= 1.2 * size(trainer)
        assert max(metric(node, "host_memory_peak_bytes") for node in nodes) <= limit


def callers(agent):
    """How many other agents have connections open to it. None may have more than two streams' worth."""
    listed = subprocess.check_output(["ss", "-Htnp", "state", "established", "dst", agent.address], text=True)
    connections = Counter(re.findall(r"pid=(\d+)", listed))
    # A session with its four connections for a Watch, the same for a Get, and a session for fingerprints.
    assert max(connections.values(), default=0) <= 11
    return len(connections)


def costs(trainer_nodes, rollout_nodes):
    """The threads of each agent after three versions. The first only coordinates."""
    trainer, engines = weights(1, rows=64), [weights(0, rows=64) for _ in range(rollout_nodes)]
    with cluster(1 + trainer_nodes + rollout_nodes) as c:
        sources, nodes = c.agents[1 : 1 + trainer_nodes], c.agents[1 + trainer_nodes :]
        subscribers = [
            Subscriber(engine, socket=node.socket) for engine, node in zip(engines, nodes, strict=True)
        ]
        publishers = [
            Publisher(
                part(trainer, rank, trainer_nodes), rank=rank, world_size=trainer_nodes, socket=source.socket
            )
            for rank, source in enumerate(sources)
        ]
        for version in 1, 2, 3:
            nudge(trainer, version)
            assert [report.version for report in together(*(each.publish for each in publishers))] == [
                version
            ] * trainer_nodes
            assert [report.version for report in together(*(each.update for each in subscribers))] == [
                version
            ] * rollout_nodes
            assert all(same(engine, trainer) for engine in engines)
        # A stream to each trainer node, and one between each two neighbours in the chain.
        eventually(lambda: sum(map(callers, sources + nodes)) == trainer_nodes + rollout_nodes - 1)
        return [status(agent, "Threads") for agent in sources], [status(agent, "Threads") for agent in nodes]


@pytest.mark.parametrize("nodes", [6, long(16)])
def test_threads_and_streams_do_not_grow_with_trainer_nodes_times_rollout_nodes(nodes):
    few_sources, few_relays = costs(2, 2)
    sources, relays = costs(nodes, nodes)
    # gRPC's pools grow and shrink by a thread or two. A thread for each peer would add at least four.
    assert statistics.median(sources) <= max(few_sources) + 2
    # Only the first node of the chain follows each trainer node.
    assert statistics.median(relays) <= max(few_relays) + 2
    assert max(relays) <= max(few_relays) + nodes + 2


@pytest.mark.parametrize("spare", [2, *map(long, (0, 1, 3, 4, 6))])
def test_an_agent_that_cannot_start_a_thread_fails_the_call_and_lives_on(spare, monkeypatch):
    trainer, engine = weights(1, rows=64), weights(0, rows=64)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(Agent(flags=["--plaintext"]))
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.chown(home, UNUSED_USER, -1)
        monkeypatch.setenv("WEIGHTSYNC_AGENT", shutil.copy(agent_binary(), home))
        node = stack.enter_context(
            Agent(home, launcher=["setpriv", f"--reuid={UNUSED_USER}"], flags=["--plaintext"])
        )
        configure([source, node], {"default": {"transfer": {"timeout": "1s"}}})
        publisher, subscriber = (
            Publisher(trainer, socket=source.socket),
            Subscriber(engine, socket=node.socket),
        )

        def limit_threads(count):
            subprocess.run(
                ["prlimit", f"--pid={node.pid}", f"--nproc={count}:"], user=UNUSED_USER, check=True
            )

        def step():
            nudge(trainer, 0)
            publisher.publish()
            subscriber.update()
            subscriber.offload()
            subscriber.update()

        limit_threads(status(node, "Threads") + spare)
        with contextlib.suppress(weightsync.Unavailable, weightsync.Timeout):
            step()
        limit_threads(1000)
        retry(step)
        assert same(engine, trainer)
