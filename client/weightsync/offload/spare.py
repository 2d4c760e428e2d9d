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
        self._saved = {_key(shard): shard.name for shard, _ in tensors}
        self._copies: dict[object, torch.Tensor] = {}
        self._not_kept = ""  # one of the tensors, if they were too large
        if sum(tensor.nbytes for _, tensor in tensors) > MAX_BYTES:
            self._not_kept = max(tensors, key=lambda pair: pair[1].nbytes)[0].name
        else:
            self._copies = {_key(shard): tensor.to("cpu", copy=True) for shard, tensor in tensors}

    def confirm(self, now: pb.Inventory, unwritten: Iterable[int]) -> None:
        """Requires that what was saved has its place again, and that no shard is left with no source."""
        shards = now.layout.shards
        present = set(map(_key, shards))
        names = {*now.unreadable, *(shard.name for shard in shards)}
        for key, name in self._saved.items():
            if key not in present and name in names:
                raise errors.LayoutError(
                    f"{name}, which the offload saved, has no memory now, or another shape or dtype. "
                    "Bring it back as it was, before update or in before_update."
                )
        for shard in (shards[number] for number in unwritten):
            if _key(shard) not in self._saved:
                raise errors.CheckError(
                    f"there is no source for {shard.name}: the offload did not save it, and the newest "
                    "version excludes it. Take it out of spec.transfer.exclude and publish again."
                )

    def write_back(self, tensors: Iterable[tuple[pb.Shard, torch.Tensor]]) -> None:
        if self._not_kept:
            raise errors.CheckError(
                f"the copy of {self._not_kept}, which no sync carries, was lost while the engine was "
                "offloaded or scrambled. Restart the engine."
            )
        for shard, tensor in tensors:
            if (copy := self._copies.get(_key(shard))) is not None:
                tensor.copy_(copy)
