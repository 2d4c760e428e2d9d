"""A safetensors file that the agent writes a snapshot into, through the window."""

import contextlib
import os
import secrets
from pathlib import Path

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._safetensors.file import create_mapped


def _key(shard: pb.Shard) -> str:
    if shard.extent == shard.shape:
        return shard.name
    slices = (f"{at}:{at + length}" for at, length in zip(shard.offset, shard.extent, strict=True))
    return f"{shard.name}[{', '.join(slices)}]"


class SnapshotFile:
    """Appears at its path only when it is complete."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        self._file = self._partial.open("x+b")

    def open(self, layout: pb.Layout) -> list[torch.Tensor]:
        """Writes the header, and returns for each shard the tensor that lies in the file."""
        wanted: dict[str, tuple[torch.dtype, list[int]]] = {}
        for shard in layout.shards:
            shape = [] if shard.traits & pb.Shard.SCALAR else list(shard.extent)
            wanted.setdefault(_key(shard), (getattr(torch, shard.dtype), shape))
        tensors = create_mapped(self._file, self._path, wanted)
        with torch.inference_mode(False):
            return [
                tensors[_key(shard)].view(*shard.extent).view(getattr(torch, shard.dtype))
                for shard in layout.shards
            ]

    def commit(self) -> None:
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(FileNotFoundError):
            self._partial.unlink()
