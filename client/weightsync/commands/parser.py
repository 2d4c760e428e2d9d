"""Every command's arguments and help. `run` names its function, so that only its own modules are imported."""

import argparse
from typing import TypeAlias

from weightsync.commands.options import (
    addresses,
    filled,
    interval,
    path,
    percentage,
    positive,
    ranks,
    scale_rule,
)
from weightsync.version import __version__

_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightsync",
        description="Fast, verified weight updates from RL trainers to rollout engines.",
        epilog="Commands exit with 0 on success, 1 on failure and 2 on bad input.",
    )
    parser.add_argument("--version", action="version", version=f"weightsync {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in _demo, _plan, _apply, _delete, _status, _push, _check, _doctor:
        add(commands)
    return parser


def _demo(commands: _Commands) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a real model and sync it into live engines",
        description="Run a short RL loop: two engines generate, a rule scores the text, two FSDP2 ranks take "
        "an AdamW step, and the weights cross two embedded agents.",
    )
    parser.add_argument(
        "--model",
        help="a Hugging Face name, a checkpoint folder, or 'tiny', which needs no download "
        "(default: SmolLM2-135M-Instruct)",
    )
    parser.add_argument("--steps", type=positive, default=5, help="optimizer steps (default: %(default)s)")
    parser.add_argument(
        "--lora",
        nargs="?",
        const="adapter",
        choices=("adapter", "merged"),
        help="train a LoRA adapter, and sync it alone (the default) or merged into plain engines",
    )
    parser.add_argument(
        "--audit", action="store_true", help="have each engine snapshot, reset, sync and compare at start-up"
    )
    parser.add_argument(
        "--colocated",
        action="store_true",
        help="use one agent, and have the trainer and the engines give up their weights' memory in turn",
    )
    parser.add_argument(
        "--quantization",
        choices=("fp8",),
        help="have the engines hold block FP8, which the trainer makes as it publishes",
    )
    parser.set_defaults(run="demo.demo")


def _plan(commands: _Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="forecast a job's traffic and host memory from a checkpoint",
        description="Run the planner on a checkpoint's headers, and show the bytes on each link and the "
        "peak host memory of each node. It needs no agent, and fails if hostMemory.limit is too low.",
        epilog="Example: weightsync plan Qwen3-32B/ --trainer-ranks 32 --engine-tp 4 --replicas 16",
    )
    _add_checkpoint(parser)
    parser.add_argument(
        "-f", "--filename", metavar="FILE", type=filled, help="the WeightSync (default: all defaults)"
    )
    parser.add_argument("--sync", type=filled, help="which one, if the file has several")
    parser.add_argument(
        "--mode", choices=("delta", "adamw", "full"), help="in place of the file's mode and detector"
    )
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="of the engines' floats (default: the checkpoint's)",
    )
    parser.add_argument(
        "--quantization",
        metavar="FORMAT",
        type=filled,
        help="the engines': fp8, fp8-channel, mxfp8, int4, mxfp4, nvfp4, none, or a JSON file with a "
        "quantization_config (default: the checkpoint's)",
    )
    parser.add_argument(
        "--changed",
        metavar="PERCENT",
        type=percentage,
        default=1.5,
        help="of the floats, in each version (default: %(default)s)",
    )

    ways = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    trainer = parser.add_argument_group("the trainer", "It is FSDP2, unless one of the last three is given.")
    trainer.add_argument(
        "--trainer-ranks", metavar="N", type=ranks, help="its world size (default: the least that fits)"
    )
    for flag, way in ways.items():
        trainer.add_argument(f"--trainer-{flag}", metavar="N", type=ranks, help=f"{way} parallelism")
    engines = parser.add_argument_group("the engines")
    engines.add_argument("--replicas", metavar="N", type=ranks, default=1, help="(default: %(default)s)")
    for flag, way in ways.items():
        engines.add_argument(
            f"--engine-{flag}", metavar="N", type=ranks, default=1, help=f"{way} parallelism"
        )
    engines.add_argument(
        "--offload", action="store_true", help="they offload, or take updates through a loader"
    )
    engines.add_argument(
        "--waiting", action="store_true", help="they are inside update whenever publish begins"
    )
    nodes = parser.add_argument_group("the nodes")
    nodes.add_argument(
        "--ranks-per-node", metavar="N", type=ranks, default=8, help="of each side (default: %(default)s)"
    )
    nodes.add_argument("--colocated", action="store_true", help="the engines start on the trainer's nodes")
    _finish(parser, "plan.command.plan")


def _apply(commands: _Commands) -> None:
    parser = commands.add_parser(
        "apply",
        help="give WeightSync resources to agents, without Kubernetes",
        description="Create or change a sync for each WeightSync in the files that kubectl would take. "
        "Other kinds are skipped.",
    )
    parser.add_argument(
        "-f",
        "--filename",
        metavar="FILE",
        type=filled,
        action="append",
        required=True,
        help="a YAML or JSON file, a folder of them, or - for standard input; may be repeated",
    )
    _add_agents(parser)
    parser.add_argument("--prune", action="store_true", help="delete the agents' other syncs")
    _finish(parser, "apply.apply")


def _delete(commands: _Commands) -> None:
    parser = commands.add_parser(
        "delete",
        help="remove syncs from agents, without Kubernetes",
        description="Delete syncs and free their memory, on every agent that can be reached.",
    )
    parser.add_argument("names", metavar="NAME", type=filled, nargs="+", help="a sync's metadata.name")
    _add_agents(parser)
    _finish(parser, "apply.delete")


