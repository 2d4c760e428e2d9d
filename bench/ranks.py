"""The processes: two FSDP2 trainer ranks, and two tensor-parallel ranks for each engine."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import weightsync
from bench import cpu
from bench.method import ENGINES, TRAINERS, End, EnginePart, EngineSide, TrainerSide
from bench.recording import Run, adamw
from bench.workload import RANKS, Canonical, Model, State, tile


@dataclass(frozen=True)
class Call:
    """One rank's part in an update. The times are CLOCK_MONOTONIC, which all the processes share."""

    entered: float
    returned: float
    report: weightsync.Report | None
    cpu_before: Mapping[str, float] = field(default_factory=dict)
    cpu_after: Mapping[str, float] = field(default_factory=dict)
    """The CPU seconds that each watched group of processes had used when the call began, and ended."""

    @property
    def seconds(self) -> float:
        return self.returned - self.entered


class Timed:
    """A process that takes part in updates."""

    _end: End
    _watched: Mapping[str, Sequence[int]] = {}

    def pid(self) -> int:
        return os.getpid()

    def watch(self, groups: Mapping[str, Sequence[int]]) -> None:
        """Until `close`, each call reads the CPU time of these processes, outside its own timing."""
        self._watched = groups

    def sync(self, start: float) -> Call:
        time.sleep(max(0, start - time.monotonic()))
        cpu_before = self._cpu_seconds()
        entered = time.monotonic()
        report = self._end.sync()
        return Call(entered, time.monotonic(), report, cpu_before, self._cpu_seconds())

    def close(self) -> None:
        self._end.close()
        del self._end
        self._watched = {}

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(map(cpu.seconds, pids)) for name, pids in self._watched.items()}


class Rank(Timed):
    _side: TrainerSide | EnginePart
    _recording: torch.Tensor

    @property
    def shards(self) -> dict[str, torch.Tensor]:
        return self._side.shards

    def replay(self, recording: torch.Tensor) -> None:
        self._recording = recording

    def open(self, end: Callable[..., End], *arguments: object) -> None:
        self._end = end(self._side, *arguments)


def _join_world(world_rank: int, rendezvous: Path) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Returns the group of this rank's side, and that of the first rank of each side."""
    store = dist.FileStore(str(rendezvous), 2 * RANKS)
    dist.init_process_group("gloo", store=store, rank=world_rank, world_size=2 * RANKS)
    groups: list[Any] = [dist.new_group(ranks) for ranks in (TRAINERS, ENGINES, [TRAINERS[0], ENGINES[0]])]
    return groups[world_rank // RANKS], groups[2]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


class TrainerRank(Rank):
    _side: TrainerSide

    def __init__(self, rank: int, rendezvous: Path, model: Model, recording: torch.Tensor) -> None:
        from torch.distributed.fsdp import fully_shard  # It is slow to import, and only this rank needs it.

        peers, bridge = _join_world(TRAINERS[rank], rendezvous)
        mesh = DeviceMesh.from_group(peers, "cpu")
        with torch.device("meta"):
            module: Any = model.build()
        for part in [*module.model.layers.children(), module]:
            fully_shard(part, mesh=mesh)
        module.to_empty(device="cpu")
        shards = {name: parameter.detach().to_local() for name, parameter in module.named_parameters()}
        self._side = TrainerSide(model, rank, module, shards, peers, bridge)
        self._recording = recording

    def load(self, state: State) -> None:
        """Stands in for the optimizer's step."""
        values = state.values(self._recording)
        for tensor in self._side.model.tensors:
            rows = self._side.shards[tensor.name]
            tile(values, tensor.start + self._side.rank * rows.numel(), rows)

    def resume(self, run: Run) -> None:
        """Sets up a real optimizer, as it was after the run's first step."""
        optimizer = adamw(self._side.module.parameters())
        for key, values in run.moments.items():
            for parameter, moment in self._spread(values):
                optimizer.state[parameter].update({key: moment, "step": torch.tensor(float(run.count))})
        self._side, self._gradients = replace(self._side, optimizer=optimizer), run.gradients

    def step(self, state: State) -> None:
        """Reaches `state` from the one before it by taking the recorded step again."""
        assert self._side.optimizer is not None
        for parameter, gradient in self._spread(self._gradients[state.step]):
            parameter.grad = gradient
        self._side.optimizer.step()

    def _spread(self, values: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter, and its part of `values`, sharded as it is."""
        for tensor, parameter in zip(self._side.model.tensors, self._side.module.parameters(), strict=True):
            part: Any = torch.empty_like(parameter)
            rows = part.to_local()
            tile(values, tensor.start + self._side.rank * rows.numel(), rows)
            yield parameter, part

    def bytes_sent(self, interfaces: Sequence[str]) -> list[int]:
        """By this rank's host, as the kernel counts them."""
        counters = dict(
            line.strip().split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]
        )
        return [int(counters[interface].split()[8]) for interface in interfaces]


class EngineRank(Rank):
    def __init__(self, rank: int, rendezvous: Path | None, model: Model, recording: torch.Tensor) -> None:
        """Without `rendezvous` it stays out of the gloo world, and can serve no baseline."""
        self._scratch = torch.empty(max(tensor.elements for tensor in model.tensors), dtype=torch.bfloat16)
        shards = {
            tensor.name: tensor.engine_part(self._scratch[: tensor.elements].view(tensor.shape), rank).clone(
                memory_format=torch.contiguous_format
            )
            for tensor in model.tensors
        }
        if rendezvous is None:
            self._side = EnginePart(model, rank, shards)
        else:
            self._side = EngineSide(model, rank, shards, *_join_world(ENGINES[rank], rendezvous))
        self._recording = recording
        # A new one for each check would scatter the heap, and count as the product's memory.
        self._values = torch.empty_like(recording[0], dtype=torch.bfloat16)

    def load(self, state: State | None) -> None:
        """Takes the weights as if from a checkpoint, or with None, forgets them."""
        if state is None:
            for shard in self._side.shards.values():
                shard.zero_()
        else:
            for name, expected in self._expected(state):
                self._side.shards[name].copy_(expected)

    def wrong(self, state: State) -> list[str]:
        """The tensors whose bits are not those of `state`, worked out from the recording alone."""
        return [
            name
            for name, expected in self._expected(state)
            if not torch.equal(_bits(self._side.shards[name]), _bits(expected))
        ]

    def _expected(self, state: State) -> Iterator[tuple[str, torch.Tensor]]:
        values = self._values.copy_(state.values(self._recording))
        for tensor in self._side.model.tensors:
            whole = self._scratch[: tensor.elements].view(tensor.shape)
            tile(values, tensor.start, whole)
            yield from self._parts(tensor, whole)

    def _parts(self, tensor: Canonical, whole: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """What this rank holds of one bf16 tensor, by name."""
        yield tensor.name, tensor.engine_part(whole, self._side.rank)
