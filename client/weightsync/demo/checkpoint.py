"""Turning `--model` into a checkpoint folder, and loading it."""

import logging
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
import transformers

from weightsync.demo.workers import describe
from weightsync.errors import Error

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK = "distilbert/distilgpt2"

# transformers imports torchao where it is installed, and torch then logs what is deprecated in that.
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)


class ModelError(Error):
    """The model cannot be had."""


def find(model: str | None, scratch: Path, say: Callable[[str], None]) -> Path:
    """The folder that holds `model`. Every process loads this one folder, so it is downloaded only once."""
    if model is None:
        try:
            return find(DEFAULT, scratch, say)
        except ModelError:
            say(f"{DEFAULT} will not download, so using {FALLBACK} instead")
            return find(FALLBACK, scratch, say)
    if model == "tiny":
        say("Making a tiny Llama with random weights")
        return write_tiny(scratch / "tiny")
    if Path(model).exists() or model.startswith(("/", ".")):
        folder = Path(model).resolve()
    else:
        say(f"Fetching {model}")
        folder = _download(model)
    _check(model, folder)
    return folder


def load(folder: Path, dtype: torch.dtype, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    # Loaded tensors may be mapped from the file, and then the first write to each page would copy it.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)
    return model.to(device).eval()


def write_tiny(folder: Path) -> Path:
    """Writes a two-layer Llama whose tokens are single characters."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", " ", *string.ascii_letters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _download(name: str) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"],
            ignore_patterns=["*/*"],  # Subfolders hold exports to other formats.
        )
    except Exception as error:  # The hub and its HTTP client share no base class for their errors.
        raise ModelError(
            f"{name!r} is not a folder and will not download. Check the name, or use --model tiny. "
            f"({describe(error)})"
        ) from error
    return Path(folder)


def _check(model: str, folder: Path) -> None:
    if not folder.is_dir():
        raise ModelError(f"{model!r} is not a folder. Give a checkpoint folder or a Hugging Face name.")
    for pattern in ("config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise ModelError(f"{model!r} has no {pattern}. Give a checkpoint that save_pretrained wrote.")
