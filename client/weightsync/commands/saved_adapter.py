"""A PEFT adapter as `save_pretrained` leaves it, in place of a trainer's live layers."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.lora import adapter
from weightsync._rank.lora.active import KNOWN_OPTIONS
from weightsync._rank.lora.config import REWRITING_STARTS, look_up, tidy
from weightsync._rank.lora.placement import Placement
from weightsync._rank.lora.term import Merge, Term
from weightsync._rank.views import Views
from weightsync._safetensors.file import read_file
from weightsync._safetensors.folder import read_json
from weightsync.commands.checkpoint import Tensors, read_model
from weightsync.commands.frozen_weights import HEAD, is_conv1d, tied_embedding
from weightsync.errors import SpecError

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
# Adapters of layers that wrap one another differ only in this word, so those keep it.
_WRAPPED = re.compile(r"\.base_layer(?=\.)(?!(?:\.base_layer)*\.lora_)")
_KEEPS_ORDER = (0, 22)
_DEFAULTS: dict[str, Any] = {"r": 8, "lora_alpha": 8, "rank_pattern": {}, "alpha_pattern": {}}
_DEFAULTS |= {"use_rslora": False, "use_dora": False, "fan_in_fan_out": False}


class SavedAdapter:
    def __init__(self, folder: Path, base_path: Path | None) -> None:
        self._folder = folder
        self.config = _read_config(folder / CONFIG)
        self.tensors: Tensors = {}
        """By canonical name. Trained biases and whole modules have the names that they have in the base."""
        self._originals: Tensors = {}  # of the modules that are trained whole
        for key, tensor in read_file(folder / "adapter_model.safetensors").items():
            name = _WRAPPED.sub("", key.removeprefix(_PREFIX))
            # With all biases or the embeddings, PEFT saves a wrapped module's tensors a second time.
            if ".original_module." in name:
                self._originals[name.replace(".original_module.", ".")] = tensor
            elif ".modules_to_save." not in name and self.tensors.setdefault(name, tensor) is not tensor:
                raise SpecError(f"{folder} has two tensors that stand for {name}.")
        # Each layer's names of A and B.
        self._layers = {
            found[1]: (name, f"{found[1]}.lora_{found[2].replace('A', 'B')}")
            for name in self.tensors
            if (found := _FACTOR.fullmatch(name))
        }
        self._check_factors()
        self._scaling: dict[str, float] = {}  # by the name of a live layer
        self._transposed: set[str] = set()

        named = self.config.get("base_model_name_or_path")
        if base_path is None and not (isinstance(named, str) and named and Path(named).is_dir()):
            raise SpecError(
                f"{folder} is an adapter, and its base model, {named!r}, is not a folder here. Pass "
                "--base, which is only sent to engines that lack it."
            )
        self.base_path = base_path or Path(str(named))

    def read_frozen(self, prefix: str) -> Tensors:
        """The frozen tensors, as the trainer had them. `tensors` loses those that are only saved along."""
        files = read_model(self.base_path, prefix)
        embedding = tied_embedding(self.base_path, files, self.config.get("task_type"))
        frozen = files | self._originals
        for name in [name for name in self.tensors if ".lora_" not in name and not self._is_trained(name)]:
            saved, stock = self.tensors[name], files.get(embedding if embedding and name == HEAD else name)
            # An embedding is saved if it is adapted or was resized, or else because the user trained it.
            if stock is not None and saved.shape != stock.shape:
                frozen[name] = self.tensors.pop(name)
            elif stock is not None and torch.equal(saved, stock.to(saved.dtype)):
                del self.tensors[name]
                frozen[name] = stock if stock.dtype == saved.dtype else saved
            else:
                frozen[name] = saved
        if embedding is not None:
            self._add_head(frozen, embedding, files[embedding], prefix)
        for layer in self._layers:
            self._scale(layer, frozen)
        return frozen

    def describe(self, views: Views) -> bytes:
        return adapter.encode(self.config | {"inference_mode": True}, self._scaling, own_base=False)

    def check_mergeable(self, frozen: Tensors) -> None:
        used = {name for pair in self._layers.values() for name in pair}
        used |= {f"{layer}.lora_B.bias" for layer in self._layers}
        faults = [f"sets {key}" for key in ("use_dora", "target_parameters") if self.config.get(key)]
        faults += [f"has {name}" for name in self.tensors if ".lora_" in name and name not in used]
        for layer, (a, b) in self._layers.items():
            weight = frozen.get(f"{layer}.weight")
            if weight is None or weight.ndim != 2 or not weight.is_floating_point() or weight.itemsize < 2:
                faults.append(f"adapts {layer}, which is not a plain matrix of the base")
            elif f"{layer}.lora_B.bias" in self.tensors and f"{layer}.bias" not in frozen:
                faults.append(f"sets lora_bias, and {layer} has no bias of its own")
            elif "lora_embedding_A" in a or len(self.tensors[b]) != len(weight):
                self._transposed.add(layer)
            elif weight.shape[0] == weight.shape[1]:
                # PEFT's flag is that of the last layer that it adapted.
                conv1d = is_conv1d(layer, frozen)
                if self.config.get("fan_in_fan_out") if conv1d is None else conv1d:
                    self._transposed.add(layer)
        if faults:
            raise SpecError(f"{self._folder} {faults[0]}, so push cannot merge it. Merge it with PEFT first.")

    def merge(self, views: Views) -> dict[int, Formula]:
        """Requires `check_mergeable`."""
        merges: dict[int, Formula] = {}
        for number, info in enumerate(views.infos):
            layer, _, kind = info.name.rpartition(".")
            if layer in self._layers and kind == "weight":
                a, b = (self.tensors[name] for name in self._layers[layer])
                term = Term(info.shape, self._scaling[layer], b, a, layer in self._transposed)
            elif kind == "bias" and (bias := self.tensors.get(f"{layer}.lora_B.bias")) is not None:
                term = Term(info.shape, self._scaling[layer], bias)
            else:
                continue
            product = term.gather([(info.offset, info.extent)], torch.device("cpu"))
            merges[number] = Merge(product, Placement.of_box(info.offset, info.shape))
        return merges

    def _is_trained(self, name: str) -> bool:
        wholes = self.config.get("modules_to_save") or ()
        return name.endswith(".bias") or any(f"{module}." in name for module in wholes)

    def _add_head(self, frozen: Tensors, embedding: str, stock: torch.Tensor, prefix: str) -> None:
        """Adds the head that is tied to the embedding. Adapting or training either one unties them."""
        layers = {embedding.removesuffix(".weight"), HEAD.removesuffix(".weight")}
        tensor = frozen[embedding]
        if layers & self._layers.keys():
            # Shards at one address count as tied. A second mapping has another, and takes no memory.
            again = read_model(self.base_path, prefix)[embedding]
            tensor = again if tensor is stock else tensor.clone()
        frozen[HEAD] = tensor

    def _check_factors(self) -> None:
        paired = {b for _, b in self._layers.values()}
        for name in self.tensors:
            if re.search(r"\.lora_(B\.weight|embedding_B)$", name) and name not in paired:
                raise SpecError(f"{self._folder} has {name}, and not its A.")
        if not self._layers:
            raise SpecError(f"{self._folder} holds no LoRA factor, such as a lora_A.weight.")
        for a, b in self._layers.values():
            if b not in self.tensors:
                raise SpecError(f"{self._folder} has {a}, and not {b}.")

    def _scale(self, layer: str, frozen: Tensors) -> None:
        """Checks the layer against the base and the configuration, and notes its scaling."""
        config, module = self.config, layer.replace(".base_layer", "")
        weight = frozen.get(f"{module}.weight")
        # The file does not say which of a module's parameters a layer adapts, so each gets its scaling.
        parameters = [
            name
            for target in config.get("target_parameters") or ()
            if f".{(name := module + '.' + target.rpartition('.')[2])}".endswith(f".{target}")
            and (weight is None or name in frozen)
        ]
        names = parameters or [module]
        ranks, alphas = (
            self._look_up("r", "rank_pattern", names),
            self._look_up("lora_alpha", "alpha_pattern", names),
        )
        a, b = (list(self.tensors[name].shape) for name in self._layers[layer])
        fits = min(len(a), len(b)) >= 2 and (a[0] == b[1] or len(a) > 2)
        if not fits or not any(a[0] % rank == 0 if parameters else a[0] == rank for rank in ranks):
            raise SpecError(
                f"{self._folder / CONFIG} gives {layer} the rank {ranks[0]}, and its factors have the shapes "
                f"{a} and {b}."
            )
        sides = sorted((a[1], b[0]))
        if not parameters and (weight is None or (weight.ndim == 2 and sorted(weight.shape) != sides)):
            fault = (
                "has none. Do its names need a --prefix?"
                if weight is None
                else f"has the shape {list(weight.shape)}."
            )
            raise SpecError(
                f"the adapter is for a {layer}.weight of {sides[0]} by {sides[1]}, and the base {fault}"
            )
        for name, rank, alpha in zip(names, ranks, alphas, strict=True):
            self._scaling[name] = alpha / (math.sqrt(rank) if config["use_rslora"] else rank)

    def _look_up(self, usual: str, special: str, names: list[str]) -> list[float]:
        default, patterns = self.config[usual], list(self.config[special].items())
        values = look_up(default, patterns, names)
        # The first pattern that matches wins, and older PEFT sorted them. Shapes bear out only a rank.
        release = tuple(map(int, re.findall(r"[0-9]{1,6}", str(self.config.get("peft_version")))))
        if special == "alpha_pattern" and release < _KEEPS_ORDER and patterns == sorted(patterns):
            for name, value in zip(names, values, strict=True):
                if any(look_up(value, [pattern], [name]) != [value] for pattern in patterns):
                    raise SpecError(
                        f"in {self._folder / CONFIG}, several of alpha_pattern match {name}, and saving has "
                        "lost their order. Edit them so that only the one that it was trained with does."
                    )
        return values


def read_folder(folder: Path, base_path: Path | None, prefix: str) -> tuple[SavedAdapter | None, Tensors]:
    """An adapter and its base, or else a whole model."""
    if (folder / CONFIG).exists():
        saved = SavedAdapter(folder, base_path)
        return saved, saved.read_frozen(prefix)
    if base_path is not None:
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
    if config.get("init_lora_weights") == "mica":
        raise SpecError(f"{path} uses MiCA, which is not implemented.")
    for usual, special, least in ("r", "rank_pattern", 1), ("lora_alpha", "alpha_pattern", -1e100):
        patterns = config[special]
        values: list[Any] = [config[usual], *patterns.values()] if isinstance(patterns, dict) else [None]
        if not all(type(value) in (int, float) and least <= value < 1e100 for value in values):
            raise SpecError(f"{path} needs numbers in {usual} and {special}.")
        # Engines expect an integer where that is the value.
        config[usual], config[special] = tidy(values[0]), {key: tidy(each) for key, each in patterns.items()}
        try:
            look_up(0, patterns.items(), [])
        except re.error as error:
            raise SpecError(f"{path} has a pattern that is no regular expression: {error}.") from None
    for flag in "use_rslora", "use_dora", "fan_in_fan_out":
        if not isinstance(config[flag], bool):
            raise SpecError(f"{path} needs true or false in {flag}.")
    for key in "target_parameters", "modules_to_save":
        names = config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise SpecError(f"{path} needs a list of names in {key}.")
    return config
