"""Hooks in SGLang's tokenizer manager, which answers the caller and holds the pause and the version stamp."""

import asyncio
import importlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from weightsync.frameworks import faults

NAME = "weightsync"
"""The load format of an order, the id of a driver's pause, and the key in a scheduler's internal state."""

_Method = Callable[..., Awaitable[Any]]
_log = logging.getLogger("weightsync")


class _Pause:
    """A driver's pause, which the server ends by itself if the driver falls silent."""

    watcher: "asyncio.Task[None] | None" = None
    heard = 0.0
    orders = 0  # under way
    lapsed = False
    driven = False  # whether any order has come
    ending = asyncio.Lock()


def messages() -> Any:
    return importlib.import_module("sglang.srt.managers.io_struct")


async def _state(manager: Any) -> dict[str, Any]:
    state: dict[str, Any] = (await manager.get_internal_state())[0].get(NAME, {})
    return state


async def _serve_version(manager: Any, state: dict[str, Any]) -> None:
    """What a driver does after an update: loads the adapter again, and stamps the version."""
    if not state["report"] or not state["report"]["version"]:
        return
    adapters = manager.lora_registry.get_all_adapters() if state["adapter"] else {}
    for name in (name for name, adapter in adapters.items() if adapter.lora_path == state["adapter"]):
        await manager.unload_lora_adapter(messages().UnloadLoRAAdapterReqInput(lora_name=name))
        load = messages().LoadLoRAAdapterReqInput(lora_name=name, lora_path=state["adapter"])
        if not (result := await manager.load_lora_adapter(load)).success:
            raise RuntimeError(result.error_message)
    stamp = messages().UpdateWeightVersionReqInput(new_version=str(state["report"]["version"]))
    await manager.update_weight_version(stamp)


async def _watch(manager: Any) -> None:
    def silent() -> bool:
        busy = _Pause.orders or manager.lora_update_lock.locked()
        if busy:
            _Pause.heard = time.monotonic()
        mine = _Pause.watcher is asyncio.current_task()
        return mine and time.monotonic() > _Pause.heard + faults.PAUSE_SECONDS

    while _Pause.watcher is asyncio.current_task():
        await asyncio.sleep(1)
        async with _Pause.ending:
            if not (silent() and (state := await _state(manager)).get("intact") and silent()):
                continue
            _Pause.lapsed = True
            try:
                await _serve_version(manager, state)
                if not (await manager.flush_cache()).success:
                    raise RuntimeError("the engine could not empty its prefix cache.")
                await manager.continue_generation(messages().ContinueGenerationReqInput())
                _log.warning("The driver fell silent in its pause. The weights are whole, so the pause ends.")
            except Exception as error:
                _log.error("The driver fell silent in its pause, which goes on: %s", error)
            _Pause.watcher = None


async def _pause(pause: _Method, manager: Any, obj: Any) -> Any:
    async with _Pause.ending:
        _Pause.watcher, _Pause.lapsed = None, False
    result = await pause(manager, obj)
    if getattr(obj, "rid", None) == NAME:
        _Pause.heard, _Pause.watcher = time.monotonic(), asyncio.create_task(_watch(manager))
    return result


async def _continue(resume: _Method, manager: Any, *args: Any, **kwargs: Any) -> Any:
    _Pause.watcher = None
    return await resume(manager, *args, **kwargs)


async def _update(update: _Method, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    _Pause.driven |= obj.load_format == NAME
    if obj.load_format == NAME and _Pause.lapsed:
        _Pause.lapsed = False
        if getattr(obj, "rid", None) == NAME:  # The driver relies on the pause.
            return False, faults.describe(faults.LAPSED)
    _Pause.orders += 1
    try:
        return await update(manager, obj, *args, **kwargs)
    finally:
        _Pause.orders, _Pause.heard = _Pause.orders - 1, time.monotonic()


async def _move_memory(move: _Method, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """The scheduler's own reply has no room for an error."""
    result = await move(manager, *args, **kwargs)
    state = await _state(manager) if _Pause.driven else {}
    if state.get("failure"):
        raise RuntimeError(state["failure"])
    if state.get("restored"):
        await _serve_version(manager, state)
    return result


HOOKS: dict[str, _Method] = {
    "pause_generation": _pause,
    "continue_generation": _continue,
    "update_weights_from_tensor": _update,
    "release_memory_occupation": _move_memory,
    "resume_memory_occupation": _move_memory,
}
