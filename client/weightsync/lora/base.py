"""Notices writes to the frozen base without reading all of it."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch

from weightsync._proto import window_pb2 as pb
from weightsync.views import Views

_SAMPLE = 64


class BaseWatch:
    """Keeps no tensor alive."""

    def __init__(self) -> None:
        self._state: object = None
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def touched(self, views: Views) -> bool:
        """Whether a frozen shard may have been written or replaced since the last call."""
        frozen = [number for number, traits in enumerate(views.traits) if traits & pb.Shard.FROZEN]
        filled = [number for number in frozen if views.tensors[number].numel()]
        tensors = [views.tensors[number] for number in filled]
        storages = [tensor.untyped_storage() for tensor in tensors]
        versions = _versions([views.found.tensors[views.shards[number][1].leaf] for number in filled])
        state = (
            [views.infos[number] for number in frozen],
            [(tensor.data_ptr(), tensor.stride()) for tensor in tensors],
            versions,
            _sample(tensors),
        )
        # A new tensor may have a freed one's address and version, but it cannot have its storage object.
        same = (
            versions is not None
            and state == self._state
            and all(old() is new for old, new in zip(self._storages, storages, strict=True))
        )
        self._state, self._storages = state, list(map(weakref.ref, storages))
        return not same


def _versions(tensors: list[torch.Tensor]) -> list[int] | None:
    """None if writes to one of them are not counted."""
    with torch._C.DisableTorchFunctionSubclass():
        # A DTensor and its local tensor each count only the writes made through themselves.
        local = [getattr(tensor, "_local_tensor", None) for tensor in tensors]
        counted = tensors + [tensor for tensor in local if tensor is not None]
        if any(tensor.is_inference() for tensor in counted):
            return None
        return [tensor._version for tensor in counted]


def _sample(tensors: Sequence[torch.Tensor]) -> bytes:
    """A digest of the start of each diagonal.

    Writes through `.data` are not counted, and PEFT's merge and unmerge are such writes: together they leave
    rounding errors all over the base.
    """
    diagonals = defaultdict(list)
    for tensor in tensors:
        axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] > 1] or [(1, 1)]
        sizes, strides = zip(*axes, strict=True)
        diagonal = tensor.as_strided((min(_SAMPLE, *sizes),), (sum(strides),))
        diagonals[tensor.device, tensor.dtype].append(diagonal.unsqueeze(1).view(torch.uint8))
    digest = hashlib.sha256()
    for group in diagonals.values():
        joined = torch.cat(group).view(-1)
        buffer = bytearray(len(joined))
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(joined)
        digest.update(buffer)
    return digest.digest()
