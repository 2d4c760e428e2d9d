"""Relates the tensors of a checkpoint's files to the transformers model that its config.json describes."""

import importlib
import itertools
import math
import re
import string
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.lora.scales import block_of
from weightsync._rank.names import before_5, conversions
from weightsync._rank.names.conversions import Converted
from weightsync._rank.names.merging import merge
from weightsync._rank.names.scaled import load_scaled
from weightsync._rank.names.spellings import Speller
from weightsync._rank.sources.flat_slice import dense_strides
from weightsync._rank.sources.parts import Held, Ints, Part


class LiveBox(NamedTuple):
    """A box of the file tensor `name`, and where its elements are in the contiguous live tensor."""

    name: str
    offset: Ints
    extent: Ints
    start: int
    strides: Ints


class LiveTensor(NamedTuple):
    shape: Ints
    boxes: list[LiveBox]
    module: nn.Module | None = None  # that owns it, on the meta device
    parts: Sequence[tuple[str, Part]] = ()  # each with its file tensor's name


class Files:
    """If transformers is missing, or does not know the model, the files' names are taken for live ones.

    `modules` are paths that the model should have. They tell a text model from the larger one around it.
    """

    def __init__(
        self, folder: Path, tensors: Mapping[str, torch.Tensor], modules: Collection[str] = ()
    ) -> None:
        self._files = {
            name: Held(name, tensor.dtype, tuple(tensor.shape), _whole(leaf, tuple(tensor.shape)), leaf)
            for leaf, (name, tensor) in enumerate(tensors.items())
        }
        models = (
            model for model in _meta_models(folder) if set(modules) <= dict(model.named_modules()).keys()
        )
        self.model: Any = next(models, None)
        self._adapted = bool(modules)
        self._live = [] if self.model is None else list(_load(self.model, self._files))
        loaded = {name for each in self._live for name in each.sources}
        self._others = [Converted.unchanged(*item) for item in self._files.items() if item[0] not in loaded]

    def unused(self) -> set[str]:
        """The tensors that the model is known to do without: those that it says so of, and further layers.

        Both are usually for a draft model. Any other that it has no place for may be another model's.
        """
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        blocks = {block_of(name) for each in self._live for name in each.sources}
        stacks = {block.rstrip(string.digits) for block in blocks}
        return {
            name
            for name in (each.held.name for each in self._others)
            if any(re.search(pattern, name) for pattern in patterns)
            or (block_of(name) not in blocks and block_of(name).rstrip(string.digits) in stacks)
        }

    def spell(self) -> list[Held]:
        """The files' tensors, with their aliases, and then the alternates. A leaf is a place in `tensors`."""
        if self.model is None:
            return list(self._files.values())
        live = {each.held.name: each.held for each in self._live}
        factors = [each.held for each in self._others if ".lora_" in each.held.name]
        rest = [each for each in self._others if ".lora_" not in each.held.name]
        speller = Speller(self.model, live, factors, {name: name for name in live})
        # An adapter has the model's own prefix, so beside one the files lose that of a larger model.
        outer = speller.outer_prefixes() if self._adapted else []
        own = [
            self._by_memory(held).named(conversions.renamed(name, outer))
            for name, held in self._files.items()
        ]
        others = (
            (mask, [self._by_memory(each.held) for each in (*spelt, *rest)])
            for mask, spelt in speller.others()
        )
        return list(itertools.chain(*merge(own, others)))

    def live_tensors(self) -> dict[str, LiveTensor]:
        """In the model's own order. After them come the tensors that it has no place for, as they are."""
        known = {} if self.model is None else self.model.state_dict()
        order = {name: place for place, name in enumerate(known)}
        files, tensors = list(self._files.values()), {}
        for held in sorted((each.held for each in self._live), key=lambda held: order.get(held.name, 0)):
            boxes = [box for part in held.parts for box in _boxes(part, held.shape, files[part.leaf])]
            owner = self.model.get_submodule(held.name.rpartition(".")[0]) if held.name in known else None
            tensors[held.name] = LiveTensor(
                held.shape, boxes, owner, [(files[part.leaf].name, part) for part in held.parts]
            )
        for held in (each.held for each in self._others):
            box = LiveBox(held.name, (0,) * len(held.shape), held.shape, 0, dense_strides(held.shape))
            tensors.setdefault(held.name, LiveTensor(held.shape, [box]))
        return tensors

    def _by_memory(self, held: Held) -> Converted:
        """This rank holds every tensor whole, so those with equal parts differ only in name."""
        parts = tuple(
            part._replace(strides=tuple(s * (n > 1) for s, n in zip(part.strides, part.extent, strict=True)))
            for part in held.parts
        )
        leaves = dict.fromkeys(part.leaf for part in parts) or (held.leaf,)
        return Converted(held, tuple(map(str, leaves)), (held.shape, parts or held.leaf))


def has_layer(folder: Path, number: int) -> bool:
    """Some models have fewer layers than their configuration counts. An unknown one is taken at its word."""
    model = next(_meta_models(folder), None)
    return model is None or any(f".layers.{number}." in f".{name}" for name in model.state_dict())


def _load(model: Any, files: Mapping[str, Held]) -> Iterator[Converted]:
    return (load_scaled if conversions.available() else before_5.load)(model, files)


def _meta_models(folder: Path) -> Iterator[Any]:
    """The model that was saved, and then its language model alone. No code of the folder's is run."""
    if not (folder / "config.json").exists():
        return
    for causal in False, True:
        try:
            transformers = importlib.import_module("transformers")
            config = transformers.AutoConfig.from_pretrained(folder.resolve(), trust_remote_code=False)
            with torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = (
                    transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
                    if causal
                    else getattr(transformers, config.architectures[0])._from_config(config)
                )
        except Exception:  # transformers refuses a configuration in many ways.
            continue
        yield model


def _whole(leaf: int, shape: Ints) -> list[Part]:
    return [Part(leaf, (0,) * len(shape), shape, dense_strides(shape), 0)] if math.prod(shape) else []


def _boxes(part: Part, shape: Ints, file: Held) -> Iterator[LiveBox]:
    """Turns a box of a live tensor into boxes of the file's. An axis that steps over rows is unrolled."""
    steps, own = dense_strides(shape), dense_strides(file.shape)
    free = {stride: axis for axis, stride in enumerate(own) if file.shape[axis] > 1}
    extent, strides, unrolled = [1] * len(own), [0] * len(own), []
    for size, stride, step in zip(part.extent, part.strides, steps, strict=True):
        if size > 1 and stride in free and size <= file.shape[free[stride]]:
            axis = free.pop(stride)
            extent[axis], strides[axis] = size, step
        else:
            unrolled.append([(index * stride, index * step) for index in range(size)])
    first = sum(at * step for at, step in zip(part.offset, steps, strict=True))
    for moves in itertools.product(*unrolled):
        position = part.start + sum(move for move, _ in moves)
        offset = tuple(position // stride % size for stride, size in zip(own, file.shape, strict=True))
        yield LiveBox(
            file.name, offset, tuple(extent), first + sum(move for _, move in moves), tuple(strides)
        )
