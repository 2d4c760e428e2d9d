"""Asks the agent what each engine rank would get from each trainer node, and how versions would be published.

The request is one JSON object. The answers are lines of JSON: `planned` counts tensors as they are done,
and the last has the sums for each kind of tensor, the coordinator's decisions and the agent's sizes.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from weightsync.commands import agent
from weightsync.commands.checkpoint import Tensors
from weightsync.commands.plan.splits import Side, Splitter


class Job(NamedTuple):
    trainer_ranks: int
    replicas: int
    ranks_per_node: int
    colocated: bool
    waiting: bool
    changed: float
    keeps_host_copy: bool


class Flow(NamedTuple):
    bytes: int
    elements: int
    pieces: int


class Sums(NamedTuple):
    held: list[int]
    """The bytes that each trainer node publishes."""
    blocks: list[int]
    """How many blocks those make."""
    flows: list[list[Flow]]
    """By engine rank, and then by trainer node."""
    shards: int
    """Of the trainer and one replica."""


class Decision(NamedTuple):
    """How the coordinator would publish a version. The first three are named as in `PublishPlan`."""

    changes: str
    keep: str
    keep_frozen: str
    audit: str
    """What an audit copies: `none`, `adapter` or `all`."""


class Sizes(NamedTuple):
    """What the agent's ledger counts for each of these, in bytes."""

    window: int
    relay_window: int
    buffer: int
    block: int
    source_piece: int
    listed_piece: int
    rank_piece: int
    copied_piece: int
    shard: int


class Traffic(NamedTuple):
    moving: Sums
    frozen: Sums
    first: Decision
    later: Decision
    sizes: Sizes
    delta_share: float
    """Of a trainer node's part of the model, which deltas for lagging replicas may take."""
    memory_limit: int | None


def add_up(
    kinds: Mapping[str, Tensors],
    spec: object,
    sides: tuple[Side, Side],
    job: Job,
    splitter: Splitter,
    cast: torch.dtype | None,
    on_planned: Callable[[int], None],
) -> Traffic:
    def describe(name: str, tensor: torch.Tensor) -> dict[str, Any]:
        dtype = cast if cast and tensor.is_floating_point() else tensor.dtype
        return {
            "name": name,
            "shape": list(tensor.shape) or [1],
            "dtype": str(dtype).removeprefix("torch."),
            "width": dtype.itemsize,
            **{side.name: splitter.split(name, side) for side in sides},
        }

    request = {
        "spec": spec,
        "ranks_per_node": job.ranks_per_node,
        "replicas": job.replicas,
        "waiting": job.waiting,
        **{f"{side.name}_ranks": side.ranks for side in sides},
        "tensors": {kind: [describe(*item) for item in tensors.items()] for kind, tensors in kinds.items()},
    }
    answer: dict[str, Any] = {}
    with agent.start(["plan"]) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        try:
            with process.stdin:
                process.stdin.write(json.dumps(request).encode())
            for line in process.stdout:
                answer = json.loads(line)
                on_planned(answer.get("planned", 0))
            stderr = process.stderr.read()
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        raise agent.failure(process.returncode, stderr)
    moving, frozen = (
        Sums(**answer[kind] | {"flows": [[Flow(*flow) for flow in rank] for rank in answer[kind]["flows"]]})
        for kind in ("moving", "frozen")
    )
    first, later = Decision(**answer["first"]), Decision(**answer["later"])
    sizes = Sizes(**answer["sizes"])
    return Traffic(moving, frozen, first, later, sizes, answer["delta_share"], answer.get("memory_limit"))
