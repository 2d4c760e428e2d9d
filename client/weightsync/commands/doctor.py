"""`weightsync doctor`: which paths this machine allows, and why not the faster ones."""

import argparse
import json
import subprocess

import torch

from weightsync import errors
from weightsync.cluster import Agent, agent_binary, agent_environment, configure
from weightsync.commands.output import print_json, progress
from weightsync.publisher import Publisher
from weightsync.subscriber import Subscriber
from weightsync.version import __version__

_BAD_INPUT = 2


def doctor(given: argparse.Namespace) -> None:
    command = [agent_binary(), "doctor"]
    for name in ("json", "plaintext", "peer", "tls_dir", "interfaces", "tcp_connections"):
        if value := getattr(given, name):
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    with progress(lambda: "running the agent's self-test"):
        agent = subprocess.run(command, capture_output=True, text=True, env=agent_environment(), check=False)
    if agent.returncode == _BAD_INPUT:
        raise errors.SpecError(agent.stderr.strip())
    if not agent.stdout:
        raise errors.Unavailable(f"{command[0]} ended with code {agent.returncode}: {agent.stderr.strip()}")
    with progress(lambda: "trying an update on each GPU"):
        updates = {f"cuda:{ordinal}": _try_update(ordinal) for ordinal in range(torch.cuda.device_count())}
    if given.json:
        client = {"release": __version__, "torch": torch.__version__, "updates": updates}
        print_json({"client": client, "agent": json.loads(agent.stdout)})
    else:
        print(f"{'Client':13}{__version__}, with torch {torch.__version__}")
        print(agent.stdout, end="")
        for device, result in updates.items():
            print(f"{device:13}an update through a device window: {result}")
    if agent.returncode != 0 or any(result != "ok" for result in updates.values()):
        raise errors.Unavailable("some checks failed.")


def _try_update(ordinal: int) -> str:
    """The agent's own checks cannot show that another process can use its windows."""
    try:
        trainer = {"weight": torch.randn(1024, 1024, device=torch.device("cuda", ordinal))}
        engine = {"weight": torch.zeros_like(trainer["weight"])}
        with Agent() as agent:
            configure([agent], {"doctor": None})
            with (
                Publisher(trainer, sync="doctor", socket=agent.socket) as publisher,
                Subscriber(engine, sync="doctor", socket=agent.socket) as subscriber,
            ):
                publisher.publish()
                report = subscriber.update()
        if not torch.equal(trainer["weight"], engine["weight"]):
            return "the engine's weights differ from the trainer's."
    except (errors.Error, RuntimeError, AssertionError) as error:
        return str(error)
    return "ok" if report.window == "device" else report.reason
