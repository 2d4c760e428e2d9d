"""Full updates through TorchStore, as its README has them: Monarch actors put and get DTensors.

TorchStore pins its own torch, so this runs in an environment of its own.
Usage: python -m bench.peers.torchstore_job FOLDER. It reads job.pt there, and writes calls.json.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchstore
from monarch.actor import Actor, current_rank, endpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torchstore.utils import spawn_actors

from bench.errors import BenchError
from bench.ranks import EngineRank
from bench.workload import RANKS, State, tile


class _Rank(Actor):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        self.rank, self.folder = current_rank().rank, folder
        self.model, self.recording, _ = torch.load(folder / "job.pt", weights_only=False)
        os.environ["LOCAL_RANK"] = str(self.rank)

    def join(self) -> Any:
        store = dist.FileStore(str(self.folder / type(self).__name__), RANKS)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=RANKS)
        return init_device_mesh("cpu", (RANKS,))


class Trainer(_Rank):
    @endpoint  # type: ignore[untyped-decorator]
    async def start(self) -> None:
        mesh = self.join()
        self.rows = [torch.zeros(each.shape[0] // RANKS, *each.shape[1:]) for each in self.model.tensors]
        self.casts = [rows.bfloat16() for rows in self.rows]
        self.weights = {
            tensor.name: DTensor.from_local(cast, mesh, [Shard(0)])
            for tensor, cast in zip(self.model.tensors, self.casts, strict=True)
        }

    @endpoint  # type: ignore[untyped-decorator]
    async def load(self, state: State) -> None:
        values = state.values(self.recording)
        for tensor, rows in zip(self.model.tensors, self.rows, strict=True):
            tile(values, tensor.start + self.rank * rows.numel(), rows)

    @endpoint  # type: ignore[untyped-decorator]
    async def sync(self) -> tuple[float, float]:
        entered = time.monotonic()
        for cast, rows in zip(self.casts, self.rows, strict=True):
            cast.copy_(rows)
        await torchstore.put_state_dict(self.weights, "weights")
        return entered, time.monotonic()


class Engine(_Rank):
    @endpoint  # type: ignore[untyped-decorator]
    async def start(self) -> None:
        mesh = self.join()
        self.engine = EngineRank(self.rank, None, self.model, self.recording)
        self.weights = {
            tensor.name: DTensor.from_local(
                self.engine.shards[tensor.name],
                mesh,
                [Replicate() if tensor.cut is None else Shard(tensor.cut)],
            )
            for tensor in self.model.tensors
        }

    @endpoint  # type: ignore[untyped-decorator]
    async def sync(self) -> tuple[float, float]:
        entered = time.monotonic()
        await torchstore.get_state_dict("weights", self.weights)
        return entered, time.monotonic()

    @endpoint  # type: ignore[untyped-decorator]
    async def check(self, state: State) -> None:
        if wrong := self.engine.wrong(state):
            raise BenchError(f"TorchStore left the wrong bits in {len(wrong)} tensors, first {wrong[0]}.")


async def main(folder: Path) -> None:
    await torchstore.initialize(RANKS, torchstore.LocalRankStrategy())
    trainers = await spawn_actors(RANKS, Trainer, "trainer", folder=folder)
    await trainers.start.call()
    engines = await spawn_actors(RANKS, Engine, "engine", folder=folder)
    await engines.start.call()
    (folder / "started").touch()
    updates = []
    for state in torch.load(folder / "job.pt", weights_only=False)[2]:
        await trainers.load.call(state)
        updates.append([[times for _, times in await side.sync.call()] for side in (trainers, engines)])
        await engines.check.call(state)
    (folder / "calls.json").write_text(json.dumps(updates))
    await torchstore.shutdown()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
