"""Reads a folder of safetensors files, and refuses one that is truncated or inconsistent."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from weightsync._safetensors.file import MAX_HEADER_BYTES, read_file
from weightsync.errors import SpecError

_NUMBERED = re.compile(r"(.+)-(\d{5,})-of-(\d{5,})\.safetensors")
_USUAL = ("model.safetensors.index.json", "model.safetensors")

_Tensors = dict[str, torch.Tensor]


def read_checkpoint(path: Path) -> _Tensors:
    """`path` is an index, a lone file, or any file of a numbered set. See `read_file` for the tensors."""
    if path.name.endswith(".json"):
        return _read_indexed(path)
    if numbered := _NUMBERED.fullmatch(path.name):
        stem, digits, count = numbered[1], len(numbered[2]), numbered[3]
        names = (f"{stem}-{number:0{digits}}-of-{count}.safetensors" for number in range(1, int(count) + 1))
        return _join({name: read_file(path.with_name(name)) for name in names}, path.parent)
    return dict(sorted(read_file(path).items()))


def usual_files(folder: Path) -> list[Path]:
    """The weights that an engine would load from the folder. None are returned if any is missing."""
    index, single = (folder / name for name in _USUAL)
    paths = sorted({folder / name for name in _weight_map(index).values()}) if index.exists() else [single]
    return paths if all(path.exists() for path in paths) else []


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_HEADER_BYTES + 1)
        if len(data) > MAX_HEADER_BYTES:
            raise SpecError(f"{path} is larger than the limit, {MAX_HEADER_BYTES:,} bytes.")
        value = json.loads(data)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise SpecError(f"{path} must hold a JSON object.")
    return value


def find_checkpoint(folder: Path) -> Path:
    """The one index or file to give to `read_checkpoint`."""
    usual = [folder / name for name in _USUAL if (folder / name).exists()]
    found = usual or sorted(folder.glob("*.safetensors.index.json"))
    if not found:
        # One file stands for each numbered set.
        files = sorted(folder.glob("*.safetensors"))
        found = list({_NUMBERED.sub(r"\1 \3", file.name): file for file in files}.values())
    if not found:
        pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt"))
        raise SpecError(
            f"{folder} has no .safetensors file."
            + " Pickled weights are not read; save them again." * pickled
        )
    if len(found) > 1:
        raise SpecError(
            f"{folder} holds both {found[0].name} and {found[1].name}. Name the file that you mean."
        )
    return found[0]


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise SpecError(f"{index} needs a weight_map from tensors to files.")
    return places


def _read_indexed(index: Path) -> _Tensors:
    places, files = _weight_map(index), {}
    for name in sorted(set(places.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise SpecError(f"{index} names {name!r}, which is outside its folder.")
        files[name] = read_file(index.parent / name)
    for tensor, name in places.items():
        if tensor not in files[name]:
            raise SpecError(f"{index} puts {tensor} in {name}, which does not have it.")
    tensors = _join(files, index.parent)
    if extra := sorted(tensors.keys() - places.keys()):
        raise SpecError(
            f"{index} does not list {extra[0]}, which its files hold. Are they of different saves?"
        )
    return tensors


def _join(files: dict[str, _Tensors], folder: Path) -> _Tensors:
    homes: dict[str, str] = {}
    for name, tensors in files.items():
        for tensor in tensors:
            if homes.setdefault(tensor, name) != name:
                raise SpecError(f"in {folder}, both {homes[tensor]} and {name} hold {tensor}.")
    return {tensor: files[name][tensor] for tensor, name in sorted(homes.items())}
