"""Carries or compares, in every mode, the values that decide a module's outputs and are no synced tensor."""

import base64
import fnmatch
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from weightsync._rank.lora import scales
from weightsync._rank.sources.module_state import Value
from weightsync._rank.sources.sharding import local_of
from weightsync._rank.views import Views
from weightsync.errors import LayoutError

_T = TypeVar("_T")
# The values are limited in size, as they go into every commit and to every rank.
_MOST_CARRIED_KIB = 256
_UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, RuntimeError)


class State(NamedTuple):
    formats: dict[str, str]  # a table, as `scales` makes it
    digests: dict[str, str]
    values: str  # by name, as torch saves them and in base64; empty if they are too large


def describe(views: Views, exclude: tuple[str, ...]) -> State | None:
    formats, packed = _without(exclude, views.state.formats), _without(exclude, views.state.packed)
    values = {name: each.value for name, each in _without(exclude, views.values()).items()}
    if not (formats or packed or values):
        return None
    digests = {name: _digest(value) for name, value in (packed | values).items()}
    return State(scales.tabulate(formats), digests, _save(values))


def apply(ranks: list[State], views: Views, exclude: tuple[str, ...], changing: Callable[[], None]) -> None:
    """Where several ranks have a name, the first one's counts."""
    formats = {key: each for rank in reversed(ranks) for key, each in rank.formats.items()}
    digests = {name: each for rank in reversed(ranks) for name, each in rank.digests.items()}
    for name, own in _without(exclude, views.state.formats).items():
        if (theirs := scales.look_up(formats, name)) not in (None, own):
            raise LayoutError(
                f"the engine quantises {name} as {own}, and the trainer as {theirs}. Build both from the "
                "same BitsAndBytesConfig."
            )
    for name, packed in views.state.packed.items():
        if digests.get(name) not in (None, _digest(packed)):
            raise LayoutError(
                f"the engine's {name} is not the trainer's, and a state dict has only a copy of it. Pass the "
                "modules themselves on both sides."
            )
    differing = {
        name: each
        for name, each in _without(exclude, views.values()).items()
        if (digests[name] != _digest(each.value) if name in digests else not _is_empty(each.value))
    }
    carried: dict[str, Any] = {}
    for rank in ranks if differing else ():
        loaded = _load(rank.values, differing)
        carried |= {
            name: value for name, value in loaded.items() if rank.digests.get(name) == digests.get(name)
        }
    assignments = []
    for name, each in differing.items():
        if name not in digests:
            fault = "the trainer has none"
        elif each.assign is None:
            fault = "it differs from the trainer's, and the target has no set_extra_state for it"
        elif name not in carried:
            fault = f"it differs from the trainer's, which is no plain data or over {_MOST_CARRIED_KIB} KiB"
        else:
            assignments.append((each.assign, carried[name]))
            continue
        raise LayoutError(
            f"the engine's state dict has {name}, which is no parameter or buffer: {fault}. Make it a buffer "
            "or, if no output depends on it, add it to spec.transfer.exclude."
        )
    for assign, value in assignments:
        changing()
        assign(value)


def _without(exclude: tuple[str, ...], named: Mapping[str, _T]) -> dict[str, _T]:
    return {
        name: each
        for name, each in named.items()
        if not any(fnmatch.fnmatchcase(name, glob) for glob in exclude)
    }


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, torch.Tensor) and value.numel() == 0)


def _digest(value: Any) -> str:
    return hashlib.blake2b(
        repr(None if _is_empty(value) else _comparable(value)).encode(), digest_size=8
    ).hexdigest()


def _comparable(value: Any) -> Any:
    """Its `repr` is the same in any process, and on any device."""
    if isinstance(value, torch.Tensor):
        local = local_of(value).detach().cpu()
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
