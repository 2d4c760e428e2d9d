"""Infers from a checkpoint what a live model would show of its frozen weights: ties and transposes."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from weightsync.commands.checkpoint import Tensors, read_config

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embed_in|embeddings?|word_embeddings|wte|shared)\.weight$")
_HEADLESS_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_WITH_HEAD = re.compile("LM|Generation")


def ties_of(model: nn.Module, loaded: Collection[str], task: Any) -> dict[str, str]:
    """Each parameter that is not among `loaded`, with the one there that it is tied to."""
    named = dict(model.named_parameters(remove_duplicate=False))
    sources = {id(named[name]): name for name in loaded if name in named}
    ties = {
        name: sources[id(each)] for name, each in named.items() if name not in loaded and id(each) in sources
    }

    def embeds(name: str) -> bool:
        return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)

    heads = {name for name, source in ties.items() if embeds(source) and not embeds(name)}
    return {name: source for name, source in ties.items() if not (name in heads and task in _HEADLESS_TASKS)}


def guess_ties(path: Path, frozen: Tensors, task: Any) -> dict[str, str]:
    """As `ties_of`, for a model that transformers cannot build. Only a head is found."""
    config = read_config(path)
    if task in _HEADLESS_TASKS or not _WITH_HEAD.search(str(config.get("architectures") or "LM")):
        return {}
    if not config.get("tie_word_embeddings", True) or any(name.endswith(_HEAD) for name in frozen):
        return {}
    embeddings = [name for name, tensor in frozen.items() if _EMBEDDING.search(name) and tensor.ndim == 2]
    return {_HEAD: max(embeddings, key=lambda name: frozen[name].numel())} if embeddings else {}


def is_conv1d(layer: str, frozen: Tensors) -> bool | None:
    """Whether its weight is [in, out]. A square one is taken to be like its neighbours, if it has any."""
    if f"{layer}.bias" not in frozen:
        return False
    parent = layer.rpartition(".")[0]
    for name, bias in frozen.items():
        if name.endswith(".bias") and name.removesuffix(".bias").rpartition(".")[0] == parent:
            weight = frozen.get(name.removesuffix("bias") + "weight")
            if weight is not None and weight.ndim == 2 and weight.shape[0] != weight.shape[1]:
                return bias.shape == weight.shape[1:]
    return None
