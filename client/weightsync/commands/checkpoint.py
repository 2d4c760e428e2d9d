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

Tensors = dict[str, torch.Tensor]


def read_model(path: Path, prefix: str = "") -> Tensors:
    """`path` is a folder, an index or one file. The tensors are mapped, and only the headers are read."""
    if path.is_dir():
        path = _choose(path)
    if path.name.endswith(".json"):
        tensors = _read_indexed(path)
    elif numbered := _NUMBERED.fullmatch(path.name):
        stem, digits, count = numbered[1], len(numbered[2]), numbered[3]
        names = (f"{stem}-{number:0{digits}}-of-{count}.safetensors" for number in range(1, int(count) + 1))
        tensors = _join({name: read_file(path.with_name(name)) for name in names}, path.parent)
    else:
        tensors = dict(sorted(read_file(path).items()))
    if not tensors:
        raise SpecError(f"{path} holds no tensor.")
    _check_layers(path, tensors)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _check_layers(path: Path, tensors: Tensors) -> None:
    layers = {int(found[1]) for name in tensors if (found := re.match(r"(?:model\.)?layers\.(\d+)\.", name))}
    count = read_count(path, "num_hidden_layers") if layers else None
    missing = min(set(range(len(layers) + 1)) - layers)
    if count and missing < count:
        config = _config_of(path)
        raise SpecError(f"{config} gives the model {count} layers, and {path.name} has no layer {missing}.")


def read_config(checkpoint: Path) -> dict[str, Any]:
    """Its config.json, if it has one, with the language model's settings in place of the outer ones."""
    config = read_json(path) if (path := _config_of(checkpoint)).exists() else {}
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config


def read_count(checkpoint: Path, key: str) -> int | None:
    value = read_config(checkpoint).get(key)
    if value is None:
        return None
    if found := re.fullmatch(r"\s*([1-9][0-9]{0,8})(?:\.0*)?\s*", str(value)):
        return int(found[1])
    raise SpecError(f"{_config_of(checkpoint)} has {value!r:.40} for {key}. Write a whole number above 0.")


def _config_of(checkpoint: Path) -> Path:
    return (checkpoint if checkpoint.is_dir() else checkpoint.parent) / "config.json"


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


def _choose(folder: Path) -> Path:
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


def _read_indexed(index: Path) -> Tensors:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise SpecError(f"{index} needs a weight_map from tensors to files.")
    files = {}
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


def _join(files: dict[str, Tensors], folder: Path) -> Tensors:
    homes: dict[str, str] = {}
    for name, tensors in files.items():
        for tensor in tensors:
            if homes.setdefault(tensor, name) != name:
                raise SpecError(f"in {folder}, both {homes[tensor]} and {name} hold {tensor}.")
    return {tensor: files[name][tensor] for tensor, name in sorted(homes.items())}
