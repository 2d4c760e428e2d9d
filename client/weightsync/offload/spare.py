"""A second copy of the little that no sync carries, for an engine that is offloaded or scrambled when its
agent dies.
"""

from collections.abc import Iterable, Sequence

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb

# Rotary tables and padding fit. More than this is for the ledger alone to hold.
MAX_BYTES = 64 << 20


def _key(shard: pb.Shard) -> object:
    return shard.name, shard.dtype, tuple(shard.offset), tuple(shard.extent)


class Spare:
    def __init__(self, tensors: Sequence[tuple[pb.Shard, torch.Tensor]] = ()) -> None:
        self.held = bool(tensors)
        self._copies: dict[object, torch.Tensor] = {}
        self._not_kept = ""  # one of the tensors, if they were too large
        if sum(tensor.nbytes for _, tensor in tensors) > MAX_BYTES:
            self._not_kept = max(tensors, key=lambda pair: pair[1].nbytes)[0].name
        else:
            self._copies = {_key(shard): tensor.to("cpu", copy=True) for shard, tensor in tensors}

    def write_back(self, tensors: Iterable[tuple[pb.Shard, torch.Tensor]]) -> None:
        if self._not_kept:
            raise errors.CheckError(
                f"the copy of {self._not_kept}, which no sync carries, was lost while the engine was "
                "offloaded or scrambled. Restart the engine."
            )
        for shard, tensor in tensors:
            if (copy := self._copies.get(_key(shard))) is not None:
                tensor.copy_(copy)
