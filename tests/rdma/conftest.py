import contextlib

import pytest

from guest_job import VERBS, Agent, Job, Rank
from testbed.guest import machine, roce


@pytest.fixture(scope="session")
def booted():
    with machine.guests(2) as guests:
        for guest in guests:
            roce.enable(guest)
        yield guests


@pytest.fixture
def guests(booted):
    """Prints what their kernels and programs logged during the test, which pytest shows if that fails."""

    def logs():
        return [log for guest in booted for log in sorted(guest.logs.iterdir())]

    sizes = {log: log.stat().st_size for log in logs()}
    yield booted
    for log in logs():
        if added := log.read_bytes()[sizes.get(log, 0) :]:
            print(f"== {log.parent.name}/{log.name}\n{added.decode(errors='replace')}")


@pytest.fixture(scope="session")
def ranks(booted):
    return [Rank(guest) for guest in booted]


@pytest.fixture
def start_agents(guests):
    with contextlib.ExitStack() as stack:

        def start(where=guests, env=VERBS):
            agents = [Agent(guest, env) for guest in where]
            for agent in agents:
                stack.callback(agent.kill)
                agent.await_ready()
            return agents

        yield start


@pytest.fixture
def start_job(ranks, start_agents):
    yield lambda transport, env=VERBS: Job(start_agents(env=env), ranks, transport)
    for rank in ranks:
        rank.call("leave")
