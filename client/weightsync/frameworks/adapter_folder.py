"""Writes an adapter as a PEFT folder, in a form from which an engine computes what PEFT would."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsync import errors
from weightsync._rank.lora.config import look_up
from weightsync._safetensors import file as safetensors_file

MERGE = "Use spec.lora.mode: Merged."
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
_STACKED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Adapter(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @staticmethod
    def of_factors(config: Mapping[str, Any], tensors: dict[str, torch.Tensor]) -> "Adapter":
        """Engines pass over an adapter's other tensors, or fail on them when a request arrives."""
        for option in "use_dora", "lora_bias":
            if config.get(option):
                raise errors.LayoutError(f"the engine cannot serve an adapter with {option}. {MERGE}")
        if other := next((name for name in tensors if not _FACTOR.fullmatch(name)), None):
            raise errors.LayoutError(
                f"{other} is trained with the adapter, as under modules_to_save or bias, and the engine has "
                f"no place for it. {MERGE}"
            )
        # Whatever these name has been written into the engine's own tensors.
        return Adapter({**config, "modules_to_save": None, "bias": "none"}, tensors)

    @property
    def layers(self) -> list[str]:
        return sorted({_FACTOR.sub(r"\1", name) for name in self.tensors})

    def uniform(self, checkpoint: Mapping[str, torch.Tensor]) -> "Adapter":
        """The same function, for an engine that has one rank and one scale, and stacks projections."""
        config, layers = self.config, self.layers
        if config.get("target_parameters"):
            raise errors.LayoutError(f"the engine cannot serve an adapter with target_parameters. {MERGE}")
        ranks = look_up(config["r"], sorted(config["rank_pattern"].items()), layers)
        alphas = look_up(config["lora_alpha"], sorted(config["alpha_pattern"].items()), layers)
        scales = [
            a / (math.sqrt(r) if config["use_rslora"] else r) for a, r in zip(alphas, ranks, strict=True)
        ]
        widest = int(max(ranks))
        # Most layers keep their bits.
        usual = Counter(filter(None, scales)).most_common(1)[0][0] if any(scales) else 1.0
        tensors = {}
        for layer, rank, scale in zip(layers, ranks, scales, strict=True):
            embedding = f"{layer}.lora_embedding_A" in self.tensors
            a, b = (f"{layer}.lora_embedding_{x}" if embedding else f"{layer}.lora_{x}.weight" for x in "AB")
            down, up, padding = self.tensors[a], self.tensors[b], widest - int(rank)
            if down.ndim != 2 or len(down) != rank:
                raise errors.LayoutError(f"{a} is no matrix of rank {rank}, as its settings say. {MERGE}")
            tensors[a] = torch.nn.functional.pad(down, (0, 0, 0, padding))
            tensors[b] = torch.nn.functional.pad(up.float() * (scale / usual), (0, padding)).to(up.dtype)
        for layer in layers:
            parent, _, leaf = layer.rpartition(".")
            for name in (f"{parent}.{other}" for stack in _STACKED if leaf in stack for other in stack):
                if (frozen := checkpoint.get(f"{name}.weight")) is not None:
                    down = tensors[f"{layer}.lora_A.weight"]
                    tensors.setdefault(f"{name}.lora_A.weight", torch.zeros_like(down))
                    tensors.setdefault(f"{name}.lora_B.weight", down.new_zeros(len(frozen), widest))
        plain = {
            "r": widest,
            "lora_alpha": usual * widest,
            "use_rslora": False,
            "rank_pattern": {},
            "alpha_pattern": {},
            "target_modules": sorted({layer.rpartition(".")[2] for layer in layers}),
        }
        return Adapter(config | plain, tensors)

    def save(self, folder: Path, rank: int) -> None:
        """The ranks of a node all write the same folder."""
        folder.mkdir(mode=0o700, exist_ok=True)
        tensors = {f"base_model.model.{name}": tensor for name, tensor in self.tensors.items()}
        draft = folder / f".{rank}"
        safetensors_file.save(draft, tensors)
        draft.replace(folder / "adapter_model.safetensors")
        draft.write_text(json.dumps(self.config))
        draft.replace(folder / "adapter_config.json")
