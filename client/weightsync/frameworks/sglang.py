"""SGLang's plug-in. It does nothing until a request names the load format `weightsync`."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import torch

from weightsync import errors, layouts
from weightsync.frameworks import releases
from weightsync.frameworks.receiver import Host, Receiver, Settings, gather_over
from weightsync.loader import Weights

LOAD_FORMAT = "weightsync"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


class _Rank:
    """A scheduler is a process of its own, so there is one of these."""

    receiver: Receiver | None = None
    disturbed = False  # The weights have been released, and may no longer be the checkpoint's.


def register() -> None:
    registry = importlib.import_module("sglang.srt.plugins.hook_registry")
    for method, hook in _HOOKS.items():
        registry.HookRegistry.register(f"{_MANAGER}.{method}", hook, registry.HookType.AROUND)


def _check_hooks() -> None:
    """SGLang only logs a hook that it could not attach."""
    attached = importlib.import_module("sglang.srt.plugins.hook_registry").HookRegistry._patched
    for method in _HOOKS:
        if f"{_MANAGER}.{method}" not in attached:
            raise releases.unfit("sglang", f"the hook on {method} is not attached")


def _make_receiver(manager: Any) -> Receiver:
    releases.check("sglang")
    _check_hooks()
    runner = manager.tp_worker.model_runner
    model, updater = runner.model, runner.weight_updater
    if importlib.import_module("sglang.srt.runtime_context").get_parallel().pp_size > 1:
        raise errors.SpecError(
            "SGLang gives a request to its pipeline stages in turn. Start it with --pp-size 1."
        )
    # With no tensors, this only runs SGLang's own checks of whether the model can be updated.
    possible, why = updater.update_weights_from_tensor([], "direct")
    if not possible:
        raise errors.SpecError(why)

    def load(weights: Weights) -> None:
        with torch.no_grad():
            model.load_weights(weights)

    def reload(weights: Weights) -> None:
        updater.begin_weight_update()
        try:
            load(weights)
        finally:
            updater.end_weight_update(run_post_load=False)

    rank, gather = gather_over(manager.tp_cpu_group)
    loaded = not _Rank.disturbed and "dummy" not in str(runner.load_config.load_format).lower()
    layout = layouts.sglang(model, runner.model_config, loaded=loaded, gather=gather)
    refresh = getattr(model, "post_load_weights", None)
    receiver = Receiver(Host(layout, runner.model_config.dtype, rank, gather, load, reload, refresh))
    if "weights" in manager.offload_tags:
        receiver.sleep(discard=False)
    return receiver


def _serve(manager: Any, request: Any) -> dict[str, Any]:
    order = json.loads(request.serialized_named_tensors[0])
    receiver = _Rank.receiver = _Rank.receiver or _make_receiver(manager)
    if "join" in order:
        receiver.join(Settings(**order["join"]))
        return {}
    return receiver.update(order["min_version"])


def _update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if request.load_format != LOAD_FORMAT:
        return original(manager, request)
    try:
        outcome = _serve(manager, request)
    except Exception as error:  # It would end the scheduler.
        outcome = {"error": f"{type(error).__name__}: {error}"}
    outcomes = gather_over(manager.tp_cpu_group)[1](outcome)
    failures = [outcome["error"] for outcome in outcomes if "error" in outcome]
    reply = importlib.import_module("sglang.srt.managers.io_struct").UpdateWeightsFromTensorReqOutput
    return reply(
        success=not failures, message=failures[0] if failures else json.dumps({LOAD_FORMAT: outcomes})
    )


def _release(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if not request.tags or "weights" in request.tags:
        _Rank.disturbed = True
        if _Rank.receiver is not None:
            features = importlib.import_module("sglang.srt.runtime_context").get_exec().features
            _Rank.receiver.sleep(discard=not features.enable_weights_cpu_backup)
    return original(manager, request)


def _resume(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    result = original(manager, request)
    if _Rank.receiver is not None:
        _Rank.receiver.wake(
            weights="weights" not in manager.offload_tags, generating=not manager.offload_tags
        )
    return result


_HOOKS = {
    "update_weights_from_tensor": _update,
    "release_memory_occupation": _release,
    "resume_memory_occupation": _resume,
}
