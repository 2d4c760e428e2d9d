"""Row G2's two processes: a trainer and an engine that each hold the whole model on one device."""

import multiprocessing
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

import torch

import weightsync
from bench import cuda_ipc, product
from bench.ranks import Timed
from bench.workload import Llama


class _Rank(Timed):
    _line: Connection

    def __init__(self, model: Llama, device: str, dtype: torch.dtype) -> None:
        # For host memory, torch passes a bucket's descriptor only between processes that share this key.
        multiprocessing.current_process().authkey = b"bench"
        self._device = torch.device(device)
        self._weights = {
            tensor.name: torch.zeros(tensor.shape, dtype=dtype, device=device) for tensor in model.tensors
        }

    def _values(self, seed: int) -> dict[str, torch.Tensor]:
        """Either process can draw them, so the engine is checked against nothing that was sent."""
        generator = torch.Generator(self._device).manual_seed(seed)
        return {
            name: torch.randn(weight.shape, generator=generator, device=self._device)
            for name, weight in self._weights.items()
        }


class Trainer(_Rank):
    def __init__(self, model: Llama, device: str, path: Path) -> None:
        super().__init__(model, device, torch.float32)
        self._listener = Listener(str(path))

    def connect(self) -> None:
        self._line = self._listener.accept()

    def open_product(self, socket: str) -> None:
        self._end = product.Publishing(weightsync.Publisher(self._weights, socket=socket))

    def open_baseline(self, kept: bool, bucket_bytes: int) -> None:
        self._end = cuda_ipc.Sender(self._weights.values(), self._line, kept, bucket_bytes)

    def load(self, seed: int) -> None:
        for name, values in self._values(seed).items():
            self._weights[name].copy_(values)
        torch.get_device_module(self._device).synchronize(self._device)


class Engine(_Rank):
    def __init__(self, model: Llama, device: str, path: Path) -> None:
        super().__init__(model, device, torch.bfloat16)
        self._path = path

    def connect(self) -> None:
        self._line = Client(str(self._path))

    def open_product(self, socket: str) -> None:
        self._end = product.Subscribing(weightsync.Subscriber(self._weights, socket=socket))

    def open_baseline(self, kept: bool, bucket_bytes: int) -> None:
        self._end = cuda_ipc.Receiver(self._weights.values(), self._line, kept, bucket_bytes)

    def wrong(self, seed: int) -> list[str]:
        return [
            name
            for name, values in self._values(seed).items()
            if not torch.equal(self._weights[name].view(torch.int16), values.bfloat16().view(torch.int16))
        ]
