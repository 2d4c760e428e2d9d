"""SGLang's plug-in. Until a request names the load format `weightsync`, it acts only as the model loads."""

import functools
import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from weightsync import errors, layouts
from weightsync._rank.loader import Load, Weights
from weightsync.frameworks import drafts, faults, releases, sglang_front, sglang_loading
from weightsync.frameworks.adapter_folder import MERGE, Adapter
from weightsync.frameworks.models import Model
from weightsync.frameworks.receiver import Host, Receiver, Settings, gather_over
from weightsync.frameworks.sglang_front import NAME, messages
from weightsync.layouts import sglang_engine
from weightsync.layouts.discovery import EngineLayout

_MANAGERS = "sglang.srt.managers"
_UPDATER = f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_TAGS = "kv_cache", "weights", "cuda_graph"
_ADAPTABLE = re.compile(r"(?!.*(vision|visual|audio)).*(layers\.\d+\..*|embed_tokens|lm_head)")


class _Rank:
    """A scheduler is a process of its own, so there is one of these."""

    receiver: Receiver | None = None
    released = False  # whether the weights were released before there was a receiver
    halted = False  # whether a failed wake has paused the scheduler
    failure: str | None = None  # of the last release or resume


def register() -> None:
    registry = importlib.import_module("sglang.srt.plugins.hook_registry")
    for target, hook in _HOOKS.items():
        registry.HookRegistry.register(target, hook, registry.HookType.AROUND)


def _context() -> Any:
    return importlib.import_module("sglang.srt.runtime_context")


def _unfit() -> str | None:
    """SGLang only logs a hook that it could not attach."""
    attached = importlib.import_module("sglang.srt.plugins.hook_registry").HookRegistry._patched
    missing = next((target for target in _HOOKS if target not in attached), None)
    return missing and str(releases.unfit("sglang", f"the hook on {missing} is not attached"))


def _make_receiver(manager: Any) -> Receiver:
    releases.check("sglang")
    runner = manager.tp_worker.model_runner
    if _context().get_parallel().pp_size > 1:
        raise errors.SpecError(
            "SGLang gives a request to its pipeline stages in turn. Start it with --pp-size 1."
        )
    # With no tensors, this only runs SGLang's own checks of whether the model can be updated.
    possible, why = runner.weight_updater.update_weights_from_tensor([], "direct")
    if not possible:
        raise errors.SpecError(why)

    def save_adapter(adapter: Adapter, folder: Path) -> None:
        if other := next((layer for layer in adapter.layers if not _ADAPTABLE.fullmatch(layer)), None):
            raise errors.LayoutError(f"SGLang adapts only the language model, and not {other}. {MERGE}")
        # Packed codes have their weight's rows.
        frozen = {name.removesuffix("_packed"): meta for name, meta in main.layout.checkpoint.items()}
        adapter = adapter.uniform(frozen)
        _check_room(runner, adapter)
        adapter.save(folder, rank)

    features = _context().get_exec().features
    rank, gather = gather_over(manager.tp_cpu_group)
    asleep = "weights" in manager.offload_tags
    discarded = _Rank.released and not features.enable_weights_cpu_backup

    def layout(of: Any, *, discarded: bool, target: Any = None) -> EngineLayout:
        loaded = not discarded and "dummy" not in str(of.load_config.load_format).lower()
        return layouts.sglang(
            of.model, of.model_config, loaded=loaded, asleep=asleep, gather=gather, target=target
        )

    main = Model(layout(runner, discarded=discarded), *_loaders(runner))
    host = Host(main, runner.model_config.dtype, rank, gather, save_adapter)
    backed_up = features.enable_weights_cpu_backup or features.enable_draft_weights_cpu_backup
    for _, draft in manager.draft_worker.weight_update_runners() if manager.draft_worker else ():
        host.unsaved += [] if backed_up else [draft.model]
        host.drafts += drafts.find(
            functools.partial(layout, draft, discarded=_Rank.released and not backed_up, target=runner.model),
            *_loaders(draft),
            separate=draft.model_config.model_path != runner.model_config.model_path,
        )
    return Receiver(host, asleep=asleep, lost=discarded and bool(manager.offload_tags))


def _loaders(runner: Any) -> tuple[Load, Load]:
    def load(weights: Weights) -> None:
        with torch.no_grad():
            sglang_engine.load_weights(runner.model, weights)

    def reload(weights: Weights) -> None:
        if not sglang_engine.can_reload(runner.model, runner.model_config):
            raise errors.LayoutError(f"{sglang_engine.NO_RELOAD} Its log says why it would have to.")
        runner.weight_updater.begin_weight_update()
        try:
            load(weights)
        finally:
            runner.weight_updater.end_weight_update(run_post_load=False)

    return load, reload


