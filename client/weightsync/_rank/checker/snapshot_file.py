"""A safetensors file that the agent writes a snapshot into, through the window.

The safetensors library wants every tensor in memory at once, and a snapshot may be most of a node's.
"""

import contextlib
import json
import math
import mmap
import os
import secrets
import struct
from pathlib import Path

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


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
        header: dict[str, object] = {}
        metadata = {"format": "pt"}
        places: dict[str, tuple[int, int]] = {}
        size = 0
        # The format allows no gaps, so only this order keeps every tensor aligned.
        for shard in sorted(layout.shards, key=lambda shard: -shard.width):
            if (key := _key(shard)) in places:
                continue
            places[key] = size, size + math.prod(shard.extent) * shard.width
            size = places[key][1]
            if shard.dtype not in _DTYPES:
                metadata[key] = shard.dtype
            header[key] = {
                "dtype": _DTYPES.get(shard.dtype, f"I{8 * shard.width}"),
                "shape": [] if shard.traits & pb.Shard.SCALAR else list(shard.extent),
                "data_offsets": places[key],
            }
        text = json.dumps({**header, "__metadata__": metadata}).encode()
        text += b" " * (-len(text) % 8)
        start = 8 + len(text)
        try:
            # On a full disk, a write to a mapping would kill the process.
            os.posix_fallocate(self._file.fileno(), 0, start + size)
            mapping = mmap.mmap(self._file.fileno(), start + size)
        except OSError as error:
            raise errors.Error(
                f"cannot write {start + size} bytes to {self._path}: {error.strerror}."
            ) from None
        mapping[:start] = struct.pack("<Q", len(text)) + text
        with torch.inference_mode(False):
            memory = torch.frombuffer(mapping, dtype=torch.uint8)[start:]
            return [
                memory[slice(*places[_key(shard)])].view(getattr(torch, shard.dtype)).view(*shard.extent)
                for shard in layout.shards
            ]

    def commit(self) -> None:
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(FileNotFoundError):
            self._partial.unlink()
