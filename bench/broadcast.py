"""The Broadcast baseline: all-gather each tensor, cast, broadcast in buckets over gloo, slice on the engine.

Gloo's root sends a copy to every receiver, which NCCL does not. So a bucket crosses the link once, to the
engine's first rank, which passes it on within its host. Gathering, both hops and slicing overlap.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from bench.method import ENGINES, TRAINERS, End, EngineSide, TrainerSide
from bench.workload import Canonical, Model

_BUCKET_ELEMENTS = 8 * 2**20
_BUFFERS = 4


@dataclass(frozen=True)
class _Bucket:
    data: torch.Tensor
    tensors: list[tuple[Canonical, torch.Tensor]]


def _buckets(model: Model) -> list[_Bucket]:
    """Runs of whole tensors, laid in a ring of buffers."""
    runs: list[list[Canonical]] = []
    for tensor in model.tensors:
        if not runs or tensor.start + tensor.elements - runs[-1][0].start > _BUCKET_ELEMENTS:
            runs.append([])
        runs[-1].append(tensor)
    sizes = [[tensor.elements for tensor in run] for run in runs]
    ring = torch.empty(_BUFFERS, max(map(sum, sizes)), dtype=torch.bfloat16)
    buckets = []
    for index, (run, size) in enumerate(zip(runs, sizes, strict=True)):
        data = ring[index % _BUFFERS, : sum(size)]
        parts = zip(run, data.split(size), strict=True)
        buckets.append(_Bucket(data, [(tensor, part.view(tensor.shape)) for tensor, part in parts]))
    return buckets


class Sender(End):
    def __init__(self, side: TrainerSide) -> None:
        self._side = side
        self._buckets = _buckets(side.model)
        self._gathered = torch.empty(max(tensor.elements for tensor in side.model.tensors))

    def sync(self) -> None:
        sends: deque[Any] = deque()
        for bucket in self._buckets:
            if len(sends) == _BUFFERS:
                sends.popleft().wait()
            for tensor, place in bucket.tensors:
                whole = self._gather(tensor)
                if self._side.rank == 0:
                    place.copy_(whole)
            if self._side.rank == 0:
                sends.append(dist.broadcast(bucket.data, TRAINERS[0], self._side.bridge, async_op=True))
        for send in sends:
            send.wait()

    def _gather(self, tensor: Canonical) -> torch.Tensor:
        whole = self._gathered[: tensor.elements].view(tensor.shape)
        dist.all_gather_into_tensor(whole, self._side.shards[tensor.name], self._side.peers)
        return whole


class Receiver(End):
    def __init__(self, side: EngineSide) -> None:
        self._side = side
        self._buckets = _buckets(side.model)

    def sync(self) -> None:
        arrivals = deque(self._receive(bucket) for bucket in self._buckets[:_BUFFERS])
        for index, bucket in enumerate(self._buckets):
            arrivals.popleft().wait()
            relay = self._relay(bucket) if self._side.rank == 0 else None
            for tensor, whole in bucket.tensors:
                self._side.shards[tensor.name].copy_(tensor.engine_part(whole, self._side.rank))
            if relay is not None:
                relay.wait()
            if index + _BUFFERS < len(self._buckets):
                arrivals.append(self._receive(self._buckets[index + _BUFFERS]))

    def _receive(self, bucket: _Bucket) -> Any:
        if self._side.rank == 0:
            return dist.broadcast(bucket.data, TRAINERS[0], self._side.bridge, async_op=True)
        return self._relay(bucket)

    def _relay(self, bucket: _Bucket) -> Any:
        return dist.broadcast(bucket.data, ENGINES[0], self._side.peers, async_op=True)
