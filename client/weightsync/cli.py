"""The `weightsync` command.

It exits with 0 on success, 1 on failure, 2 on bad usage, and 128 plus the number of a signal that stopped it.
"""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Sequence

from weightsync.demo.cleanup import exit_on_signals
from weightsync.errors import Error
from weightsync.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with exit_on_signals():
            arguments.run(arguments)
    except Error as error:
        print(f"weightsync: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("weightsync: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightsync", description="Fast, verified weight updates from RL trainers to rollout engines."
    )
    parser.add_argument("--version", action="version", version=f"weightsync {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser(
        "demo",
        help="train a real model and sync it into live engines",
        description="Run a short RL loop: two engines generate, a rule scores the text, two FSDP2 ranks take "
        "an AdamW step, and the weights cross two embedded agents.",
    )
    demo.add_argument(
        "--model",
        help="a Hugging Face name, a checkpoint folder, or 'tiny', which needs no download "
        "(default: SmolLM2-135M-Instruct)",
    )
    demo.add_argument("--steps", type=positive, default=5, help="optimizer steps (default: %(default)s)")
    demo.set_defaults(run=_demo)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    for package in ("transformers", "numpy"):
        if importlib.util.find_spec(package) is None:
            raise Error(f"the demo needs {package}. Install it with: pip install 'weightsync[demo]'")
    from weightsync.demo.loop import run

    run(arguments.model, arguments.steps)
