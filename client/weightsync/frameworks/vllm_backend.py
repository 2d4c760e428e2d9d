"""vLLM's weight-transfer backend `weightsync`. Only a worker that was asked for it imports this."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.v1.worker.worker_base import WorkerBase

from weightsync import errors, layouts
from weightsync._rank.loader import Load, Weights
from weightsync._rank.lora.scales import block_of
from weightsync.frameworks import drafts, faults, patching, releases, vllm_core
from weightsync.frameworks.adapter_folder import MERGE, Adapter
from weightsync.frameworks.models import Model
from weightsync.frameworks.receiver import Host, Receiver, Settings, gather_over
from weightsync.frameworks.vllm_reload import reload_model

_TAGS = frozenset({"weights", "kv_cache"})
_TRIAL_ADAPTER = 2**31 - 2  # a number that the server will not reach


@dataclasses.dataclass
class UpdateInfo:
    min_version: int | None = None


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """It is made straight after the model is loaded, before any graph is captured or memory discarded."""

    init_info_cls = Settings
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        releases.check("vllm")
        super().__init__(*args, **kwargs)
        config = patching.need("vllm", self, "vllm_config")
        _attach_to_workers()
        # The expert group spans the data-parallel ranks, which for a dense model are replicas of their own.
        inner = parallel_state.get_ep_group() if config.model_config.is_moe else parallel_state.get_tp_group()
        rank, gather = gather_over(inner.cpu_group, parallel_state.get_pp_group().cpu_group)
        model = Model(
            layouts.vllm(self.model, config, gather=gather), *self._loaders(self.model, self.model_config)
        )
        self._host = Host(model, config.model_config.dtype, rank, gather, self._save_adapter)
        self.receiver = Receiver(self._host)
        self.worker: Any = None
        self._drafts_found = False
        self.sleeping: frozenset[str] = frozenset()
        self.restoring = False
        groups = parallel_state.get_tp_group(), parallel_state.get_pcp_group(), parallel_state.get_pp_group()
        self._place, self._gather_workers = gather_over(*(group.cpu_group for group in groups))
        self._each_answers = config.parallel_config.distributed_executor_backend == "external_launcher"

    def together(self, work: Callable[[], object]) -> bool:
        """Whether it succeeded on all the executor's workers. If not, one of them raises.

        The executor reads their replies in order, and stops at the first failure. It would take any later
        reply for that of the next call, so only the last worker may fail.
        """
        cause = None
        try:
            work()
        except Exception as error:
            cause = error
        # vLLM passes on a worker's message, and not its type.
        messages = self._gather_workers(cause and faults.describe(cause))
        failure = faults.root_cause(messages)
        if failure and (self._each_answers or self._place == len(messages) - 1):
            raise RuntimeError(failure) from cause
        return not failure

    def init_transfer_engine(self, init_info: Settings) -> None:
        self.together(lambda: self.receiver.join(init_info))

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.together(lambda: self.receiver.update(update_info.min_version))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self.receiver.close()

    def find_drafts(self) -> None:
        """Every worker calls it before it first generates."""
        config, gather = self.vllm_config, self._host.gather
        if self._drafts_found or not config.speculative_config:
            return
        self._drafts_found = True
        if not any(gather((draft := self.worker.get_draft_model()) is not None)):
            return
        draft, own = drafts.Absent() if draft is None else draft, config.speculative_config.draft_model_config
        self._host.unsaved = [draft]
        self._host.drafts = drafts.find(
            lambda: layouts.vllm(draft, config, gather=gather, target=self.model),
            *self._loaders(draft, own),
            separate=own.model != config.model_config.model,
        )

    def _save_adapter(self, adapter: Adapter, folder: Path) -> None:
        """Also tries the adapter, as one that fails to load for a request would end the engine."""
        if not self.vllm_config.lora_config:
            raise errors.SpecError("vLLM cannot serve an adapter. Start it with --enable-lora.")
        adapter.save(folder, self._host.rank)
        try:
            self.worker.add_lora(LoRARequest("weightsync", _TRIAL_ADAPTER, str(folder)))
            self._check_applied(self.worker.model_runner.lora_manager._adapter_manager)
        except ValueError as error:
            raise errors.LayoutError(f"vLLM refuses the adapter: {error}") from error
        finally:
            _forget_adapters(self.worker)

    def _check_applied(self, manager: Any) -> None:
        """vLLM passes over the factors of a layer that it has not wrapped, or does not have."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for name in manager.get_adapter(_TRIAL_ADAPTER).loras:
            if block_of(name) not in modules:
                raise errors.LayoutError(
                    f"vLLM's model has no {block_of(name)}, so it would not apply the adapter to {name}. "
                    f"Train the model that it serves, with any tower. Otherwise: {MERGE}"
                )
            here = modules.get(name, modules.get(name.rpartition(".")[0]))
            wrapped = name in manager.modules or name.removesuffix(".base_layer") in manager.modules
            if here is not None and not isinstance(here, PPMissingLayer) and not wrapped:
                raise errors.LayoutError(
                    f"vLLM would not apply the adapter to {name}. Leave out --lora-target-modules, or add "
                    f"--enable-tower-connector-lora for a tower. Otherwise: {MERGE}"
                )

    def _loaders(self, model: Any, model_config: Any) -> tuple[Load, Load]:
        reload = functools.partial(reload_model, model, model_config, self.vllm_config, self.device)
        return functools.partial(_load, model), reload


