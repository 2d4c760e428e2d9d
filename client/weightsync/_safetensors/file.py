"""Maps one safetensors file.

The `safetensors` package maps files as writable, which Linux refuses for one that is larger than memory.
"""

import json
import math
import mmap
import os
import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from weightsync.errors import SpecError

MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "BOOL": "bool"},
    **{
        f"{sign}{bits}": f"{name}{bits}"
        for sign, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
}


class _Entry(NamedTuple):
    begin: int
    end: int
    name: str
    shape: list[int]
    dtype: torch.dtype


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """Only the header is read. The tensors must not be written."""
    if not path.is_file():
        raise SpecError(f"{path} is not a file." if path.exists() else f"there is no file or folder {path}.")
    try:
        with path.open("rb") as file:
            start, entries = _read_header(file)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return {entry.name: _view(data, start, entry) for entry in entries}
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as fault:
        raise SpecError(f"{path} {fault}") from None


def _view(data: mmap.mmap, start: int, entry: _Entry) -> torch.Tensor:
    if entry.begin == entry.end:
        return torch.empty(entry.shape, dtype=entry.dtype)
    count = math.prod(entry.shape)
    return torch.frombuffer(data, dtype=entry.dtype, count=count, offset=start + entry.begin).view(
        entry.shape
    )


def _read_header(file: BinaryIO) -> tuple[int, list[_Entry]]:
    """Where the data start, and the tensors in their order there."""
    size, first = os.fstat(file.fileno()).st_size, file.read(_LENGTH_BYTES)
    start = _LENGTH_BYTES + int.from_bytes(first, "little")
    if first == b"version ":
        raise ValueError("is a Git LFS pointer, and not the weights. Run git lfs pull.")
    if start - _LENGTH_BYTES > MAX_HEADER_BYTES:
        raise ValueError("is not a safetensors file: it does not begin with the length of a header.")
    _check_whole(size, start)
    try:
        header = json.loads(file.read(start - _LENGTH_BYTES).decode(), object_pairs_hook=_unique)
        entries = [_entry(name, fields) for name, fields in header.items() if name != "__metadata__"]
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"has a damaged header: {error}.") from None

    entries.sort(key=lambda entry: (entry.begin, entry.end))
    end = 0
    for entry in entries:
        if entry.begin != end:
            raise ValueError(
                f"has a damaged header: {entry.name} begins at byte {entry.begin}, and not {end}."
            )
        end = entry.end
    _check_whole(size, start + end)
    if size > start + end:
        raise ValueError(f"has {size:,} bytes, and its header describes only {start + end:,}.")
    return start, entries


def _check_whole(size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(
            f"is truncated: it has {size:,} bytes, and needs {needed:,}. Is it still being written?"
        )


def _entry(name: str, fields: dict[str, Any]) -> _Entry:
    dtype = getattr(torch, _DTYPES.get(str(fields.get("dtype")), ""), None)
    if dtype is None:
        raise ValueError(f"{name} has the dtype {fields.get('dtype')}, which this torch cannot hold")
    shape, offsets = fields.get("shape"), fields.get("data_offsets")
    if not (_is_counts(shape, 2**31) and _is_counts(offsets, 2**63) and len(fields["data_offsets"]) == 2):
        raise ValueError(f"{name} has no valid shape and data_offsets")
    shape, (begin, end) = fields["shape"], fields["data_offsets"]
    if len(shape) > 8 or math.prod(max(size, 1) for size in shape) >= 2**60:
        raise ValueError(f"{name} has more axes or elements than the limits allow")
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} has the shape {shape}, and {end - begin} bytes")
    return _Entry(begin, end, name, shape, dtype)


def _is_counts(values: object, most: int) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value <= most for value in values)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"it has {key} twice")
        mapping[key] = value
    return mapping
