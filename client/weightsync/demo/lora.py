"""The demo's adapter. Only `--lora` needs peft, so it is imported on use."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from weightsync._safetensors import file as safetensors_file

RANK = 8
LEARNING_RATE = 2e-4


def adapt(model: Any) -> Any:
    """Every process gets the same starting adapter, as if it had loaded one file."""
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        adapted = peft.get_peft_model(model, config).eval()
    # PEFT passes a new adapter through the base's dtype, which differs between the two sides.
    _round_to_bf16(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    return adapted


def save(model: Any, state: Mapping[str, torch.Tensor], folder: Path) -> None:
    tensors = importlib.import_module("peft").get_peft_model_state_dict(
        model, state, save_embedding_layers=False
    )
    model.peft_config["default"].save_pretrained(folder)
    safetensors_file.save(folder / "adapter_model.safetensors", tensors)


def load(base: Any, folder: Path) -> Any:
    return importlib.import_module("peft").PeftModel.from_pretrained(base, folder).eval()


def load_merged(base: Any, folder: Path) -> Any:
    """PEFT's own merge into an fp32 base, holding the values that a bf16 engine would."""
    merged = load(base, folder).merge_and_unload()
    _round_to_bf16(merged.parameters())
    return merged


def _round_to_bf16(parameters: Any) -> None:
    for parameter in parameters:
        parameter.data.copy_(parameter.data.bfloat16())