def _load(model: Any, weights: Weights) -> None:
    with torch.inference_mode():
        model.load_weights(weights)


def _workers(cls: type[object]) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _workers(subclass)


def _attach_to_workers() -> None:
    """A backend is not told of its worker, its draft model or its sleep."""
    for name, hook in _HOOKS.items():
        owners = [cls for cls in _workers(WorkerBase) if name in vars(cls)]
        if not owners:
            raise releases.unfit("vllm", f"no worker has {name}")
        for owner in owners:
            patching.wrap("vllm", owner, name, hook)
    setattr(WorkerBase, vllm_core.STATE, _state)
    setattr(WorkerBase, vllm_core.HOLD, _unheld)
    setattr(WorkerBase, vllm_core.RECOVER, _unheld)


def _backend(worker: Any) -> Backend | None:
    if not isinstance(engine := getattr(worker, "weight_transfer_engine", None), Backend):
        return None
    engine.worker = worker
    return engine


def _warm_up(warm_up: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    if backend := _backend(worker):
        backend.find_drafts()
    return warm_up(worker, *args, **kwargs)


def _start(start: Callable[..., Any], worker: Any) -> Any:
    """An update that failed on another worker, or whose driver was cut short, has left nothing to finish."""
    if _backend(worker):
        worker._weight_update_active = False
    return start(worker)


def _sleep(sleep: Callable[..., Any], worker: Any, level: int = 1, **options: Any) -> Any:
    if (backend := _backend(worker)) is None:
        return sleep(worker, level, **options)
    ready = False
    try:
        ready = backend.together(lambda: backend.receiver.sleep(discard=level == 2))
    finally:
        if not ready:  # Every rank keeps its memory.
            backend.receiver.wake(weights="weights" not in backend.sleeping, generating=False)
    if not ready:
        return None
    backend.sleeping = _TAGS
    return sleep(worker, level, **options)


def _wake_up(wake_up: Callable[..., Any], worker: Any, tags: list[str] | None = None, **options: Any) -> Any:
    if (backend := _backend(worker)) is None:
        return wake_up(worker, tags, **options)
    # After a restore has failed, the executor asks again for memory that is already mapped.
    result = None if backend.restoring else wake_up(worker, tags, **options)
    backend.sleeping -= set(tags or _TAGS)
    backend.restoring = not backend.sleeping

    def restore() -> None:
        if backend.receiver.wake(weights="weights" not in backend.sleeping, generating=not backend.sleeping):
            _forget_adapters(worker)  # Their slots were discarded too.
            # What a draft derives from the model. vLLM 0.35 calls it at the end of any other update.
            getattr(worker.model_runner, "on_target_weights_replaced", lambda: None)()

    if backend.together(restore):
        backend.restoring = False
    return result


def _reload_weights(reload_weights: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's own way back from a sleep that discarded the weights."""
    result = reload_weights(worker, *args, **kwargs)
    if backend := _backend(worker):
        backend.receiver.lost = False
    return result


def _state(worker: Any) -> dict[str, Any]:
    """Gives a driver the worker's state, as vLLM's own weight-transfer calls return nothing."""
    return backend.receiver.state() if (backend := _backend(worker)) else {}


def _unheld(worker: Any) -> None:
    def refuse() -> None:
        raise releases.unfit("vllm", "the hooks on its engine core are not attached")

    if backend := _backend(worker):
        backend.together(refuse)


def _forget_adapters(worker: Any) -> None:
    """Unloads adapters, so requests load them anew. vLLM 0.32 does so after an update; 0.35 does not."""
    for number in worker.list_loras() if worker.vllm_config.lora_config else ():
        worker.remove_lora(number)


_HOOKS: dict[str, Callable[..., Any]] = {
    "compile_or_warm_up_model": _warm_up,
    "sleep": _sleep,
    "wake_up": _wake_up,
    "start_weight_update": _start,
    "reload_weights": _reload_weights,
}