def _status(commands: _Commands) -> None:
    parser = commands.add_parser(
        "status",
        help="show which replica is behind, why, and what holds the memory",
        description="Show a sync's version, trainer, replicas and nodes. Run it on any node of the job or, "
        "in Kubernetes, in any of its pods. With --agents it runs anywhere, and shows all their syncs. It "
        "fails if it lists a problem.",
    )
    _add_node(parser)
    _add_agents(parser, required=False)
    parser.add_argument(
        "-w", "--watch", action="store_true", help="go on until Ctrl-C; with --json, one line each time"
    )
    parser.add_argument(
        "--interval", metavar="SECONDS", type=interval, default=2, help="for --watch (default: %(default)s)"
    )
    parser.add_argument(
        "--all", action="store_true", help="list every replica, node and problem, and not only the worst"
    )
    _finish(parser, "status.command.status")


def _push(commands: _Commands) -> None:
    parser = commands.add_parser(
        "push",
        help="publish a checkpoint or an adapter to running engines",
        description="Publish a folder as the sync's next version, and wait until every replica has it. From "
        "the second push on the same node, only changed elements are sent. Run it where a trainer could run.",
        epilog="Example: weightsync push checkpoints/step-200 --vllm http://rollout-0:8000",
    )
    _add_checkpoint(parser)
    _add_node(parser)
    parser.add_argument("--step", type=int, help="for the reports and the status")
    parser.add_argument(
        "--scale-rule",
        metavar="RULE",
        type=scale_rule,
        help="how floats are quantised for engines that hold codes: a rule such as deepseek, or one for each "
        "format, as in fp8=deepseek,int4=amax/7 (default: WEIGHTSYNC_SCALE_RULE, else each format's own)",
    )
    parser.add_argument("--no-wait", action="store_true", help="return once the version is committed")
    parser.add_argument(
        "--replace-trainer",
        action="store_true",
        help="go ahead although a trainer has joined, which ends its part",
    )
    parser.add_argument(
        "--timeline", metavar="FILE", type=filled, help="write where the time went, for Perfetto"
    )
    servers = parser.add_argument_group(
        "servers", "push pauses, updates and resumes these. WEIGHTSYNC_ENGINE_API_KEY is their bearer token."
    )
    for flag in "vllm", "sglang":
        servers.add_argument(
            f"--{flag}", metavar="URL", type=filled, action="append", default=[], help="may be repeated"
        )
    servers.add_argument("--group", type=filled, help="their rollout group")
    servers.add_argument("--adapter-name", metavar="NAME", type=filled, help="what they serve an adapter as")
    _finish(parser, "push.push")


def _check(commands: _Commands) -> None:
    parser = commands.add_parser(
        "check",
        help="audit running replicas now",
        description="Have each replica snapshot, reset, sync and compare its weights inside its next update, "
        "and wait for the results. Run it on any node of the job or, in Kubernetes, in any of its pods. A "
        "replica that fails gets a CheckError from that update.",
    )
    _add_node(parser)
    parser.add_argument("--group", type=filled, help="only this group's replicas")
    parser.add_argument("--replica", type=filled, help="only the replica of this name")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=positive, help="how long to wait (default: transfer.timeout)"
    )
    _finish(parser, "check.check")


def _doctor(commands: _Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="test this machine's GPUs and network, and say which paths they allow",
        description="Run the agent's self-test on each GPU, and then an update between CUDA tensors. List "
        "the interfaces, libfabric's providers and the limits. It fails if a GPU fails a check, or TCP from "
        "the peer does. Having no GPU or RDMA is no failure.",
    )
    parser.add_argument(
        "--peer", metavar="HOST:PORT", type=filled, help="a running agent, to measure each transport from"
    )
    trust = parser.add_mutually_exclusive_group()
    trust.add_argument(
        "--tls-dir", metavar="DIR", type=filled, help="an agent's tls.crt and tls.key, and ca.crt"
    )
    trust.add_argument("--plaintext", action="store_true", help="the peer has --plaintext")
    parser.add_argument("--interfaces", metavar="NAME,...", type=filled, help="as for the agent")
    parser.add_argument("--tcp-connections", metavar="N", type=positive, help="as for the agent")
    _finish(parser, "doctor.doctor")


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="FOLDER", type=path, help="a safetensors checkpoint, or a PEFT adapter"
    )
    parser.add_argument(
        "--base",
        metavar="FOLDER",
        type=path,
        help="an adapter's base model (default: the folder that its configuration names)",
    )
    parser.add_argument(
        "--prefix",
        default="",
        help="put in front of the files' names, for an engine that wraps the model in a module of its own",
    )


def _add_node(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sync", type=filled, help="default: WEIGHTSYNC_SYNC, else 'default'")
    parser.add_argument("--socket", type=filled, help="this node's agent (default: WEIGHTSYNC_SOCKET)")


def _add_agents(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--agents",
        metavar="HOST:PORT,...",
        type=addresses,
        action="extend",
        required=required,
        help="the agents of all the job's nodes, as they reach one another",
    )
    parser.add_argument(
        "--tls-dir", metavar="DIR", type=filled, help="the operator's tls.crt and tls.key, and ca.crt"
    )


def _finish(parser: argparse.ArgumentParser, run: str) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)
