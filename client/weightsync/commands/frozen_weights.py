"""Infers from a checkpoint what a live model would show of its frozen weights: ties and transposes."""

import re
from pathlib import Path
from typing import Any

from weightsync.commands.checkpoint import Tensors, read_config

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embed_in|embeddings?|word_embeddings|wte|shared)\.weight$")
_HEADLESS_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_WITH_HEAD = re.compile("LM|Generation")


def tied_embedding(path: Path, frozen: Tensors, task: Any) -> str | None:
    """The embedding that the model's head is tied to."""
    config = read_config(path)
    if task in _HEADLESS_TASKS or not _WITH_HEAD.search(str(config.get("architectures") or "LM")):
        return None
    if not config.get("tie_word_embeddings", True) or any(name.endswith(HEAD) for name in frozen):
        return None
    embeddings = [name for name, tensor in frozen.items() if _EMBEDDING.search(name) and tensor.ndim == 2]
    return max(embeddings, key=lambda name: frozen[name].numel(), default=None)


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
