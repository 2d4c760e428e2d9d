"""Hooks in vLLM's engine core, which holds the pause and the version stamp. Other backends pass through."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from weightsync import errors
from weightsync.frameworks import faults, patching
from weightsync.frameworks.vllm import BACKEND

# Names for collective_rpc. The workers answer the first, and the core the others.
STATE, HOLD, RECOVER = "weightsync_state", "weightsync_hold", "weightsync_recover"
_log = logging.getLogger("weightsync")


class _Pause:
    """A driver's pause, which the core ends by itself if the driver falls silent."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self.timer: threading.Timer | None = None
        self.lapsed = False

    def renew(self) -> None:
        self.end()
        # Only the core's own thread may act, so the timer sends itself there.
        timer = self.timer = threading.Timer(
            faults.PAUSE_SECONDS, lambda: self._core.input_queue.put_nowait((self, timer))
        )
        timer.daemon = True
        timer.start()

    def end(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = None

    def expire(self, timer: threading.Timer) -> None:
        if timer is not self.timer:
            return
        if self._core.is_scheduler_paused() and self._core.has_work():  # The pause waits for requests.
            self.renew()
            return
        self.end()
        self.lapsed = True
        try:
            if self._core.is_scheduler_paused():
                _recover(self._core)
                _log.warning("The driver fell silent in its pause. The weights are whole, so the pause ends.")
        except Exception as error:  # Raising would end the core.
            _log.error("The driver fell silent in its pause, which goes on: %s", error)


def attach(module: ModuleType) -> None:
    core = patching.need("vllm", module, "EngineCore")
    patching.wrap("vllm", patching.need("vllm", module, "EngineCoreProc"), "_handle_client_request", _handle)
    patching.wrap("vllm", core, "resume_scheduler", _resume)
    patching.wrap("vllm", core, "sleep", _sleep)
    patching.wrap("vllm", core, "wake_up", _wake_up)
    patching.wrap("vllm", core, "collective_rpc", _call)  # Last: without it, the workers refuse to be held.


def _pause_of(core: Any) -> _Pause | None:
    if getattr(getattr(core.vllm_config, "weight_transfer_config", None), "backend", None) != BACKEND:
        return None
    pause: _Pause = vars(core).setdefault("_weightsync_pause", _Pause(core))
    return pause


def _recover(core: Any) -> None:
    """Does what is left of the driver's steps, or raises."""
    state = core.model_executor.collective_rpc(STATE)[0]
    if not state["intact"]:
        raise errors.CheckError("the engine's weights are half-written or asleep.")
    if state["report"] and state["report"]["version"]:
        core.set_weight_version(str(state["report"]["version"]))
    if not core.reset_prefix_cache(reset_running_requests=True):
        raise errors.Unavailable("the engine could not empty its prefix cache.")
    core.wake_up(["scheduling"])


def _handle(handle: Callable[..., Any], core: Any, kind: Any, request: Any) -> Any:
    return kind.expire(request) if isinstance(kind, _Pause) else handle(core, kind, request)


def _call(call: Callable[..., Any], core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if (pause := _pause_of(core)) is None:
        return call(core, method, *args, **kwargs)
    if method == HOLD:
        pause.lapsed = False
        pause.renew()
        return []
    if method == RECOVER:
        pause.end()
        _recover(core)
        return []
    if method == "update_weights" and pause.lapsed:
        pause.lapsed = False
        if not core.is_scheduler_paused():
            raise RuntimeError(faults.describe(faults.LAPSED))
    try:
        return call(core, method, *args, **kwargs)
    finally:
        if pause.timer is not None:
            pause.renew()


def _resume(resume: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    if pause := _pause_of(core):
        pause.end()
    return resume(core, *args, **kwargs)


def _sleep(sleep: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM pauses before it sleeps. After a refusal every worker still has its memory, so that is undone."""
    if _pause_of(core) is None or core.is_scheduler_paused():
        return sleep(core, *args, **kwargs)

    def undo(error: BaseException | None) -> None:
        if error is not None and faults.named_in(str(error)):
            core.resume_scheduler()

    try:
        result = sleep(core, *args, **kwargs)
    except Exception as error:
        undo(error)
        raise
    if isinstance(result, Future):
        result.add_done_callback(lambda done: undo(done.exception()))
    return result


def _wake_up(wake_up: Callable[..., Any], core: Any, tags: list[str] | None = None, **kwargs: Any) -> Any:
    result = wake_up(core, tags, **kwargs)
    if (pause := _pause_of(core)) and tags == ["scheduling"]:
        pause.end()
    elif pause and (version := core.model_executor.collective_rpc(STATE)[0]["restored"]):
        core.set_weight_version(str(version))
    return result
