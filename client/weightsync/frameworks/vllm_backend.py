"""vLLM's weight-transfer backend `weightsync`. Only a worker that was asked for it imports this."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import reload
from vllm.v1.worker.worker_base import WorkerBase

from weightsync import errors, layouts
from weightsync.frameworks import hooks, releases
from weightsync.frameworks.receiver import Host, Receiver, Settings, gather_over
from weightsync.loader import Weights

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
        config = hooks.need("vllm", self, "vllm_config")
        _attach_to_workers()
        # The expert group spans the data-parallel ranks, which for a dense model are replicas of their own.
        inner = parallel_state.get_ep_group() if config.model_config.is_moe else parallel_state.get_tp_group()
        rank, gather = gather_over(inner.cpu_group, parallel_state.get_pp_group().cpu_group)
        layout = layouts.vllm(self.model, config, gather=gather)
        self.receiver = Receiver(
            Host(layout, config.model_config.dtype, rank, gather, self._load, self._reload)
        )
        self.outcome: dict[str, Any] = {}
        self.sleeping: frozenset[str] = frozenset()
        self.restoring = False
        groups = parallel_state.get_tp_group(), parallel_state.get_pcp_group(), parallel_state.get_pp_group()
        self._worker, self._gather_workers = gather_over(*(group.cpu_group for group in groups))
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
        messages = self._gather_workers(cause and f"{type(cause).__name__}: {cause}")
        failures = sorted(filter(None, messages), key=lambda message: message.startswith("Unavailable"))
        if failures and (self._each_answers or self._worker == len(messages) - 1):
            raise RuntimeError(failures[0]) from cause
        return not failures

    def init_transfer_engine(self, init_info: Settings) -> None:
        self.together(lambda: self.receiver.join(init_info))

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.outcome = {}
        self.together(lambda: self.outcome.update(self.receiver.update(update_info.min_version)))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self.receiver.close()

    def _load(self, weights: Weights) -> None:
        with torch.inference_mode():
            self.model.load_weights(weights)

    def _reload(self, weights: Weights) -> Any:
        lifecycle = hasattr(reload, "start_reload")
        for module in self.model.modules() if self.device.type == "cpu" else ():
            # vLLM repacks experts for a CPU only when it makes their kernel, and so not on a reload.
            if getattr(method := getattr(module, "quant_method", None), "moe_kernel", None):
                vars(method)["moe_kernel"] = None
        with set_current_vllm_config(self.vllm_config), torch.no_grad(), torch.device(self.device):
            (reload.start_reload if lifecycle else reload.initialize_layerwise_reload)(self.model)
            # A reload that was left open would mix what it had buffered into the next.
            try:
                return self.model.load_weights(weights)
            finally:
                if lifecycle:
                    reload.finish_reload(self.model, self.model_config, self.device)
                else:
                    reload.finalize_layerwise_reload(self.model, self.model_config)
                self._repack_heads()

    def _repack_heads(self) -> None:
        """A CPU's kernel may keep a packed copy of the head. If that is tied, a reload does not renew it."""
        for module in self.model.modules():
            if hasattr(module, "cpu_linear") and module.weight.numel() > 0:
                module.quant_method.process_weights_after_loading(module)


def _workers(cls: type[object]) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _workers(subclass)


def _attach_to_workers() -> None:
    """A backend is not told of its worker, nor of its sleep."""
    for name, hook in ("sleep", _sleep), ("wake_up", _wake_up), ("start_weight_update", _start):
        owners = [cls for cls in _workers(WorkerBase) if name in vars(cls)]
        if not owners:
            raise releases.unfit("vllm", f"no worker has {name}")
        for owner in owners:
            hooks.wrap("vllm", owner, name, hook)
    WorkerBase.weightsync_outcome = _outcome
    WorkerBase.weightsync_try_adapter = _try_adapter


def _backend(worker: Any) -> Backend | None:
    engine = getattr(worker, "weight_transfer_engine", None)
    return engine if isinstance(engine, Backend) else None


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

    if backend.together(restore):
        backend.restoring = False
    return result


def _outcome(worker: Any) -> dict[str, Any]:
    """vLLM's own calls return nothing."""
    return backend.outcome if (backend := _backend(worker)) else {}


def _forget_adapters(worker: Any) -> None:
    """Requests load them again. vLLM 0.32 does this when an update finishes, and 0.35 does not."""
    for number in worker.list_loras() if worker.vllm_config.lora_config else ():
        worker.remove_lora(number)


def _try_adapter(worker: Any) -> None:
    """An adapter that fails to load for a request would end the engine."""

    def attempt() -> None:
        if not worker.vllm_config.lora_config:
            raise errors.SpecError("vLLM cannot serve an adapter. Start it with --enable-lora.")
        try:
            worker.add_lora(LoRARequest("weightsync", _TRIAL_ADAPTER, _outcome(worker)["adapter"]))
        except ValueError as error:
            raise errors.LayoutError(f"vLLM refuses the adapter: {error}") from error
        finally:
            _forget_adapters(worker)

    if backend := _backend(worker):
        backend.together(attempt)