def _check_room(runner: Any, adapter: Adapter) -> None:
    if getattr(runner, "lora_manager", None) is None:
        raise errors.SpecError("SGLang cannot serve an adapter. Start it with --enable-lora.")
    config = importlib.import_module("sglang.srt.lora.lora_config").LoRAConfig.from_dict(adapter.config)
    if not runner.lora_manager.memory_pool.can_support(config):
        raise errors.LayoutError(
            f"SGLang has no room for an adapter of rank {config.r} on {', '.join(config.target_modules)}. "
            "Start it with a --max-lora-rank and --lora-target-modules that cover it."
        )


def _together(manager: Any, work: Callable[[], Any]) -> tuple[list[Any], str | None]:
    """Each rank's result, and the failure of any. An exception would end the scheduler."""
    result = failure = None
    try:
        result = work()
    except Exception as error:
        failure = faults.describe(error)
    results, failures = zip(*gather_over(manager.tp_cpu_group)[1]((result, failure)), strict=True)
    return list(results), faults.root_cause(failures)


def _forget_embeddings() -> None:
    """Clears the cached embeddings of images and sound, which SGLang's own flush keeps."""
    if (cache := importlib.import_module(f"{_MANAGERS}.mm_schedule").embedding_cache) is not None:
        cache.clear()


def _serve(manager: Any, request: Any) -> dict[str, Any]:
    order = json.loads(request.serialized_named_tensors[0])
    receiver = _Rank.receiver = _Rank.receiver or _make_receiver(manager)
    if "join" in order:
        receiver.join(Settings(**order["join"]))
        return {}
    _forget_embeddings()
    receiver.update(order["min_version"])
    _Rank.halted = False  # The driver resumes it, after its flush.
    return receiver.state()


def _update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if request.load_format != NAME:
        return original(manager, request)
    states, failure = _together(manager, lambda: _serve(manager, request))
    return messages().UpdateWeightsFromTensorReqOutput(
        success=not failure, message=failure or json.dumps({NAME: states})
    )


def _release(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    weights = not request.tags or "weights" in request.tags
    if (receiver := _Rank.receiver) is None:
        _Rank.released |= weights
        return original(manager, request)

    def prepare() -> None:
        if not manager.is_fully_idle(ignore_waiting=manager.scheduler._engine_paused):
            raise errors.SpecError("SGLang releases memory only when it is idle. End its requests first.")
        if weights and "weights" not in manager.offload_tags:
            receiver.sleep(discard=not _context().get_exec().features.enable_weights_cpu_backup)

    receiver.restored = 0
    _, _Rank.failure = _together(manager, prepare)
    request.tags = [tag for tag in request.tags or _TAGS if tag not in manager.offload_tags]
    if _Rank.failure:  # Every rank keeps its memory.
        receiver.wake(weights="weights" not in manager.offload_tags, generating=False)
    elif request.tags:
        return original(manager, request)
    return messages().ReleaseMemoryOccupationReqOutput()


def _resume(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if (receiver := _Rank.receiver) is None:
        return original(manager, request)
    # After a failure the caller asks again for memory that is already mapped.
    request.tags = [tag for tag in request.tags or _TAGS if tag in manager.offload_tags]
    result = original(manager, request) if request.tags else messages().ResumeMemoryOccupationReqOutput()

    def restore() -> None:
        if receiver.wake(weights="weights" not in manager.offload_tags, generating=not manager.offload_tags):
            _forget_embeddings()
            manager.flush_cache()
            if _Rank.halted:
                manager.scheduler.continue_generation(messages().ContinueGenerationReqInput())
            _Rank.halted = False

    _, _Rank.failure = _together(manager, restore)
    if _Rank.failure and not manager.scheduler._engine_paused:
        manager.scheduler.pause_generation(messages().PauseGenerationReqInput(mode="retract"))
        _Rank.halted = True
    return result


def _add_state(original: Callable[..., Any], *args: Any) -> Any:
    """Adds the plug-in's state to a reply that every release gives, so a driver can detect it."""
    reply, state = original(*args), _Rank.receiver.state() if _Rank.receiver else {}
    reply.internal_state[NAME] = state | {"unfit": _unfit(), "failure": _Rank.failure}
    return reply


_HOOKS: dict[str, Callable[..., Any]] = {
    f"{_UPDATER}.update_weights_from_tensor": _update,
    f"{_UPDATER}.release_memory_occupation": _release,
    f"{_UPDATER}.resume_memory_occupation": _resume,
    f"{_MANAGERS}.scheduler.Scheduler.get_internal_state": _add_state,
    **sglang_loading.HOOKS,
    **{
        f"{_MANAGERS}.tokenizer_manager.TokenizerManager.{name}": hook
        for name, hook in sglang_front.HOOKS.items()
    },
}
