"""Asks the agent what each engine rank would get from each trainer node, and how versions would be published.

The request is one JSON object. The answers are lines of JSON: `planned` counts tensors as they are done,
and the last has the sums for each batch of tensors, the coordinator's decisions and the agent's sizes.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from weightsync._rank.sources.parts import dtype_name
from weightsync.commands import agent
from weightsync.commands.plan import deltas
from weightsync.commands.plan.contents import Content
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
    pieces: int
    later: int
    """The bytes of each version after the first."""
    decoded: int
    """Of such a version's changes."""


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
    sends_deltas: bool


def add_up(
    kinds: Mapping[str, Sequence[Content]],
    spec: object,
    sides: tuple[Side, Side],
    job: Job,
    splitter: Splitter,
    on_planned: Callable[[int], None],
) -> Traffic:
    """`kinds` has `moving` and `frozen`."""
    # A batch has one encoding, and no name twice. Scales bear their weight's name, and are excluded with it.
    batches: dict[tuple[str, str, int], list[dict[str, Any]]] = defaultdict(list)
    for kind, contents in kinds.items():
        batches[kind, deltas.FLOATS, 0] = []
        for name, tensor, encoding, output, _ in contents:
            trainer, engine = (splitter.split(name, tensor.shape, side) for side in sides)
            if output and tensor.ndim < 2:  # A whole weight's scale, or its shape, comes from one rank.
                trainer = trainer[0], 1, 0, 1
            batches[kind, encoding, output].append(
                {
                    "name": name,
                    "shape": list(tensor.shape) or [1],
                    "dtype": dtype_name(tensor.dtype),
                    "width": tensor.itemsize,
                    "trainer": trainer,
                    "engine": engine,
                }
            )
    request = {
        "spec": spec,
        "ranks_per_node": job.ranks_per_node,
        "replicas": job.replicas,
        "waiting": job.waiting,
        **{f"{side.name}_ranks": side.ranks for side in sides},
        "tensors": {str(key): batch for key, batch in batches.items()},
    }
    answer = _ask(request, on_planned)
    first, later = Decision(**answer["first"]), Decision(**answer["later"])
    sends_deltas = later.changes in deltas.DETECTORS and job.changed <= 0.5

    def flow(encoding: str, size: int, elements: int, pieces: int) -> Flow:
        if not sends_deltas:
            return Flow(size, pieces, size, 0)
        return Flow(
            size, pieces, *deltas.estimate(encoding, later.changes, job.changed, size, elements, pieces)
        )

    def sums(kind: str) -> Sums:
        encodings = [key[1] for key in batches if key[0] == kind]
        held, blocks, flows, shards = (
            [answer[str(key)][field] for key in batches if key[0] == kind] for field in Sums._fields
        )
        added = [
            [
                Flow(*_added(flow(encoding, *part) for encoding, part in zip(encodings, parts, strict=True)))
                for parts in zip(*of_rank, strict=True)
            ]
            for of_rank in zip(*flows, strict=True)
        ]
        return Sums(_added(held), _added(blocks), added, sum(shards))

    sizes, limit = Sizes(**answer["sizes"]), answer.get("memory_limit")
    return Traffic(
        sums("moving"), sums("frozen"), first, later, sizes, answer["delta_share"], limit, sends_deltas
    )


def _added(rows: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _ask(request: Mapping[str, Any], on_planned: Callable[[int], None]) -> dict[str, Any]:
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
    return answer
