"""One safetensors file.

`save`, `list_tensors` and `read_box` use the `safetensors` package, which every engine has and this package
does not require. It cannot do what `read_file` and `create_mapped` do: it maps a file as writable, which
Linux refuses for one larger than memory, and it writes only tensors that are all in memory at once.
"""

import importlib
import json
import math
import mmap
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from weightsync.errors import Error, SpecError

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
# Older releases of the package cannot open a file that names these, so they are written as integers.
_NOT_WRITTEN = ("F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_CODES = {dtype: code for code, dtype in _DTYPES.items() if code not in _NOT_WRITTEN}


class _Entry(NamedTuple):
    begin: int
    end: int
    name: str
    shape: list[int]
    dtype: torch.dtype


def save(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    importlib.import_module("safetensors.torch").save_file(dict(tensors), path, metadata={"format": "pt"})


def list_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors on the meta device."""
    tensors = {}
    with _open(path) as file:
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            dtype = (part[:0] if part.get_shape() else file.get_tensor(name)).dtype
            tensors[name] = torch.empty(part.get_shape(), dtype=dtype, device="meta")
    return tensors


def read_box(path: Path, name: str, offset: Sequence[int], extent: Sequence[int]) -> torch.Tensor:
    box = tuple(slice(at, at + size) for at, size in zip(offset, extent, strict=True))
    with _open(path) as file:
        values: torch.Tensor = file.get_slice(name)[box]
        return values


def _open(path: Path) -> Any:
    return importlib.import_module("safetensors").safe_open(path, "pt")


def create_mapped(
    file: BinaryIO, path: Path, tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]]
) -> dict[str, torch.Tensor]:
    """Lays out a file for these dtypes and shapes, and returns tensors that write straight into it.

    `path` names the file in errors. A dtype that the format lacks is given in the metadata.
    """
    header: dict[str, object] = {}
    metadata = {"format": "pt"}
    places: dict[str, slice] = {}
    size = 0
    # The format allows no gaps, so only this order keeps every tensor aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        places[name] = slice(size, size := size + math.prod(shape) * dtype.itemsize)
        if (dtype_name := str(dtype).removeprefix("torch.")) not in _CODES:
            metadata[name] = dtype_name
        header[name] = {
            "dtype": _CODES.get(dtype_name, f"I{8 * dtype.itemsize}"),
            "shape": list(shape),
            "data_offsets": (places[name].start, size),
        }
    text = json.dumps({**header, "__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    start = _LENGTH_BYTES + len(text)
    try:
        # On a full disk, a write to a mapping would kill the process.
        os.posix_fallocate(file.fileno(), 0, start + size)
        mapping = mmap.mmap(file.fileno(), start + size)
    except OSError as error:
        raise Error(f"cannot write {start + size} bytes to {path}: {error.strerror}.") from None
    mapping[:start] = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    with torch.inference_mode(False):
        data = torch.frombuffer(mapping, dtype=torch.uint8)[start:]
        return {name: data[places[name]].view(dtype).view(shape) for name, (dtype, shape) in tensors.items()}


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """Maps the file read-only. Only its header is read now, and the tensors must not be written."""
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
