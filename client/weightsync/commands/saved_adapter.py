"""A PEFT adapter as `save_pretrained` leaves it, in place of a trainer's live layers."""

import math
import re
from pathlib import Path
from typing import Any

from weightsync.commands.checkpoint import Tensors, read_json, read_model
from weightsync.commands.safetensors_file import read_file
from weightsync.errors import SpecError
from weightsync.executors.portable import Merge
from weightsync.lora import adapter
from weightsync.lora.active import KNOWN_OPTIONS
from weightsync.lora.config import REWRITING_STARTS, look_up
from weightsync.lora.factors import Term
from weightsync.lora.merged import ShardMerge
from weightsync.views import Views

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
_DEFAULTS: dict[str, Any] = {"r": 8, "lora_alpha": 8, "rank_pattern": {}, "alpha_pattern": {}}
_DEFAULTS |= {"use_rslora": False, "use_dora": False}


class SavedAdapter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = _read_config(folder / CONFIG)
        saved = read_file(folder / "adapter_model.safetensors")
        self.tensors = {
            name.removeprefix(_PREFIX).replace(".base_layer.", "."): tensor for name, tensor in saved.items()
        }
        """By canonical name. Trained biases and whole modules have the names that they have in the base."""
        # Each layer's names of A and B.
        self._layers = {
            found[1]: (name, f"{found[1]}.lora_{found[2].replace('A', 'B')}")
            for name in self.tensors
            if (found := _FACTOR.fullmatch(name))
        }
        self._scaling = self._check_layers()

    def read_base(self, chosen: Path | None, prefix: str) -> Tensors:
        named = self.config.get("base_model_name_or_path")
        if chosen is None and not (isinstance(named, str) and named and Path(named).is_dir()):
            raise SpecError(
                f"{self._folder} is an adapter, and its base model, {named!r}, is not a folder here. Pass "
                "--base, which is only sent to engines that lack it."
            )
        base = read_model(chosen or Path(str(named)), prefix)
        if self.config.get("target_parameters"):
            return base
        for layer, (a, b) in self._layers.items():
            sides = sorted((self.tensors[a].shape[1], self.tensors[b].shape[0]))
            weight = base.get(f"{layer}.weight")
            # A head that is tied to the embedding is not in the checkpoint.
            if weight is None and layer.endswith("lm_head"):
                continue
            if weight is None or (weight.ndim == 2 and sorted(weight.shape) != sides):
                fault = (
                    "has none. Do its names need a --prefix?"
                    if weight is None
                    else f"has the shape {list(weight.shape)}."
                )
                raise SpecError(
                    f"the adapter is for a {layer}.weight of {sides[0]} by {sides[1]}, and the base {fault}"
                )
        return base

    def describe(self, views: Views) -> bytes:
        return adapter.encode(self.config | {"inference_mode": True}, self._scaling, own_base=False)

    def check_mergeable(self, base: Tensors) -> None:
        factors = {name for pair in self._layers.values() for name in pair}
        faults = [
            f"sets {key}" for key in ("use_dora", "target_parameters", "lora_bias") if self.config.get(key)
        ]
        faults += [f"has {name}" for name in self.tensors if ".lora_" in name and name not in factors]
        for layer in self._layers:
            weight = base.get(f"{layer}.weight")
            if weight is None or weight.ndim != 2 or not weight.is_floating_point() or weight.itemsize < 2:
                faults.append(f"adapts {layer}, which is not a plain matrix of the base")
        if faults:
            raise SpecError(f"{self._folder} {faults[0]}, so push cannot merge it. Merge it with PEFT first.")

    def merge(self, views: Views) -> dict[int, Merge]:
        merges: dict[int, Merge] = {}
        for number, info in enumerate(views.infos):
            layer = info.name.removesuffix(".weight")
            if layer != info.name and layer in self._layers:
                a, b = (self.tensors[name] for name in self._layers[layer])
                product, shape = (b.shape[0], a.shape[1]), tuple(info.shape)
                stored_so = "lora_embedding_A" in self._layers[layer][0] or self.config.get("fan_in_fan_out")
                transposed = bool(stored_so) if shape == shape[::-1] else shape != product
                term = Term(number, self._scaling[layer], b, a, transposed)
                merges[number] = ShardMerge(term.gather(), (0, 1)).merge
        return merges

    def _check_layers(self) -> dict[str, float]:
        """Returns each one's scaling."""
        config, paired = self.config, {b for _, b in self._layers.values()}
        for name in self.tensors:
            if re.search(r"\.lora_(B\.weight|embedding_B)$", name) and name not in paired:
                raise SpecError(f"{self._folder} has {name}, and not its A.")
        if not self._layers:
            raise SpecError(f"{self._folder} holds no LoRA factor, such as a lora_A.weight.")
        try:
            ranks = look_up(config["r"], config["rank_pattern"].items(), self._layers)
            alphas = look_up(config["lora_alpha"], config["alpha_pattern"].items(), self._layers)
        except re.error as error:
            raise SpecError(
                f"{self._folder / CONFIG} has a pattern that is no regular expression: {error}."
            ) from None
        scaling = {}
        for (layer, (a, b)), rank, alpha in zip(self._layers.items(), ranks, alphas, strict=True):
            if b not in self.tensors:
                raise SpecError(f"{self._folder} has {a}, and not {b}.")
            shapes = list(self.tensors[a].shape), list(self.tensors[b].shape)
            fits = min(map(len, shapes)) >= 2 and shapes[0][0] == shapes[1][1]
            if not fits or (shapes[0][0] != rank and not config.get("target_parameters")):
                raise SpecError(
                    f"{self._folder / CONFIG} gives {layer} the rank {rank}, and its factors have the shapes "
                    f"{shapes[0]} and {shapes[1]}."
                )
            scaling[layer] = alpha / (math.sqrt(rank) if config["use_rslora"] else rank)
        return scaling


def read_folder(folder: Path, base: Path | None, prefix: str) -> tuple[SavedAdapter | None, Tensors]:
    """An adapter and its base, or else a whole model."""
    if (folder / CONFIG).exists():
        saved = SavedAdapter(folder)
        return saved, saved.read_base(base, prefix)
    if base is not None:
        raise SpecError(f"--base is for an adapter, and {folder} has no {CONFIG}.")
    return None, read_model(folder, prefix)


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    config |= {key: value for key, value in _DEFAULTS.items() if config.get(key) is None}
    if config.get("peft_type") != "LORA":
        raise SpecError(
            f"{path} has the peft_type {config.get('peft_type')!r}, and only LORA is implemented."
        )
    if unknown := [key for key, value in config.items() if value and key not in KNOWN_OPTIONS]:
        raise SpecError(f"{path} sets {unknown[0]}, which is not implemented.")
    if str(config.get("init_lora_weights")).lower().startswith(REWRITING_STARTS):
        raise SpecError(
            f"{path} has an init_lora_weights that rewrites the base. Save the adapter with "
            "path_initial_model_for_weight_conversion=, so that it fits the checkpoint."
        )
    for usual, special, least in ("r", "rank_pattern", 1), ("lora_alpha", "alpha_pattern", -1e100):
        patterns = config[special]
        values: list[Any] = [config[usual], *patterns.values()] if isinstance(patterns, dict) else [None]
        if not all(type(value) in (int, float) and least <= value < 1e100 for value in values):
            raise SpecError(f"{path} needs numbers in {usual} and {special}.")
    for flag in "use_rslora", "use_dora":
        if not isinstance(config[flag], bool):
            raise SpecError(f"{path} needs true or false in {flag}.")
    return config
