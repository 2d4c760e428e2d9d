"""The `weightsync` command.

It exits with 0 on success, 1 on failure, 2 on bad input, and 128 plus the number of a signal that stopped it.
"""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from weightsync.cluster import PACKAGED_AGENT, agent_environment
from weightsync.commands.parser import make_parser
from weightsync.demo.cleanup import exit_on_signals
from weightsync.errors import Error, SpecError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    module, _, function = arguments.run.rpartition(".")
    try:
        with exit_on_signals():
            try:
                getattr(importlib.import_module(f"weightsync.commands.{module}"), function)(arguments)
            finally:
                sys.stdout.flush()
    except Error as error:
        print(f"weightsync: {error}", file=sys.stderr)
        return 2 if isinstance(error, SpecError) else 1
    except KeyboardInterrupt:
        print("weightsync: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def run_agent() -> int:
    """The `weightsync-agent` command, which becomes the agent that came with the package."""
    try:
        os.execve(PACKAGED_AGENT, [PACKAGED_AGENT.name, *sys.argv[1:]], agent_environment())
    except OSError as error:
        print(f"weightsync: cannot start {PACKAGED_AGENT}: {error.strerror}.", file=sys.stderr)
        return 1
