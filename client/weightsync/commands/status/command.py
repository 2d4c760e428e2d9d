"""Prints the status once, or as it changes."""

import argparse
import json
import sys
import time
from typing import NoReturn

from weightsync import errors
from weightsync._rank import arguments
from weightsync.commands.output import print_json
from weightsync.commands.status.overview import Status, ask_agents, ask_node
from weightsync.commands.status.screen import render

_CLEAR = "\x1b[H\x1b[J"


def status(given: argparse.Namespace) -> None:
    if given.tls_dir and not given.agents:
        raise errors.SpecError("--tls-dir is for --agents. This node's socket needs no certificate.")
    if given.watch:
        _watch(given)
    found = _ask(given)
    if given.json:
        print_json(found)
    else:
        print(render(found, given.all))
    if not found["healthy"]:
        raise errors.Unavailable("there are problems.")


def _ask(given: argparse.Namespace) -> Status:
    if given.agents:
        return ask_agents(given.agents, given.tls_dir, given.sync)
    return ask_node(
        arguments.socket_path(given.socket), arguments.sync_name(given.sync or arguments.DEFAULT_SYNC)
    )


def _watch(given: argparse.Namespace) -> NoReturn:
    answered = False
    while True:
        try:
            found, answered = _ask(given), True
        except errors.Error as error:  # An agent may be restarting, or the sync be made anew.
            if not answered:
                raise
            found = {"syncs": [], "problems": [str(error)], "healthy": False}
        if given.json:
            print(json.dumps(found), flush=True)
        else:
            start = _CLEAR if sys.stdout.isatty() else ""
            print(f"{start}{time.strftime('%X')}\n{render(found, given.all)}\n", flush=True)
        time.sleep(given.interval)
