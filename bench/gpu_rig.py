"""Updates between two processes on one device: WeightSync's, as the plug-ins make them, and CUDA IPC's."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bench import cuda_ipc, network, product
from bench.errors import BenchError
from bench.gpu_ranks import Engine, GpuRank, Trainer
from bench.ranks import Call, Timed
from bench.rig import NOTICE_SECONDS, Update, check_bits
from bench.scenarios import Series, changed, reports, require, wire_bytes
from bench.workload import Model, State
from weightsync.demo.cleanup import scratch_folder
from weightsync.demo.workers import Worker, Workers

_TIMEOUT_SECONDS = 120
_DELTA = product.SNAPSHOT | {"transport": "Host"}
"""Deltas never take NCCL, and so these rows need none that works."""


def require_gpu() -> str:
    """The name of the GPU that is used."""
    if not torch.cuda.is_available():
        raise BenchError("the G rows were not measured: there is no GPU that torch can use.")
    return torch.cuda.get_device_name(0)


@dataclass(frozen=True)
class GpuRig:
    workers: Workers
    trainer: Worker
    engine: Worker
    executor: str
    window: str
    """What the reports must say. A fallback's time is not the row's."""

    def buckets(
        self, model: Model, repeats: int, *, kept: bool, bucket_bytes: int = cuda_ipc.BUCKET_BYTES
    ) -> Series:
        def update(state: State) -> Update:
            self.workers.call([self.trainer], GpuRank.load, state)
            self.engine.post(Timed.sync, time.monotonic())
            self.trainer.post(Timed.sync, time.monotonic() + NOTICE_SECONDS)
            return self._collect(state)

        self.workers.call([self.trainer, self.engine], GpuRank.allocate, model)
        self.trainer.post(Trainer.open_baseline, kept, bucket_bytes)
        self.engine.post(Engine.open_baseline, kept, bucket_bytes)
        self.workers.collect([self.trainer, self.engine])
        cold, *warm = map(update, _opposites(repeats))
        for worker in (self.engine, self.trainer):  # The engine unmaps a bucket before the trainer frees it.
            self.workers.call([worker], Timed.close)
        return Series(cold, warm)

    def fulls(self, model: Model, repeats: int) -> Series:
        """Both ranks are on one agent."""
        with self._joined(model, product.FULL, colocated=True):
            cold, *warm = map(self._deliver, _opposites(repeats))
        for update in warm:
            self._require(update, "full")
            for report in reports(update.trainers + update.engines):
                if report.window != self.window:
                    raise BenchError(f"a rank used a {report.window} window. {report.reason}")
            _require_whole(model, update.engines)
        return Series(cold, warm)

    def deltas(self, model: Model, repeats: int) -> Series:
        """Each rank has an agent of its own."""
        with self._in_step(model) as cold:
            warm = [self._deliver(State(1 + step)) for step in range(repeats)]
        for update in warm:
            self._require(update, "delta")
            if not 0.01 < (share := changed(update) / model.elements) < 0.02:
                raise BenchError(f"publish reports that {share:.2%} of the elements changed, and not 1.5%.")
        return Series(cold, warm)

    def wakes(self, model: Model, repeats: int) -> list[Call]:
        """The engine discards its weights, and gets them back from its node's host copy."""

        def wake() -> Call:
            self.workers.call([self.engine], Engine.sleep)
            call = self._update_alone("full")
            _require_whole(model, [call])
            return call

        with self._in_step(model):
            return [wake() for _ in range(1 + repeats)][1:]

    def fingerprints(self, model: Model, repeats: int) -> list[Call]:
        """An update with nothing new fingerprints the whole engine where it is."""
        with self._in_step(model):
            calls = [self._update_alone("none") for _ in range(repeats)]
            # Only an update that really reads the engine finds this.
            self.workers.call([self.engine], Engine.damage)
            self.workers.call([self.engine], Engine.update)
            self._check(State(0))
        return calls

    def copies(self, model: Model, repeats: int, *, from_host: bool) -> list[Call]:
        self.workers.call([self.engine], GpuRank.allocate, model)
        return self.workers.call([self.engine], Engine.copies, from_host, repeats)[0]

    @contextmanager
    def _joined(self, model: Model, transfer: Mapping[str, str], *, colocated: bool) -> Iterator[None]:
        self.workers.call([self.trainer, self.engine], GpuRank.allocate, model)
        with product.agents(network.LOOPBACK, transfer, colocated=colocated) as sockets:
            self.trainer.post(Trainer.join, sockets[0])
            self.engine.post(Engine.join, sockets[1])
            self.workers.collect([self.trainer, self.engine])
            yield
            self.workers.call([self.engine], Engine.leave)
            self.workers.call([self.trainer], Trainer.leave)

    @contextmanager
    def _in_step(self, model: Model) -> Iterator[Update]:
        """Yields the first sync. The engine begins with the trainer's weights, as from one checkpoint."""
        with self._joined(model, _DELTA, colocated=False):
            self.workers.call([self.engine], GpuRank.load, State(0))
            yield self._deliver(State(0))

    def _deliver(self, state: State) -> Update:
        self.workers.call([self.trainer], GpuRank.load, state)
        self.engine.post(Engine.receive)
        self.trainer.post(Trainer.deliver)
        return self._collect(state)

    def _collect(self, state: State) -> Update:
        published, updated = self.workers.collect([self.trainer, self.engine])
        self._check(state)
        return Update([published], [updated], link_bytes=0)

    def _update_alone(self, mode: str) -> Call:
        (call,) = self.workers.call([self.engine], Engine.update)
        self._check(State(0))
        self._require(Update([], [call], link_bytes=0), mode)
        return call

    def _check(self, state: State) -> None:
        check_bits(self.workers, [self.engine], Engine.wrong, state)

    def _require(self, update: Update, mode: str) -> None:
        require(update, mode)
        for report in reports(update.trainers + update.engines):
            if report.executor != self.executor:
                raise BenchError(f"a rank used the {report.executor} executor. {report.reason}")


def _opposites(repeats: int) -> list[State]:
    """A cold state and the warm ones. Every element differs from one to the next."""
    return [State(step, negated=step % 2 == 1) for step in range(1 + repeats)]


def _require_whole(model: Model, engines: list[Call]) -> None:
    if (moved := wire_bytes(engines)) < model.bytes:
        raise BenchError(f"a full update moved only {moved:,} of {model.bytes:,} bytes.")


@contextmanager
def start(device: str = "cuda:0") -> Iterator[GpuRig]:
    # Sharing an expandable segment needs the right to take another process's descriptors.
    environment = {"OMP_NUM_THREADS": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
    with scratch_folder() as scratch, Workers(_TIMEOUT_SECONDS) as workers:
        trainer, engine = workers.start("trainer", environment), workers.start("engine", environment)
        trainer.post(Trainer, device, scratch / "line")
        engine.post(Engine, device, scratch / "line")
        workers.collect([trainer, engine])
        trainer.post(Trainer.connect)
        engine.post(Engine.connect)
        workers.collect([trainer, engine])
        executor, window = ("cpu", "host") if device == "cpu" else ("cuda", "device")
        yield GpuRig(workers, trainer, engine, executor, window)
