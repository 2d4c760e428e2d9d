"""The names, shapes and dtypes of the checkpoint that an engine was started from."""

import importlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from weightsync._rank.names.models import spell
from weightsync._rank.sources.modules import find_in_module
from weightsync._rank.sources.parts import PLAIN_FLOATS, Held, Ints, whole
from weightsync._safetensors.file import list_tensors, read_box
from weightsync._safetensors.folder import usual_files
from weightsync.errors import LayoutError


class Manifest:
    """`tensors` may be on the meta device. `files` says which safetensors file has each one's values.

    `dummy` says that the engine does not hold those values.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        files: Mapping[str, Path] | None = None,
        *,
        dummy: bool = False,
    ) -> None:
        self.tensors, self.dummy = tensors, dummy
        self._files = files or {}

    @staticmethod
    def read(model: str, config: Any, *, loaded: bool = True, revision: str | None = None) -> "Manifest":
        """`model` is a folder or a name on the hub. `loaded` says whether the engine holds its values."""
        tensors: dict[str, torch.Tensor] = {}
        files: dict[str, Path] = {}
        for path in _weight_files(model, revision):
            listed = list_tensors(path)
            tensors |= listed
            files |= dict.fromkeys(listed, path)
        return Manifest(tensors or _from_config(config), files, dummy=not loaded)

    def in_dtype(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """With `dtype` in place of the usual one. The few floats that are kept wider stay so."""
        floats = Counter(tensor.dtype for tensor in self.tensors.values() if tensor.dtype in PLAIN_FLOATS)
        usual = max(floats, key=floats.__getitem__, default=None)
        return {
            name: torch.empty(
                tensor.shape, dtype=dtype if tensor.dtype == usual else tensor.dtype, device="meta"
            )
            for name, tensor in sorted(self.tensors.items())
        }

    def values(self, name: str, offset: Ints, extent: Ints) -> torch.Tensor | None:
        """A box of the checkpoint, if a file has it."""
        if name not in self._files or not offset:
            return None
        return read_box(self._files[name], name, offset, extent)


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
        held.name: torch.empty(held.shape, dtype=held.dtype, device="meta")
        for held in spell(found, live, others=False)[0]
        if first[id(found.tensors[held.leaf])] == held.leaf
    }
