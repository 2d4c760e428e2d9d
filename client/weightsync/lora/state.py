"""Carries or compares, in every mode, the values that decide a module's outputs and are no synced tensor."""

import base64
import hashlib
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from weightsync.errors import LayoutError
from weightsync.layouts.module_state import Value
from weightsync.lora import scales
from weightsync.views import Views

# They go into every commit, and to every rank.
_MOST_CARRIED_KIB = 256
_UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, RuntimeError)


class State(NamedTuple):
    formats: dict[str, str]  # a table, as `scales` makes it
    digests: dict[str, str]
    values: str  # by name, as torch saves them and in base64; empty if they are too large


def describe(views: Views) -> State | None:
    state = views.state
    values = {name: each.value for name, each in views.values().items()}
    if not state.formats and not state.packed and all(map(_is_empty, values.values())):
        return None
    digests = {name: _digest(value) for name, value in (state.packed | values).items()}
    return State(scales.tabulate(state.formats), digests, _save(values))


def apply(trainer: State, views: Views) -> None:
    for name, own in views.state.formats.items():
        if (theirs := scales.look_up(trainer.formats, name)) not in (None, own):
            raise LayoutError(
                f"the engine quantises {name} as {own}, and the trainer as {theirs}. Build both from the "
                "same BitsAndBytesConfig."
            )
    for name, packed in views.state.packed.items():
        if trainer.digests.get(name) not in (None, _digest(packed)):
            raise LayoutError(
                f"the engine's {name} is not the trainer's, and a state dict has only a copy of it. Pass the "
                "modules themselves on both sides."
            )
    differing = {
        name: each
        for name, each in views.values().items()
        if (
            trainer.digests[name] != _digest(each.value)
            if name in trainer.digests
            else not _is_empty(each.value)
        )
    }
    carried = _load(trainer.values, differing) if differing else {}
    assignments = []
    for name, each in differing.items():
        if name not in trainer.digests:
            fault = "the trainer's first rank has none"
        elif each.assign is None:
            fault = "it differs from the trainer's, and the target has no set_extra_state for it"
        elif name not in carried:
            fault = f"it differs from the trainer's, which is no plain data or over {_MOST_CARRIED_KIB} KiB"
        else:
            assignments.append((each.assign, carried[name]))
            continue
        raise LayoutError(
            f"the engine's state dict has {name}, which is no parameter or buffer: {fault}. Make it a buffer "
            "or, if no output depends on it, pass the engine as a mapping without it."
        )
    for assign, value in assignments:
        assign(value)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, torch.Tensor) and value.numel() == 0)


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(_comparable(value)).encode(), digest_size=8).hexdigest()


def _comparable(value: Any) -> Any:
    """Its `repr` is the same in any process, and on any device."""
    if isinstance(value, torch.Tensor):
        local = getattr(value, "_local_tensor", value).detach().cpu()
        dense = local.dequantize() if local.is_quantized else local.to_dense()
        data = bytearray(dense.nbytes)
        if data:
            torch.frombuffer(data, dtype=dense.dtype).copy_(dense.flatten())
        return value.dtype, tuple(value.shape), hashlib.blake2b(data).hexdigest()
    if isinstance(value, Mapping):
        return sorted((repr(key), repr(_comparable(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    try:
        return value if value is None or isinstance(value, str | int | float) else pickle.dumps(value)
    except _UNPICKLABLE:
        return value


def _save(values: dict[str, Any]) -> str:
    file = io.BytesIO()
    try:
        if values:
            torch.save(values, file)
    except _UNPICKLABLE:
        return ""
    return base64.b64encode(file.getbuffer()).decode() if file.tell() <= _MOST_CARRIED_KIB << 10 else ""


def _load(text: str, own: dict[str, Value]) -> dict[str, Any]:
    """Tensors go where the engine has its own."""
    leaves = tree_leaves([each.value for each in own.values()])
    device = next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), "cpu")
    try:
        return dict(torch.load(io.BytesIO(base64.b64decode(text)), map_location=device, weights_only=True))
    except (*_UNPICKLABLE, EOFError, ValueError):
        return {}
