"""The `weightsync` command.

It exits with 0 on success, 1 on failure, 2 on bad input, and 128 plus the number of a signal that stopped it.
"""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Sequence

from weightsync.apply.commands import apply, delete
from weightsync.checker.command import check
from weightsync.demo.cleanup import exit_on_signals
from weightsync.doctor import doctor
from weightsync.errors import Error, SpecError
from weightsync.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with exit_on_signals():
            arguments.run(arguments)
    except Error as error:
        print(f"weightsync: {error}", file=sys.stderr)
        return 2 if isinstance(error, SpecError) else 1
    except KeyboardInterrupt:
        print("weightsync: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _filled(text: str) -> str:
    """An argparse type. An empty argument is most often a shell variable that was not set."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _addresses(text: str) -> list[str]:
    """An argparse type."""
    addresses = text.replace(",", " ").split()
    if not addresses:
        raise argparse.ArgumentTypeError("it is empty")
    return addresses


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
    demo.add_argument(
        "--lora",
        nargs="?",
        const="adapter",
        choices=("adapter", "merged"),
        help="train a LoRA adapter, and sync it alone (the default) or merged into plain engines",
    )
    demo.add_argument(
        "--audit", action="store_true", help="have each engine snapshot, reset, sync and compare at start-up"
    )
    demo.add_argument(
        "--colocated",
        action="store_true",
        help="use one agent, and have the trainer and the engines give up their weights' memory in turn",
    )
    demo.set_defaults(run=_demo)

    applying = commands.add_parser(
        "apply",
        help="give WeightSync resources to agents, without Kubernetes",
        description="Create or change a sync for each WeightSync in the files that kubectl would take. "
        "Other kinds are skipped.",
    )
    applying.add_argument(
        "-f",
        "--filename",
        metavar="FILE",
        type=_filled,
        action="append",
        required=True,
        help="a YAML or JSON file, a folder of them, or - for standard input; may be repeated",
    )
    _add_agents(applying)
    applying.add_argument("--prune", action="store_true", help="delete the agents' other syncs")
    applying.set_defaults(run=lambda given: apply(given.filename, given.agents, given.tls_dir, given.prune))

    deleting = commands.add_parser(
        "delete",
        help="remove syncs from agents, without Kubernetes",
        description="Delete syncs and free their memory, on every agent that can be reached.",
    )
    deleting.add_argument("names", metavar="NAME", type=_filled, nargs="+", help="a sync's metadata.name")
    _add_agents(deleting)
    deleting.set_defaults(run=lambda given: delete(given.names, given.agents, given.tls_dir))

    checking = commands.add_parser(
        "check",
        help="audit running replicas now",
        description="Have each replica snapshot, reset, sync and compare its weights inside its next update, "
        "and wait for the results. Run it on any node of the job or, in Kubernetes, in any of its pods. A "
        "replica that fails gets a CheckError from that update.",
    )
    checking.add_argument("--sync", type=_filled, help="default: WEIGHTSYNC_SYNC, else 'default'")
    checking.add_argument("--group", type=_filled, help="only this group's replicas")
    checking.add_argument("--replica", type=_filled, help="only the replica of this name")
    checking.add_argument("--socket", type=_filled, help="this node's agent (default: WEIGHTSYNC_SOCKET)")
    checking.add_argument(
        "--timeout", metavar="SECONDS", type=positive, help="how long to wait (default: transfer.timeout)"
    )
    checking.add_argument("--json", action="store_true", help="print the results as JSON")
    checking.set_defaults(run=check)

    doctoring = commands.add_parser(
        "doctor",
        help="test this machine's GPUs, and say which paths they allow",
        description="Run the agent's self-test on each GPU, and then an update between CUDA tensors. It "
        "fails if a GPU fails a check. Having no GPU is no failure.",
    )
    doctoring.add_argument("--json", action="store_true", help="print the results as JSON")
    doctoring.set_defaults(run=lambda given: doctor(given.json))
    return parser


def _add_agents(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--agents",
        metavar="HOST:PORT,...",
        type=_addresses,
        action="extend",
        required=True,
        help="the agents of all the job's nodes, as they reach one another",
    )
    parser.add_argument(
        "--tls-dir", metavar="DIR", type=_filled, help="the operator's tls.crt and tls.key, and ca.crt"
    )


def _demo(arguments: argparse.Namespace) -> None:
    for package in ("transformers", "numpy", *(["peft"] if arguments.lora else [])):
        if importlib.util.find_spec(package) is None:
            raise Error(f"the demo needs {package}. Install it with: pip install 'weightsync[demo]'")
    from weightsync.demo.loop import run

    run(arguments.model, arguments.steps, arguments.lora, arguments.audit, arguments.colocated)
