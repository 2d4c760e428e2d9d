"""Hooks in SGLang's loaders. They record each model as it was loaded, as its layout is made much later."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from weightsync import layouts

_LOADER = "sglang.srt.model_loader.loader"
_NO_SCALE = -1.0  # What SGLang finds if a checkpoint has none.
_log = logging.getLogger("weightsync")


class _Load:
    first = False  # whether a runner is making its model. A later load finds it finalised already.
    dummy: contextlib.ExitStack | None = None  # lasts until the dummy loader returns


def _record(model: Any, until: contextlib.ExitStack) -> None:
    """Everyone who has the package installed runs this, so only those who sync may fail."""
    try:
        until.enter_context(layouts.recording(model))
    except Exception:
        _log.exception("The model could not be recorded before SGLang finalises it.")


def _load_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _Load.first = True
    try:
        return original(*args, **kwargs)
    finally:
        _Load.first = False


def _postprocess(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if _Load.first:
            _record(model, stack)
        return original(model, *args, **kwargs)


def _load_dummy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """That loader finalises the modules by itself, straight after `post_load_weights`."""
    try:
        with contextlib.ExitStack() as _Load.dummy:
            return original(*args, **kwargs)
    finally:
        _Load.dummy = None


def _post_load(original: Callable[..., Any], model: Any) -> None:
    original(model)
    if _Load.dummy is None:
        return
    # It has drawn the KV cache's scales at random. No update has any, and a CUDA graph would keep them.
    for key, parameter in model.named_parameters():
        if key.endswith((".k_scale", ".v_scale")) and getattr(parameter, "_skip_weight_check", False):
            parameter.data.fill_(_NO_SCALE)
    _record(model, _Load.dummy)


HOOKS: dict[str, Callable[..., Any]] = {
    "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _load_model,
    f"{_LOADER}.DefaultModelLoader.postprocess_weights": _postprocess,
    f"{_LOADER}.DummyModelLoader.load_model": _load_dummy,
    f"{_LOADER}.post_load_weights": _post_load,
}
