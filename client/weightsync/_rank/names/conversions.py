"""Follows transformers' conversions between a model's files and its live tensors, in either direction.

They run on meta tensors, which shows where each box goes.
"""

import copy
import importlib
import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.parts import Held
from weightsync._rank.sources.tracing import Trace

# Names of the inputs, each with the pattern of the converter that it matched.
_Inputs = list[tuple[str, str]]


class Converted(NamedTuple):
    """One tensor of a spelling."""

    held: Held
    sources: tuple[str, ...]  # the names of the tensors that it is cut from
    origin: Hashable  # the same, on every rank, for tensors that differ only in name
    reshaped: bool = False  # so it may be in many small parts

    @staticmethod
    def unchanged(name: str, held: Held) -> "Converted":
        return Converted(held, (name,), name)

    def named(self, name: str) -> "Converted":
        return self if name == self.held.name else self._replace(held=self.held._replace(name=name))


def available() -> bool:
    """Call it once a model has been built. Releases before 5 have no conversions."""
    return "transformers.core_model_loading" in sys.modules


def is_model(module: nn.Module) -> bool:
    return "transformers.PreTrainedModel" in lineage(module.__class__)


def is_prefix_change(transform: Any) -> bool:
    return "transformers.PrefixChange" in lineage(transform.__class__)


def is_a_quantizers(transform: Any) -> bool:
    """Whether it quantises or dequantises as it loads. That has no reverse."""
    steps = getattr(transform, "operations", ())
    quantizes = getattr(transform, "quantization_operation", None) is not None
    return quantizes or any(hasattr(step, "hf_quantizer") for step in steps)


def transforms_of(model: Any, *, legacy: bool = False) -> list[Any]:
    """All that loading may apply to a file's tensors."""
    mapping = importlib.import_module("transformers.conversion_mapping")
    return list(mapping.get_model_conversion_mapping(model, add_legacy=legacy))


def signature(transform: Any) -> Hashable:
    steps = [(type(step).__name__, repr(vars(step))) for step in getattr(transform, "operations", ())]
    return repr(transform), getattr(transform, "scope_prefix", None), tuple(steps)


def transposes_if_needed(transform: Any) -> bool:
    """Such a converter loads either order of axes, and saves only the live one."""
    return any(getattr(step, "check_dims", False) for step in getattr(transform, "operations", ()))


def split(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The renamings, and the converters."""
    return [each for each in transforms if not hasattr(each, "operations")], [
        each for each in transforms if hasattr(each, "operations")
    ]


def renamed(name: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name


def _in_order(names: Mapping[str, object]) -> list[str]:
    return sorted(names, key=importlib.import_module("transformers.core_model_loading").dot_natural_key)


class Saver:
    """Gives the tensors that a model would save, had it been loaded through some transforms."""

    def __init__(self, model: Any, live: Mapping[str, Held]) -> None:
        self._model, self._live = model, live
        self._traced: dict[Hashable, list[Converted] | None] = {}

    def save(self, transforms: Sequence[Any], *, transposed: bool = False) -> list[Converted]:
        """`transposed` is for files that needed each optional transpose."""
        renamings, converters = split([each.reverse_transform() for each in reversed(transforms)])
        saved = []
        groups: dict[str, tuple[Any, _Inputs]] = {}
        for name in _in_order(self._live) if converters else self._live:
            for converter in converters:
                target, pattern = converter.rename_source_key(name)
                if pattern is not None:
                    groups.setdefault(target, (converter, []))[1].append((name, pattern))
                    break
            else:
                saved.append(Converted.unchanged(name, self._live[name]).named(renamed(name, renamings)))
        for target, (converter, inputs) in groups.items():
            saved += self._convert(converter, target, inputs, renamings, transposed=transposed)
        return saved

    def _convert(
        self, converter: Any, target: str, inputs: _Inputs, renamings: Sequence[Any], *, transposed: bool
    ) -> list[Converted]:
        if transposed and transposes_if_needed(converter):
            for step in converter.operations:
                vars(step).update(check_dims=False)
        key = signature(converter), target
        if key not in self._traced:
            self._traced[key] = _trace(self._model, converter, target, inputs, self._live)
        outputs = self._traced[key] or []
        # Loading may drop a file's padding, but nothing that lives may go unsynced.
        if not outputs or _elements(each.held for each in outputs) != _elements(
            self._live[name] for name, _ in inputs
        ):
            return [Converted.unchanged(name, self._live[name]) for name, _ in inputs]
        return [each.named(renamed(each.held.name, renamings)) for each in outputs]


def _elements(tensors: Iterable[Held]) -> int:
    return sum(math.prod(held.shape) for held in tensors)


def load(model: Any, files: Mapping[str, Held]) -> Iterator[Converted]:
    """The live tensors that `from_pretrained` would make of these. Others it would pass over."""
    loading = importlib.import_module("transformers.core_model_loading")
    renamings, converters = split(transforms_of(model, legacy=True))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known, prefix = model.state_dict(), model.base_model_prefix
    groups: dict[str, tuple[Any, _Inputs]] = {}
    for name in _in_order(files):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, known)
        if target not in known and name in known:
            target, pattern = name, None
        if target in known and pattern is None:
            yield Converted.unchanged(name, files[name]).named(target)
        elif target in known:
            groups.setdefault(target, (by_pattern[pattern], []))[1].append((name, pattern))
    for target, (converter, inputs) in groups.items():
        outputs = _trace(model, converter, target, inputs, files)
        yield from outputs or (Converted.unchanged(name, files[name]) for name, _ in inputs)


def _trace(
    model: Any, converter: Any, target: str, inputs: _Inputs, tensors: Mapping[str, Held]
) -> list[Converted] | None:
    """None for a conversion that computes values."""
    trace, steps, converter = Trace(), signature(converter), copy.deepcopy(converter)
    sources = tuple(name for name, _ in inputs)
    results = []
    try:
        # Views that are made in inference mode do not record their base.
        with torch.inference_mode(False):
            stand_ins = [trace.stand_in(tensors[name]) for name in sources]
            for (name, pattern), stand_in in zip(inputs, stand_ins, strict=True):
                converter.add_tensor(target, name, pattern, stand_in)
            with trace:
                outputs = converter.convert(target, model=model, config=model.config)
        for name, output in outputs.items():
            view = output[0] if isinstance(output, list) else output
            held = Held(name, view.dtype, tuple(view.shape), trace.parts(view), tensors[sources[0]].leaf)
            origin = sources[0] if view is stand_ins[0] else (steps, name)
            results.append(Converted(held, sources, origin, trace.reshaped))
    except Exception:  # Conversions that read values fail on meta tensors, each in its own way.
        return None
    return results
