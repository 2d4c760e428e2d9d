"""A PEFT adapter as `save_pretrained` leaves it, in place of a trainer's live layers."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.lora import adapter, renaming
from weightsync._rank.lora.active import KNOWN_OPTIONS
from weightsync._rank.lora.config import REWRITING_STARTS, look_up, tidy
from weightsync._rank.names.files import Files, LiveBox, LiveTensor
from weightsync._rank.sources.bnb import saved_formats
from weightsync._rank.sources.flat_slice import dense_strides
from weightsync._rank.sources.parts import Ints
from weightsync._rank.views import Views
from weightsync._safetensors.file import read_file
from weightsync._safetensors.folder import read_json
from weightsync.commands.checkpoint import Tensors, read_model
from weightsync.commands.frozen_weights import guess_ties, ties_of
from weightsync.commands.quantized import Quantized, as_floats, quantized_weights
from weightsync.commands.saved_merge import SavedLayer, SavedMerge, Unmergeable, slices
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
        self.modules = set(map(_module_of, self._layers))
        """Those that it adapts."""
        self._scaling: dict[str, float] = {}  # by the name of a live layer
        self._live: dict[str, LiveTensor] = {}  # the base, under the names that the adapter's file has
        self._inseparable: dict[str, str] = {}  # live tensors whose ties push cannot undo, each with a twin
        self._merge: SavedMerge | None = None
        self._quantized: dict[str, Quantized] = {}  # the base's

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
        self._quantized = quantized_weights(self.base_path, files)
        ties = self._follow(files)
        frozen = files | self._in_files(self._originals, files)
        others = {name: self.tensors.pop(name) for name in list(self.tensors) if ".lora_" not in name}
        trained = {name: others.pop(name) for name in list(others) if self._is_trained(name)}
        self.tensors |= self._in_files(trained, files)
        for name, saved in self._in_files(others, files | self.tensors).items():
            stock = files.get(ties.get(name, name))
            # An embedding is saved if it is adapted or was resized, or else because the user trained it.
            if stock is not None and saved.shape != stock.shape:
                frozen[name] = saved
            elif stock is not None and torch.equal(saved, stock.to(saved.dtype)):
                frozen[name] = stock if stock.dtype == saved.dtype else saved
            else:
                frozen[name] = self.tensors[name] = saved
        self._add_tied(frozen, ties, files, prefix)
        for name in frozen.keys() - files.keys():
            module = self._live[name].module if name in self._live else None
            self._live[name] = _whole(name, tuple(frozen[name].shape), module)
        for layer in self._layers:
            self._scale(layer)
        return frozen

    def describe(self, views: Views) -> bytes:
        config = self.config | {"inference_mode": True}
        return adapter.encode(config, self._scaling, own_base=False, starts=renaming.starts_of(views))

    def check_mergeable(self, frozen: Tensors) -> None:
        merge = SavedMerge(self._live, _as_floats(frozen), self._scaling)
        unused = {name: tensor for name, tensor in self.tensors.items() if ".lora_" in name}
        wrappers = defaultdict(list)
        try:
            if coded := self._files_of(self._adapted()) & self._quantized.keys():
                held = self._quantized[min(coded)].format.name
                raise Unmergeable(
                    f"adapts {min(coded)}, which is in {held}. Pass the unquantised model as --base"
                )
            for name in sorted(self._layers, key=len, reverse=True):  # So the innermost wrapper comes first.
                layer = self._take_layer(name, unused)
                if self._parameters_of(_module_of(name)):
                    wrappers[_module_of(name)].append(layer)
                else:
                    merge.add_module(name, layer, fan_in_fan_out=self.config["fan_in_fan_out"])
            for module, layers in wrappers.items():
                merge.add_parameters(self._parameters_of(module), layers)
            if tied := self._adapted() & self._inseparable.keys():
                twin = self._inseparable[min(tied)]
                raise Unmergeable(f"adapts {min(tied)}, which is tied to {twin}. Use lora.mode Adapter")
            if unused:
                raise Unmergeable(f"has {min(unused)}, which is no part of W + sBA. Merge it with PEFT first")
        except Unmergeable as fault:
            raise SpecError(f"push cannot merge {self._folder}, as it {fault}.") from None
        self._merge = merge

    def merge(self, views: Views) -> dict[int, Formula]:
        """Requires `check_mergeable`."""
        assert self._merge is not None
        return self._merge.formulas(views)

    def _follow(self, files: Tensors) -> dict[str, str]:
        """Finds the live tensors. Returns the names that the files leave out, each with its twin in them."""
        folder = self.base_path if self.base_path.is_dir() else self.base_path.parent
        known = Files(folder, _as_floats(as_floats(files, self._quantized, torch.bfloat16)), self.modules)
        self._live, task = known.live_tensors(), self.config.get("task_type")
        if known.model is None:
            return guess_ties(self.base_path, files, task)
        ties = {}
        for name, source in ties_of(known.model, self._live, task).items():
            shape, boxes, *_ = self._live[source]
            if len(boxes) == 1 and files[boxes[0].name].shape == shape and _is_dense(boxes[0]):
                ties[name] = boxes[0].name
                self._live[name] = _whole(name, shape, known.model.get_submodule(name.rpartition(".")[0]))
            else:
                self._inseparable[source] = name
        return ties

    def _adapted(self) -> set[str]:
        """The live names of the weights."""
        return {
            name for module in self.modules for name in self._parameters_of(module) or [f"{module}.weight"]
        }

    def _files_of(self, live: set[str]) -> set[str]:
        """The names of the files' tensors that hold these."""
        return {box.name for name in live & self._live.keys() for box in self._live[name].boxes}

    def _take_layer(self, name: str, unused: Tensors) -> SavedLayer:
        a, b = self._layers[name]
        magnitude = unused.pop(f"{name}.lora_magnitude_vector", None) if self.config["use_dora"] else None
        if self.config["use_dora"] and magnitude is None:
            raise Unmergeable(f"sets use_dora, and has no magnitudes for {name}. Save it again")
        bias = unused.pop(f"{name}.lora_B.bias", None)
        return SavedLayer(unused.pop(a), unused.pop(b), bias, magnitude, a.endswith("lora_embedding_A"))

    def _in_files(self, saved: Tensors, files: Tensors) -> Tensors:
        """Live tensors that take the place of the base's, as the base's files have those."""
        result: Tensors = {}
        for name, tensor in saved.items():
            live = self._live.get(name)
            if live is None or not live.boxes:
                result[name] = tensor
            elif live.shape != tensor.shape:  # It was resized.
                result[live.boxes[0].name] = tensor
                self._live[name] = _whole(live.boxes[0].name, tuple(tensor.shape), live.module)
            else:
                dense = tensor.contiguous()
                for file, offset, extent, start, strides in live.boxes:
                    view = dense.as_strided(extent, strides, int(dense.storage_offset()) + start)
                    if file not in files or extent == files[file].shape:
                        result[file] = view.contiguous()
                    else:
                        if file not in result:
                            result[file] = files[file].to(tensor.dtype, copy=True)
                        result[file][slices(offset, extent)] = view
        return result

    def _is_trained(self, name: str) -> bool:
        wholes = self.config.get("modules_to_save") or ()
        return name.endswith(".bias") or any(f"{module}." in name for module in wholes)

    def _add_tied(self, frozen: Tensors, ties: dict[str, str], files: Tensors, prefix: str) -> None:
        """Adds the tensors that the files leave out. Adapting or training one of two twins unties them."""
        adapted = self._adapted() | self._files_of(self._adapted())
        mappings: list[Tensors] = []
        uses: Counter[str] = Counter()
        for name, twin in ties.items():
            tensor = frozen[twin]
            if adapted.isdisjoint((name, twin)):
                frozen[name] = tensor
            elif tensor is not files[twin]:
                frozen[name] = tensor.clone()
            else:
                # Shards at one address count as tied. A second mapping has another, and takes no memory.
                if uses[twin] == len(mappings):
                    mappings.append(read_model(self.base_path, prefix))
                frozen[name] = mappings[uses[twin]][twin]
                uses[twin] += 1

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

    def _parameters_of(self, module: str) -> list[str]:
        """Those that target_parameters names, in the module's order if the base shows that."""
        names = dict.fromkeys(
            name
            for target in self.config.get("target_parameters") or ()
            if f".{(name := module + '.' + target.rpartition('.')[2])}".endswith(f".{target}")
        )
        known = [name for name in self._live if name in names] if names else []
        return known if known or f"{module}.weight" in self._live else list(names)

    def _scale(self, layer: str) -> None:
        """Checks the layer against the base and the configuration, and notes its scaling."""
        config, module = self.config, _module_of(layer)
        weight = self._live.get(f"{module}.weight")
        # The file does not say which of a module's parameters a layer adapts, so each gets its scaling.
        parameters = self._parameters_of(module)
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
        if not parameters and (weight is None or (len(weight.shape) == 2 and sorted(weight.shape) != sides)):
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


def _module_of(layer: str) -> str:
    return layer.replace(".base_layer", "")


def _as_floats(tensors: Tensors) -> Tensors:
    """With the form of its floats in the place of each bitsandbytes weight and its scales."""
    result = dict(tensors)
    for name, (form, scales) in saved_formats(tensors).items():
        result[name] = torch.empty(form.shape, dtype=form.dtype, device="meta")
        for scale in scales.values():
            del result[scale]
    return result


def _is_dense(box: LiveBox) -> bool:
    strides = zip(box.extent, box.strides, dense_strides(box.extent), strict=True)
    return all(size == 1 or own == dense for size, own, dense in strides)


def _whole(name: str, shape: Ints, module: torch.nn.Module | None) -> LiveTensor:
    return LiveTensor(shape, [LiveBox(name, (0,) * len(shape), shape, 0, dense_strides(shape))], module)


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
