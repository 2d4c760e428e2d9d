"""Gives a transformers model's tensors the names and shapes that `save_pretrained` writes.

transformers declares how each model's checkpoint becomes its live tensors. The reverse of that is run
here on meta tensors, to see where each box goes.
"""

import copy
import importlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from weightsync._rank.sources.found import Found
from weightsync._rank.sources.lineage import lineage
from weightsync._rank.sources.parts import Held
from weightsync._rank.sources.tracing import NotBoxes, Trace


def to_checkpoint(found: Found, live: list[Held]) -> list[Held]:
    """Converts the tensors that belong to transformers models, and passes the others through."""
    # Releases before 5 have no conversions: their live names are the checkpoint's.
    if "transformers.core_model_loading" not in sys.modules:
        return live
    results = [[held] for held in live]
    for prefix, modules in _outermost_models(found):
        own = {
            held.name.removeprefix(prefix): held
            for held in live
            if held.name.startswith(prefix) and held.leaf not in found.adapters
        }
        for group, saved in _convert(_unwrapped(modules, own), own):
            for held in group:
                results[held.leaf] = []
            results[group[0].leaf] = [held._replace(name=prefix + held.name) for held in saved]
    return [held for result in results for held in result]


def _is_model(module: nn.Module) -> bool:
    return "transformers.PreTrainedModel" in lineage(module.__class__)


def _outermost_models(found: Found) -> Iterator[tuple[str, dict[str, nn.Module]]]:
    """Each model's prefix, and its modules by path, starting with itself."""
    named = list(zip(found.prefixes, found.modules, strict=True))
    outer = None
    for prefix, module in named:
        if _is_model(module) and (outer is None or not prefix.startswith(outer)):
            outer = prefix
            yield prefix, {path[len(prefix) : -1]: inner for path, inner in named if path.startswith(prefix)}


def _unwrapped(modules: dict[str, nn.Module], tensors: dict[str, Held]) -> Any:
    """The model as it would look with no wrappers.

    transformers finds conversions by class name and module path. FSDP2 changes the first, and other
    wrappers the second.
    """

    def twin(module: nn.Module) -> nn.Module:
        cls = next(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
        bare: nn.Module = object.__new__(cls)
        vars(bare).update(vars(module))
        return bare

    def get_parameter(name: str) -> torch.Tensor:
        return torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta")

    named = [(path, twin(module) if _is_model(module) else module) for path, module in modules.items()]
    model = twin(modules[""])
    vars(model).update(named_modules=lambda *_, **__: iter(named), get_parameter=get_parameter)
    return model


def _convert(model: Any, tensors: dict[str, Held]) -> Iterator[tuple[list[Held], list[Held]]]:
    """Groups of live tensors, each with what it is saved as."""
    loading = sys.modules["transformers.core_model_loading"]
    mapping = importlib.import_module("transformers.conversion_mapping")
    # A loaded model also remembers the quirks of the one file it came from: legacy names, and a prefix
    # more or less. The other side may have been built from a config or another file, so those are ignored.
    transforms = [
        transform.reverse_transform()
        for transform in reversed(mapping.get_model_conversion_mapping(model, add_legacy=False))
        if "transformers.PrefixChange" not in lineage(transform.__class__)
    ]
    converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
    renamings = [entry for entry in transforms if not isinstance(entry, loading.WeightConverter)]

    def renamed(held: Held, name: str) -> Held:
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        return held._replace(name=name)

    groups: dict[str, tuple[Any, list[tuple[str, str, Held]]]] = {}
    for name in sorted(tensors, key=loading.dot_natural_key):
        for converter in converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is not None:
                groups.setdefault(target, (converter, []))[1].append((name, pattern, tensors[name]))
                break
        else:
            yield [tensors[name]], [renamed(tensors[name], name)]

    for target, (converter, inputs) in groups.items():
        try:
            saved = _trace(model, copy.deepcopy(converter), target, inputs)
        except Exception:
            # Conversions that read values fail on meta tensors, each in its own way. They keep live names.
            continue
        yield [held for _, _, held in inputs], [renamed(held, held.name) for held in saved]


def _trace(model: Any, converter: Any, target: str, inputs: Sequence[tuple[str, str, Held]]) -> list[Held]:
    trace = Trace()
    # Views that are made in inference mode do not record their base.
    with torch.inference_mode(False):
        for name, pattern, held in inputs:
            converter.add_tensor(target, name, pattern, trace.stand_in(held))
        with trace:
            outputs = converter.convert(target, model=model, config=model.config)
    saved = []
    for name, output in outputs.items():
        view = output[0] if isinstance(output, list) else output
        saved.append(Held(name, view.dtype, tuple(view.shape), trace.parts(view), inputs[0][2].leaf))
    if sum(math.prod(held.shape) for held in saved) != sum(math.prod(held.shape) for _, _, held in inputs):
        raise NotBoxes
    return saved
