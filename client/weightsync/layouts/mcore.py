"""Maps a megatron-core model's tensors to those of its Hugging Face checkpoint."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from weightsync._rank.sources.pending import before_publish
from weightsync._rank.sources.subclasses import is_opaque
from weightsync.errors import LayoutError
from weightsync.frameworks import releases
from weightsync.layouts import mcore_bridge, mcore_llama
from weightsync.layouts.converter.learn import Learner, not_plain, on_all_ranks
from weightsync.layouts.cuts import Cut, Cuts
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.mcore_gather import Gather
from weightsync.layouts.mcore_options import unexpected

_PADDED = ("word_embeddings.weight", "output_layer.weight", "output_layer.bias")
# An engine that runs no draft has no place for these.
_MTP = re.compile(r"\bmtp\.")

Checkpoint = str | os.PathLike[str] | Manifest | None


def megatron(
    model: Any,
    config: Any,
    *,
    converter: Any = None,
    checkpoint: Checkpoint = None,
    process_group: dist.ProcessGroup | None = None,
    read: Callable[[], Mapping[int, torch.Tensor]] | None = None,
) -> Cuts:
    """A `Publisher`'s source. `model` is a megatron-core model or a list of chunks, wrapped or not.

    `config` is the checkpoint's, and `checkpoint` its folder, if the configuration was not read from there.
    `converter` is an `AutoBridge`, or a function that loads `(tensors, chunks)`, with the chunks unwrapped.
    `read` may give other tensors to publish, by the `id` of the model's.
    Every rank of `process_group` must call it, unless the model is like Llama or Qwen and has no `converter`.
    """
    given = list(model) if isinstance(model, Sequence) else [model]
    chunks = list(map(_unwrap, given))
    gather = Gather(given, chunks)
    releases.check("megatron-core")
    for module in (module for chunk in chunks for module in chunk.modules()):
        # The router's first forward pass would otherwise widen its bias, after the layout is found.
        if widen := getattr(module, "_maintain_float32_expert_bias", None):
            widen()

    def tensors() -> dict[str, torch.Tensor]:
        others = read() if read else {}
        before_publish(lambda: gather.force(copies=bool(others)))
        return {key: others.get(id(tensor), tensor) for key, tensor in _tensors(chunks).items()}

    if converter is None and not _needs_bridge(chunks, config, checkpoint):
        mcore_bridge.refuse_adapters(chunks)
        try:
            return Cuts(tensors, _built_in(chunks, config))
        except mcore_llama.Unmapped as what:
            raise LayoutError(f"{what} {mcore_bridge.advice(config)}") from None
    with on_all_ranks(process_group):
        mcore_bridge.refuse_adapters(chunks)
        if converter is None:
            converter = mcore_bridge.find(config)
            for chunk in chunks:
                mcore_bridge.check_options(converter, chunk.config, config)
        if mcore_bridge.is_bridge(converter):
            checkpoint = checkpoint or getattr(converter.hf_pretrained, "model_name_or_path", None)
            converter = mcore_bridge.BridgeConverter(converter)
        elif not callable(converter):
            raise LayoutError(
                f"`converter` is a {type(converter).__name__}. Pass an AutoBridge, or a function that loads "
                "(tensors, chunks)."
            )
        own = _tensors(chunks)
        learner = Learner(chunks, own, _manifest(checkpoint, config), process_group)
    trained = [key for key, tensor in own.items() if tensor.requires_grad or key.endswith(".expert_bias")]
    padded = [key for key in own if key.endswith(_PADDED)]
    cuts = learner.learn(lambda values: converter(values, chunks), trained, padded)
    return Cuts(tensors, [cut._replace(optional=bool(_MTP.search(cut.spot.key))) for cut in cuts])


def _unwrap(chunk: Any) -> Any:
    while not hasattr(chunk, "decoder") and isinstance(getattr(chunk, "module", None), torch.nn.Module):
        chunk = chunk.module
    options = type(getattr(chunk, "config", None)).__mro__
    if not any(cls.__module__.startswith("megatron.core.") for cls in options):
        raise LayoutError(f"A {type(chunk).__name__} is not a megatron-core model, and does not wrap one.")
    return chunk


def _prefix(chunks: Sequence[Any], number: int) -> str:
    return f"chunk {number}'s " if len(chunks) > 1 else ""


def _own(chunk: Any) -> dict[str, torch.Tensor]:
    """Without a later stage's copy of the embedding, which Megatron marks and keeps equal to the first's."""
    named = [*chunk.named_parameters(), *chunk.named_buffers()]
    return {key: tensor for key, tensor in named if not getattr(tensor, "shared", False)}


def _tensors(chunks: Sequence[Any]) -> dict[str, torch.Tensor]:
    return {
        _prefix(chunks, number) + key: tensor
        for number, chunk in enumerate(chunks)
        for key, tensor in _own(chunk).items()
    }


def _manifest(checkpoint: Checkpoint, config: Any) -> Manifest:
    if isinstance(checkpoint, Manifest):
        return checkpoint
    folder = os.fspath(checkpoint or getattr(config, "name_or_path", ""))
    try:
        # An empty name would be taken for the working directory.
        return Manifest.read(folder or os.devnull, config)
    except LayoutError as error:
        raise LayoutError(
            f"The checkpoint's tensors cannot be listed from {folder or 'its configuration'}. Pass a folder "
            "with its safetensors files as `checkpoint`."
        ) from error


def _needs_bridge(chunks: Sequence[Any], config: Any, checkpoint: Checkpoint) -> bool:
    """It goes by what all ranks have alike, as they must take the same way."""
    if not mcore_bridge.is_installed():
        return False
    if not any(unexpected(chunk.config, config) for chunk in chunks):
        try:
            if mcore_llama.knows(_manifest(checkpoint, config).tensors):
                return False
        except LayoutError:  # Without its names, the checkpoint cannot be probed either.
            return False
    return mcore_bridge.find(config) is not None


def _built_in(chunks: Sequence[Any], config: Any) -> list[Cut]:
    cuts: list[Cut] = []
    for number, chunk in enumerate(chunks):
        if option := unexpected(chunk.config, config):
            raise mcore_llama.Unmapped(
                f"Megatron's {option} is not mapped as it is set, and may change what the weights mean."
            )
        trained = {
            key: tensor
            for key, tensor in _own(chunk).items()
            if isinstance(tensor, torch.nn.Parameter) or key.endswith(".expert_bias")
        }
        for key, tensor in trained.items():
            if is_opaque(type(tensor)):
                raise not_plain(key, tensor)
        cuts += mcore_llama.cuts(chunk, config, trained, _prefix(chunks, number))
    return cuts
