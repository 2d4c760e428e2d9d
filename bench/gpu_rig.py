"""Row G2: full updates between two processes on one device, by WeightSync and by torch's CUDA IPC."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from bench import cuda_ipc, network, product
from bench.errors import BenchError
from bench.gpu_ranks import Engine, Trainer
from bench.ranks import Timed
from bench.rig import NOTICE_SECONDS, Update
from bench.scenarios import Series, reports, require, wire_bytes
from bench.workload import Llama
from weightsync.demo.cleanup import scratch_folder
from weightsync.demo.workers import Worker, Workers

_TIMEOUT_SECONDS = 120
_HOST_MEMORY = "24Mi"
"""Room for the two ranks' host windows, and none for a store."""


def require_gpu() -> str:
    """The name of the GPU that is used."""
    if not torch.cuda.is_available():
        raise BenchError("G2 was not measured: there is no GPU that torch can use.")
    return torch.cuda.get_device_name(0)


@dataclass
class GpuRig:
    model: Llama
    workers: Workers
    trainer: Worker
    engine: Worker
    seeds: Iterator[int] = field(default_factory=itertools.count)

    def buckets(self, repeats: int, *, kept: bool, bucket_bytes: int = cuda_ipc.BUCKET_BYTES) -> Series:
        self.trainer.post(Trainer.open_baseline, kept, bucket_bytes)
        self.engine.post(Engine.open_baseline, kept, bucket_bytes)
        return self._series(repeats)

    def fulls(self, repeats: int, *, window: str = "device") -> Series:
        limit = {"hostMemory": {"limit": _HOST_MEMORY}}
        with product.agents(network.LOOPBACK, product.FULL, colocated=True, more=limit) as (socket, _):
            self.trainer.post(Trainer.open_product, socket)
            self.engine.post(Engine.open_product, socket)
            series = self._series(repeats)
        for update in series.warm:
            require(update, "full")
            for report in reports(update.trainers + update.engines):
                if report.window != window:
                    raise BenchError(f"a rank used a {report.window} window. {report.reason}")
            if (moved := wire_bytes(update.engines)) < self.model.bytes:
                raise BenchError(f"a full update moved only {moved:,} of {self.model.bytes:,} bytes.")
        return series

    def _series(self, repeats: int) -> Series:
        self.workers.collect([self.trainer, self.engine])
        cold, *warm = (self._update(next(self.seeds)) for _ in range(1 + repeats))
        for worker in (self.engine, self.trainer):  # The engine unmaps a bucket before the trainer frees it.
            self.workers.call([worker], Timed.close)
        return Series(cold, warm)

    def _update(self, seed: int) -> Update:
        """Every element changes, and the engine is already waiting. Its bits are then checked, untimed."""
        self.workers.call([self.trainer], Trainer.load, seed)
        self.engine.post(Timed.sync, time.monotonic())
        self.trainer.post(Timed.sync, time.monotonic() + NOTICE_SECONDS)
        published, updated = self.workers.collect([self.trainer, self.engine])
        if wrong := self.workers.call([self.engine], Engine.wrong, seed)[0]:
            raise BenchError(f"the engine holds the wrong bits in {len(wrong)} tensors, first {wrong[0]}.")
        return Update([published], [updated], link_bytes=0)


@contextmanager
def start(model: Llama, device: str = "cuda:0") -> Iterator[GpuRig]:
    # Sharing an expandable segment needs the right to take another process's descriptors.
    environment = {"OMP_NUM_THREADS": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
    with scratch_folder() as scratch, Workers(_TIMEOUT_SECONDS) as workers:
        trainer, engine = workers.start("trainer", environment), workers.start("engine", environment)
        trainer.post(Trainer, model, device, scratch / "line")
        engine.post(Engine, model, device, scratch / "line")
        workers.collect([trainer, engine])
        trainer.post(Trainer.connect)
        engine.post(Engine.connect)
        workers.collect([trainer, engine])
        yield GpuRig(model, workers, trainer, engine)
