"""A second copy of the little that no sync carries, for an engine that is offloaded or scrambled when its
agent dies.
"""

from collections.abc import Iterable, Sequence

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.sources.parts import Spelling

# Rotary tables and padding fit. More than this is for the ledger alone to hold.
MAX_BYTES = 64 << 20


def _key(shard: pb.Shard) -> object:
    """An alternate may be a square tensor's transpose, under the same name."""
    alternate = Spelling(shard.absent).is_alternate
    return shard.name, shard.dtype, tuple(shard.offset), tuple(shard.extent), alternate


def _is_loaders(shard: pb.Shard) -> bool:
    return bool(shard.traits & pb.Shard.LOADED)


class Spare:
    def __init__(self, tensors: Sequence[tuple[pb.Shard, torch.Tensor]] = ()) -> None:
        self.held = bool(tensors)
        self._saved = {_key(shard): shard.name for shard, _ in tensors}
        self._copies: dict[object, torch.Tensor] = {}
        self._without_copy: list[pb.Shard] = []
        room = MAX_BYTES
        # Tensors that the loader fills come last, as a load may restore them without a copy.
        for shard, tensor in sorted(tensors, key=lambda pair: (_is_loaders(pair[0]), pair[1].nbytes)):
            if (room := room - tensor.nbytes) >= 0:
                self._copies[_key(shard)] = tensor.to("cpu", copy=True)
            else:
                self._without_copy.append(shard)
        if not all(map(_is_loaders, self._without_copy)):
            self._copies = {}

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
                    "version excludes it. Take it out of spec.transfer.exclude and publish again. To keep "
                    "it out, list it there by this name before the offload."
                )

    def write_back(self, tensors: Iterable[tuple[pb.Shard, torch.Tensor]]) -> list[pb.Shard]:
        """Restores the copies. Returns the shards that have none, which the loader must rewrite."""
        if lost := [shard.name for shard in self._without_copy if not _is_loaders(shard)]:
            raise errors.CheckError(
                f"the copy of {lost[-1]}, which no sync carries, was lost while the engine was "
                "offloaded or scrambled. Restart the engine."
            )
        for shard, tensor in tensors:
            if (copy := self._copies.get(_key(shard))) is not None:
                tensor.copy_(copy)
        return self._without_copy
