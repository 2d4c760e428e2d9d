"""The names, shapes and dtypes of the checkpoint that an engine was started from."""

import importlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightsync._proto import window_pb2 as pb
from weightsync._rank.loader import Load
from weightsync._rank.names.models import spell
from weightsync._rank.quantized.declaration import formats_of
from weightsync._rank.quantized.outputs import format_for, outputs_of
from weightsync._rank.sources.modules import find_in_module
from weightsync._rank.sources.parts import PLAIN_FLOATS, Held, Ints, dtype_name, whole
from weightsync._safetensors.file import list_tensors, read_box
from weightsync._safetensors.folder import usual_files
from weightsync.errors import LayoutError
from weightsync.layouts import loading

_SCALE = re.compile(r".*_scale(_inv|_2|s)?")


class Manifest:
    """`tensors` may be on the meta device. `files` says which safetensors file has each one's values.

    `dummy` says that the engine does not hold those values. `quantization` is its quantization_config.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        files: Mapping[str, Path] | None = None,
        *,
        dummy: bool = False,
        quantization: Mapping[str, Any] | None = None,
    ) -> None:
        self.tensors, self.dummy = tensors, dummy
        self._files = files or {}
        self._scales = set(filter(_SCALE.fullmatch, tensors)) if quantization else set()
        floats = Counter(
            tensor.dtype
            for name, tensor in tensors.items()
            if tensor.dtype in PLAIN_FLOATS and name not in self._scales
        )
        self.float_type = max(floats, key=floats.__getitem__, default=torch.bfloat16)
        self.quantization = {**quantization, "dtype": dtype_name(self.float_type)} if quantization else None
        """What a `Subscriber` takes for `quantization=`."""

    @staticmethod
    def read(model: str, config: Any, *, loaded: bool = True, revision: str | None = None) -> "Manifest":
        """`model` is a folder or a name on the hub. `loaded` says whether the engine holds its values."""
        tensors: dict[str, torch.Tensor] = {}
        files: dict[str, Path] = {}
        for path in _weight_files(model, revision):
            listed = list_tensors(path)
            tensors |= listed
            files |= dict.fromkeys(listed, path)
        tensors = tensors or _from_config(config)
        return Manifest(tensors, files, dummy=not loaded, quantization=_quantization_of(config))

    def in_dtype(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """With `dtype` in place of the usual one. Scales, and the few floats that are kept wider, stay so."""
        return {
            name: _meta(
                tensor.shape,
                dtype if tensor.dtype == self.float_type and name not in self._scales else tensor.dtype,
            )
            for name, tensor in sorted(self.tensors.items())
        }

    def as_built(
        self, model: nn.Module, dtype: torch.dtype, load: Load, gather: Callable[[Any], list[Any]]
    ) -> "Manifest":
        """The checkpoint that the loader expects, if an override has given a float one a quantization_config.

        Engines read such a configuration differently, so a weight is quantised if some rank's loader takes
        its codes to a parameter that holds no floats. Every rank calls it.
        """
        if self.quantization is None or any(map(_holds_codes, self.tensors.values())):
            return self
        floats, quantization = self.in_dtype(dtype), {**self.quantization, "dtype": dtype_name(dtype)}
        formats = formats_of(quantization, dtype)
        outputs = {
            name: outputs_of(format_, name, weight.shape)
            for name, weight in floats.items()
            if weight.ndim > 1 and weight.dtype in PLAIN_FLOATS and (format_ := _format_for(name, formats))
        }
        offered = dict(made[0] for made in outputs.values())
        offered |= {name: tensor for name, tensor in floats.items() if name not in outputs}
        coded = {key for key, parameter in model.named_parameters() if parameter.dtype not in PLAIN_FLOATS}
        try:
            routes, failure = loading.routes(model, offered, load), ""
        except loading.NotFollowed as error:
            routes, failure = {}, str(error)
        if failure := next(filter(None, gather(failure)), ""):
            raise LayoutError(
                f"The engine has a quantization_config and no quantised checkpoint, and {failure}, so its "
                "quantised weights cannot be listed. Start it from a quantised checkpoint."
            )
        taken = set[str]().union(*gather({name for name, keys in routes.items() if keys & coded}))
        quantized = [name for name, made in outputs.items() if made[0][0] in taken]
        if not quantized:
            return self
        for name in quantized:
            del floats[name]
            floats.update(outputs[name])
        # An engine that has loaded floats as codes has no scales for them.
        return Manifest(floats, dummy=self.dummy or bool(self._files), quantization=quantization)

    def values(self, name: str, offset: Ints, extent: Ints) -> torch.Tensor | None:
        """A box of the checkpoint, if a file has it."""
        if name not in self._files or not offset:
            return None
        return read_box(self._files[name], name, offset, extent)


def _meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _quantization_of(config: Any) -> Mapping[str, Any] | None:
    for owner in config, getattr(config, "text_config", None):
        if found := getattr(owner, "quantization_config", None):
            quantization: Mapping[str, Any] = found if isinstance(found, Mapping) else found.to_dict()
            return quantization
    return None


def _holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.dtype not in (*PLAIN_FLOATS, torch.int64, torch.bool)


def _format_for(name: str, formats: Sequence[pb.Format]) -> pb.Format | None:
    """Codes under the weight's own name are offered whatever the configuration says: no loader minds them."""
    return format_for(name, formats) or next((each for each in formats if not each.outputs[0].suffix), None)


def _weight_files(model: str, revision: str | None) -> list[Path]:
    folder = Path(model)
    if not folder.is_dir():
        hub = importlib.import_module("huggingface_hub")
        try:
            cached = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        except ValueError:
            cached = None
        if not isinstance(cached, str):
            return []
        folder = Path(cached).parent
    return usual_files(folder)


def _from_config(config: Any) -> dict[str, torch.Tensor]:
    transformers = importlib.import_module("transformers")
    architecture = next(iter(getattr(config, "architectures", None) or ()), "")
    if not hasattr(transformers, architecture):
        raise LayoutError(
            f"The checkpoint has no safetensors files, and transformers does not know {architecture!r}, so "
            "its tensors cannot be listed. Start the engine from a folder that save_pretrained wrote."
        )
    with torch.device("meta"):
        found = find_in_module(getattr(transformers, architecture)._from_config(config), writable=False)
    live: list[Held] = [
        Held(name, tensor.dtype, tuple(tensor.shape), whole(leaf, tensor), leaf)
        for leaf, (name, tensor) in enumerate(zip(found.names, found.tensors, strict=True))
    ]
    # As in a saved checkpoint, a tied tensor has only its first name.
    first = {id(tensor): leaf for leaf, tensor in reversed(list(enumerate(found.tensors)))}
    return {
        held.name: _meta(held.shape, held.dtype)
        for held in spell(found, live, others=False)[0]
        if first[id(found.tensors[held.leaf])] == held.leaf
    }
