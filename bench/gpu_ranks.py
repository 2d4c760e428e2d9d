"""The GPU rows' two processes: a trainer rank and an engine rank that hold the same tensors on one device."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

import torch

import weightsync
from bench import cuda_ipc
from bench.ranks import Call, Timed
from bench.workload import Model, State

_MOVED_SHARE = 0.0075
"""A state moves this share of the first one's elements, so two states differ in twice as many."""
_COPY_BYTES = 1 << 30


def _timed(work: Callable[[], weightsync.Report | None]) -> Call:
    entered = time.monotonic()
    report = work()
    return Call(entered, time.monotonic(), report)


class GpuRank(Timed):
    """`Timed.sync` is for the baseline."""

    _line: Connection
    _dtype: torch.dtype

    def __init__(self, device: str) -> None:
        # For host memory, torch passes a bucket's descriptor only between processes that share this key.
        multiprocessing.current_process().authkey = b"bench"
        self._device = torch.device(device)
        self._weights: dict[str, torch.Tensor] = {}

    def allocate(self, model: Model) -> None:
        self._weights = {}  # The last model's memory is free before the next is taken.
        for tensor in model.tensors:
            self._weights[tensor.name] = torch.zeros(tensor.shape, dtype=self._dtype, device=self._device)

    def load(self, state: State) -> None:
        for weight, values in self._values(state):
            weight.copy_(values)
        self._synchronize()

    def _values(self, state: State) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Either process can draw them, so the engine is checked against nothing that was sent."""
        first, moves = (torch.Generator(self._device).manual_seed(seed) for seed in (0, 1 + state.step))
        for weight in self._weights.values():
            values = torch.randn(weight.shape, generator=first, device=self._device).bfloat16()
            moved = torch.rand(weight.shape, generator=moves, device=self._device) < _MOVED_SHARE
            values.view(torch.int16).add_(moved)  # One unit in the last place, as a small step gives.
            yield weight, -values if state.negated else values

    def _synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize(self._device)


class Trainer(GpuRank):
    _dtype = torch.float32

    def __init__(self, device: str, path: Path) -> None:
        super().__init__(device)
        self._listener = Listener(str(path))

    def connect(self) -> None:
        self._line = self._listener.accept()

    def open_baseline(self, kept: bool, bucket_bytes: int) -> None:
        self._end = cuda_ipc.Sender(self._weights.values(), self._line, kept, bucket_bytes)

    def join(self, socket: str) -> None:
        self._publisher = weightsync.Publisher(self._weights, socket=socket)

    def leave(self) -> None:
        self._publisher.close()
        del self._publisher

    def deliver(self) -> Call:
        """Makes the calls of `weightsync.Driver.sync`, and returns the time of `publish`."""
        published = _timed(lambda: self._publisher.publish(will_serve=True))
        assert published.report is not None
        self._publisher.wait(published.report.version, staged=True)
        with self._publisher.serving():
            self._line.send(published.report.version)
            self._line.recv()
        return published


class Engine(GpuRank):
    _dtype = torch.bfloat16

    def __init__(self, device: str, path: Path) -> None:
        super().__init__(device)
        self._path = path

    def connect(self) -> None:
        self._line = Client(str(self._path))

    def open_baseline(self, kept: bool, bucket_bytes: int) -> None:
        self._end = cuda_ipc.Receiver(self._weights.values(), self._line, kept, bucket_bytes)

    def join(self, socket: str) -> None:
        self._subscriber = weightsync.Subscriber(self._weights, socket=socket)

    def leave(self) -> None:
        self._subscriber.close()
        del self._subscriber

    def receive(self) -> Call:
        """Calls `update` when the trainer says so, and returns its time."""
        version = self._line.recv()
        updated = _timed(lambda: self._subscriber.update(version))
        self._line.send(None)
        return updated

    def update(self) -> Call:
        return _timed(self._subscriber.update)

    def sleep(self) -> None:
        self._subscriber.offload()
        for weight in self._weights.values():
            weight.zero_()
        self._synchronize()

    def damage(self) -> None:
        *_, last = self._weights.values()
        last.view(torch.int16).view(-1)[-1] ^= 1

    def copies(self, from_host: bool, repeats: int) -> list[Call]:
        """Plain copies of as many bytes as the weights have, from pinned memory or within the device."""
        total = sum(weight.nbytes for weight in self._weights.values())
        target = torch.empty(min(total, _COPY_BYTES), dtype=torch.uint8, device=self._device)
        if from_host:
            source = torch.ones(len(target), dtype=torch.uint8, pin_memory=target.is_cuda)
        else:
            source = torch.ones_like(target)

        def copy() -> None:
            for done in range(0, total, len(target)):
                target[: total - done].copy_(source[: total - done], non_blocking=True)
            self._synchronize()

        return [_timed(copy) for _ in range(1 + repeats)][1:]

    def wrong(self, state: State) -> list[str]:
        return [
            name
            for name, (weight, values) in zip(self._weights, self._values(state), strict=True)
            if not torch.equal(weight.view(torch.int16), values.view(torch.int16))
        ]
