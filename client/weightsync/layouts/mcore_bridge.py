"""Megatron-Bridge as a converter."""

import contextlib
import importlib
import importlib.util
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from weightsync.errors import LayoutError
from weightsync.frameworks import releases
from weightsync.layouts.converter.learn import Checkpoint
from weightsync.layouts.mcore_options import unexpected


def is_installed() -> bool:
    return importlib.util.find_spec("megatron.bridge") is not None


def is_bridge(converter: object) -> bool:
    return any(cls.__name__ == "AutoBridge" for cls in type(converter).__mro__)


def _open(config: Any) -> Any:
    return importlib.import_module("megatron.bridge").AutoBridge.from_hf_config(config)


def find(config: Any) -> Any:
    """The bridge for a checkpoint's configuration, or None if it has no architecture that Bridge knows."""
    try:
        return _open(config)
    except Exception:  # It may not import either, as without Transformer Engine.
        return None


def advice(config: Any) -> str:
    """For a model that needs a converter, and was given none."""
    own = "the function that loads the checkpoint into this model as `converter`"
    if not is_installed():
        return f"Install Megatron-Bridge, or pass {own}."
    try:
        _open(config)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        return f"Megatron-Bridge cannot place it either ({type(error).__name__}: {summary}). Pass {own}."
    return f"Pass its AutoBridge or {own}, and the checkpoint's folder as `checkpoint`."


def refuse_adapters(chunks: Sequence[Any]) -> None:
    """Bridge's converter passes over them, so the engines would get only the frozen weights."""
    for name, module in (each for chunk in chunks for each in chunk.named_modules()):
        if any(cls.__module__.startswith("megatron.bridge.peft.") for cls in type(module).__mro__):
            raise LayoutError(
                f"{name} is a {type(module).__name__}, and Megatron's adapters are not mapped. Train the "
                "full weights, or export the adapter in PEFT's format and send it with `weightsync push`."
            )


def check_options(bridge: Any, options: Any, config: Any) -> None:
    """A model that another program built must mean by its weights what Bridge's own would."""
    provider = bridge.to_megatron_provider(load_weights=False)
    # It derives some options from others, and then asks for kernels that this model may do without.
    with contextlib.suppress(Exception):
        provider.finalize()
    if option := unexpected(options, config, provider):
        raise LayoutError(
            f"Megatron's {option} is not what Megatron-Bridge sets for this checkpoint, and may change "
            "what the weights mean. Pass the bridge or the function that loads the checkpoint as `converter`."
        )


class BridgeConverter:
    """Bridge's own loader would also recompute the caches that modules keep of their weights."""

    def __init__(self, bridge: Any) -> None:
        releases.check("megatron-bridge")
        self._bridge = bridge._model_bridge
        self._config = getattr(bridge.hf_pretrained, "config", bridge.hf_pretrained)
        self._tasks: list[Any] | None = None

    def __call__(self, checkpoint: Checkpoint, chunks: Sequence[Any]) -> None:
        states = importlib.import_module("megatron.bridge.models.hf_pretrained.state")
        state = states.StateDict(states.DictStateSource(checkpoint))
        pretrained = SimpleNamespace(config=self._config, state=state, model_name_or_path="")
        if self._tasks is None:
            self._tasks = self._bridge.build_conversion_tasks(pretrained, list(chunks))
        for task in self._tasks:
            for converted in self._bridge.stream_weights_hf_to_megatron(pretrained, list(chunks), [task]):
                if converted.weight.shape != task.param_weight.shape:
                    raise LayoutError(
                        f"Megatron-Bridge makes {task.global_param_name} {tuple(converted.weight.shape)}, "
                        f"and the model has it as {tuple(task.param_weight.shape)}. Give the model's own "
                        "checkpoint."
                    )
                task.param_weight.copy_(converted.weight)
