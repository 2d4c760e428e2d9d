"""Merges a saved adapter into the files of its base, with the formulas that a live trainer's layers get."""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from weightsync._rank.computed.computation import Computation, Stored
from weightsync._rank.computed.formulas import Formula, Read
from weightsync._rank.computed.sources import FloatPart
from weightsync._rank.lora.dora import Piece, with_gains
from weightsync._rank.lora.factors import fault_of
from weightsync._rank.lora.placement import Placement, locate
from weightsync._rank.lora.term import Merge, Product, Term
from weightsync._rank.names.files import LiveBox, LiveTensor
from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.parts import PLAIN_FLOATS, Ints, Part
from weightsync._rank.views import Views
from weightsync.commands.checkpoint import Tensors
from weightsync.commands.frozen_weights import is_conv1d
from weightsync.errors import LayoutError


class Unmergeable(Exception):
    """Its message says what the adapter does, and what to do about it."""


class SavedLayer(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    magnitude: torch.Tensor | None
    embedding: bool


class SavedMerge:
    """In `frozen`, a quantised tensor has the form of its floats. `scaling` is by live name."""

    def __init__(self, live: Mapping[str, LiveTensor], frozen: Tensors, scaling: Mapping[str, float]) -> None:
        self._live, self._frozen, self._scaling = live, frozen, scaling
        self._terms: dict[str, Term] = {}  # by live name

    def add_module(self, name: str, layer: SavedLayer, *, fan_in_fan_out: bool) -> None:
        weight, scale = self._floats(f"{name}.weight"), self._scaling[name]
        if fault := fault_of(weight.module):
            raise Unmergeable(f"adapts {name}, which {fault}. Use lora.mode Adapter")
        terms = [
            Term(weight.shape, scale, layer.b, layer.a, turned, layer.magnitude) for turned in (False, True)
        ]
        if layer.embedding or (len(weight.shape) == 2 and self._is_conv1d(name, weight, fan_in_fan_out)):
            terms.reverse()
        # Shapes decide, unless the weight is square.
        if (term := next((term for term in terms if term.fits and not term.stacked), None)) is None:
            raise Unmergeable(f"has factors for {name} that do not fit its weight. Check --base")
        self._terms[f"{name}.weight"] = term
        if layer.bias is not None:
            if f"{name}.bias" not in self._live:
                raise Unmergeable(f"sets lora_bias, and {name} has no bias of its own. Use lora.mode Adapter")
            self._terms[f"{name}.bias"] = term = Term(self._floats(f"{name}.bias").shape, scale, layer.bias)
            if not term.fits:
                raise Unmergeable(f"has a bias for {name} that does not fit its own. Check --base")

    def add_parameters(self, names: Sequence[str], layers: Sequence[SavedLayer]) -> None:
        """For one module. `names` are in its order, and `layers` have the innermost wrapper first.

        The file says neither which parameter a wrapper adapts, nor which way round that is.
        """
        weights = dict(zip(names, map(self._floats, names), strict=True))
        module = weights[names[0]].module
        usual = bool(getattr(module, "is_transposed", False))
        fitting = []
        for order in itertools.permutations(layers) if len(layers) == len(names) else ():
            for turned in (usual, not usual)[: 1 + any(_is_stack(each.shape) for each in weights.values())]:
                terms = {
                    name: Term(shape, self._scaling[name], layer.b, layer.a, turned and _is_stack(shape))
                    for (name, (shape, *_)), layer in zip(weights.items(), order, strict=True)
                }
                if all(term.fits for term in terms.values()):
                    fitting.append(terms)
        if not fitting:
            raise Unmergeable(f"has factors that do not fit {' and '.join(names)}. Check --base")
        if module is None and len(fitting) > 1:
            raise Unmergeable(f"has factors that fit {' and '.join(names)} in several ways. {_UNKNOWN}")
        self._terms |= fitting[0]

    def formulas(self, views: Views) -> dict[int, Formula]:
        """By shard number. Each of the files' tensors must be one whole shard, beside any alternates."""
        found = views.found
        numbers = {
            held.name: number
            for number, (held, part) in enumerate(views.shards)
            if isinstance(part, FloatPart) == (part.leaf in found.quantized)
            and not held.spelling.is_alternate
        }

        def piece(box: LiveBox) -> Piece:
            number = numbers[box.name]
            read = partial((views.computed.get(number) or Computation(Stored(number))).read, views.tensors)
            return Piece(partial(_moved, read, box.offset), box.extent, Placement(box.start, box.strides))

        patches, products = defaultdict(list), {}
        for name, term in self._terms.items():
            boxes = self._live[name].boxes
            product = term.gather([((0,) * len(term.shape), term.shape)], torch.device("cpu"))
            if term.magnitude is not None:
                product = with_gains(term, product, map(piece, boxes), lambda sums: sums)
            products[name] = product
            for box in boxes:
                patches[numbers[box.name]].append((box, Merge(product, Placement(box.start, box.strides))))
        formulas: dict[int, Formula] = {number: _Patches(each) for number, each in patches.items()}
        return formulas | dict(self._recut(views, [*patches], products))

    def _recut(
        self, views: Views, merged: list[int], products: Mapping[str, Product]
    ) -> Iterator[tuple[int, Merge]]:
        """The merges of the alternates that are cut from the shards `merged`."""
        holders: dict[str, dict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
        for name, live in self._live.items():
            for file, part in live.parts:
                holders[file][name].append(part)
        for number, file, part in _alternates(views, merged):
            for name, parts in holders[file].items():
                if (placement := locate(name, self._live[name].shape, parts, part)) is not None:
                    if name in products:
                        yield number, Merge(products[name], placement)
                    break
            else:
                raise LayoutError(
                    f"push cannot follow {views.infos[number].name} to the base's {file}, which the adapter "
                    "changes. Merge it with PEFT first."
                )

    def _floats(self, name: str) -> LiveTensor:
        if name not in self._live:
            raise Unmergeable(f"adapts {name}, which the base's files do not have. {_UNKNOWN}")
        for box in self._live[name].boxes:
            if (dtype := self._frozen[box.name].dtype) not in PLAIN_FLOATS:
                raise Unmergeable(
                    f"adapts {box.name}, which is {dtype}. Pass the unquantised model as --base"
                )
        return self._live[name]

    def _is_conv1d(self, name: str, weight: LiveTensor, fan_in_fan_out: bool) -> bool:
        if weight.module is not None:
            return "transformers.Conv1D" in lineage(type(weight.module))
        if weight.shape[0] != weight.shape[1]:
            return False
        # PEFT's flag is that of the last layer that it adapted.
        conv1d = is_conv1d(name, self._frozen)
        return fan_in_fan_out if conv1d is None else conv1d


_UNKNOWN = (
    "Install a release of transformers that has the model, and keep config.json beside the base's files"
)


def _alternates(views: Views, numbers: list[int]) -> Iterator[tuple[int, str, Part]]:
    """Each alternate that lies in one of these whole shards: its number, that shard's name, and where."""
    stored = (number for number in numbers if number not in views.computed)
    spans = sorted((views.tensors[number].data_ptr(), number) for number in stored)
    for number, (held, part) in enumerate(views.shards):
        if held.spelling.is_alternate and 0 not in part.extent:
            address = views.tensors[number].data_ptr()
            if after := bisect.bisect_right(spans, address, key=operator.itemgetter(0)):
                first, whole = spans[after - 1]
                if (start := address - first) < views.tensors[whole].nbytes:
                    yield number, views.infos[whole].name, part._replace(start=start // held.dtype.itemsize)


def slices(offset: Iterable[int], extent: Ints) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, extent, strict=True))


def _is_stack(shape: Ints) -> bool:
    return len(shape) == 3 and shape[0] > 1


def _moved(read: Read, by: Ints, offset: Ints, extent: Ints) -> torch.Tensor:
    return read(tuple(map(operator.add, by, offset)), extent)


@dataclass(frozen=True, eq=False)
class _Patches(Formula):
    """A tensor of the files may hold several live tensors, of which only some are adapted."""

    patches: Sequence[tuple[LiveBox, Merge]]

    def evaluate(self, read: Read, offset: Ints, extent: Ints) -> torch.Tensor:
        result = None
        for box, merge, begin, size in self._touching(offset, extent):
            inside = tuple(map(operator.sub, begin, box.offset))
            merged = merge.evaluate(partial(_moved, read, box.offset), inside, size)
            if size == extent:
                return merged
            result = read(offset, extent).clone() if result is None else result
            result[slices(map(operator.sub, begin, offset), size)] = merged
        return read(offset, extent) if result is None else result

    def _touching(self, offset: Ints, extent: Ints) -> Iterator[tuple[LiveBox, Merge, Ints, Ints]]:
        end = tuple(map(operator.add, offset, extent))
        for box, merge in self.patches:
            begin = tuple(map(max, offset, box.offset))
            size = tuple(map(operator.sub, map(min, end, map(operator.add, box.offset, box.extent)), begin))
            if min(size) > 0:
                yield box, merge, begin, size
