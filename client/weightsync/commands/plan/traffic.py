"""Has the agent's planner add up what each engine rank would get from each trainer node.

The request is one JSON object. The answers are lines of JSON: `planned` counts tensors as they are done,
and the last has the sums for each kind of tensor.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from weightsync.commands import agent
from weightsync.commands.checkpoint import Tensors
from weightsync.commands.plan.splits import Side, Splitter


class Flow(NamedTuple):
    bytes: int
    elements: int
    pieces: int


class Sums(NamedTuple):
    held: list[int]
    """The bytes that each trainer node publishes."""
    flows: list[list[Flow]]
    """By engine rank, and then by trainer node."""


class Traffic(NamedTuple):
    moving: Sums
    frozen: Sums
    window_bytes: int
    memory_limit: int | None


def add_up(
    kinds: Mapping[str, Tensors],
    spec: object,
    sides: tuple[Side, Side],
    ranks_per_node: int,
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
        "ranks_per_node": ranks_per_node,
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
        Sums(answer[kind]["held"], [[Flow(*flow) for flow in rank] for rank in answer[kind]["flows"]])
        for kind in ("moving", "frozen")
    )
    return Traffic(moving, frozen, answer["window_bytes"], answer.get("memory_limit"))
