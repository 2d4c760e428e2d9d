"""Reads `--quantization`: a short name, or a JSON file."""

from pathlib import Path
from typing import Any

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.quantized.declaration import formats_of
from weightsync._safetensors.folder import read_json
from weightsync.errors import SpecError


def _compressed_tensors(bits: int, kind: str, **weights: object) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, "ignore": ["lm_head"]}


NAMED = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-channel": _compressed_tensors(8, "float", strategy="channel"),
    "mxfp8": {"quant_method": "mxfp8"},
    "int4": _compressed_tensors(4, "int", group_size=32),
    "mxfp4": _compressed_tensors(4, "float", group_size=32),
    "nvfp4": _compressed_tensors(4, "float", strategy="tensor_group", group_size=16),
}


def read_formats(given: str, dtype: torch.dtype) -> list[pb.Format]:
    """There are none for `none`. `dtype` is the engines' float type."""
    if (name := given.strip().lower().replace("_", "-")) == "none":
        return []
    if name in NAMED:
        return formats_of(NAMED[name], dtype)
    path = Path(given, "config.json") if Path(given).is_dir() else Path(given)
    if not path.exists():
        raise SpecError(
            f"--quantization is one of {', '.join(NAMED)} or none, or a JSON file. There is no {path}."
        )
    config = read_json(path)
    inner = config.get("text_config")
    owners = [config, inner] if isinstance(inner, dict) else [config]
    nested = next(filter(None, (owner.get("quantization_config") for owner in owners)), None)
    if nested is None and "quant_method" not in config:
        raise SpecError(f"{path} has neither a quantization_config nor a quant_method.")
    try:
        return formats_of(nested or config, dtype)
    except SpecError as error:
        raise SpecError(f"in {path}, {error}") from None
