"""A model as `save_pretrained` leaves it: its tensors, checked against its config.json."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from weightsync._rank.names.files import Files, has_layer
from weightsync._safetensors.folder import find_checkpoint, read_checkpoint, read_json
from weightsync.errors import SpecError
from weightsync.shard import Shard, Spelt

Tensors = dict[str, torch.Tensor]


def read_model(path: Path, prefix: str = "") -> Tensors:
    """`path` is a folder, an index or one file. The tensors are mapped, and only the headers are read."""
    path = find_checkpoint(path) if path.is_dir() else path
    tensors = read_checkpoint(path)
    if not tensors:
        raise SpecError(f"{path} holds no tensor.")
    _check_layers(path, tensors)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def spelt_shards(
    path: Path, tensors: Tensors, trained: Collection[str] = (), adapted: Collection[str] = ()
) -> list[Shard]:
    """The tensors under every spelling of their model, which has the modules `adapted`.

    An engine need not have a place for one that the model does without, unless it is among `trained`.
    """
    files, leaves = Files(_config_of(path).parent, tensors, adapted), list(tensors.values())
    optional = files.unused().difference(trained)
    shards: list[Shard] = []
    for held in files.spell():
        if not held.spelling.is_alternate:
            box = leaves[held.leaf], (0,) * len(held.shape), held.shape
            shards.append(Spelt(held.name, *box, spelling=held.spelling, optional=held.name in optional))
        else:
            for leaf, offset, extent, strides, start in held.parts:
                view = leaves[leaf].as_strided(extent, strides, leaves[leaf].storage_offset() + start)
                shards.append(Spelt(held.name, view, offset, held.shape, spelling=held.spelling))
    return shards


def _check_layers(path: Path, tensors: Tensors) -> None:
    layers = {int(found[1]) for name in tensors if (found := re.match(r"(?:model\.)?layers\.(\d+)\.", name))}
    count = read_count(path, "num_hidden_layers") if layers else None
    missing = min(set(range(len(layers) + 1)) - layers)
    if count and missing < count and has_layer(_config_of(path).parent, missing):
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
