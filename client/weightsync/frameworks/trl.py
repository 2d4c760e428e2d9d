"""Has TRL's GRPO and RLOO trainers update vLLM through WeightSync."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from weightsync._rank import arguments
from weightsync._rank.sources.lineage import lineage
from weightsync.frameworks import patching, releases
from weightsync.frameworks.vllm import BACKEND
from weightsync.publisher import Publisher
from weightsync.rollouts import Delivery, Driver, Engine, VLLMInProcess, VLLMServer

_TRAINERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")


def enable(sync: str = arguments.DEFAULT_SYNC) -> None:
    """Call it before making the trainer. With a PEFT model, the sync needs `lora.mode: Merged`."""
    releases.check("trl")
    module = importlib.import_module("trl.generation.vllm_generation")
    base = patching.need("trl", module, "VLLMGeneration")
    for method in "_init_vllm", "sync_weights":
        patching.need("trl", base, method)
    generation = type("WeightSyncGeneration", (_Generation, base), {"_module": module, "_sync": sync})
    for name in _TRAINERS:
        trainer = importlib.import_module(name)
        patching.need("trl", trainer, "VLLMGeneration")
        vars(trainer)["VLLMGeneration"] = generation


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = patching.need("trl", owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _source(model: Any, accelerator: Any) -> Any:
    """TRL keeps the module that FSDP1 has wrapped. Finding the wrapper from it would search the heap."""
    for prepared in getattr(accelerator, "_models", ()):
        if "torch.FullyShardedDataParallel" in lineage(type(prepared)) and prepared.module is model:
            return prepared
    return model


class _Generation:
    """Goes in front of TRL's `VLLMGeneration`."""

    delivery: Delivery | None = None
    """The result of the last update."""
    _driver: Driver | None = None
    _module: Any
    _sync: str

    def _init_vllm(self: Any) -> None:
        if self.mode == "server":
            change = _replaced(self._module.VLLMClient, "init_communicator", lambda *_, **__: None)
        else:
            llm = functools.partial(self._module.LLM, weight_transfer_config={"backend": BACKEND})
            change = _replaced(self._module, "LLM", llm)
        with change:
            super()._init_vllm()  # type: ignore[misc]

    def sync_weights(self: Any) -> None:
        # The model is sharded and placed only once training begins.
        if self._driver is None:
            engines: list[Engine] = []
            if self.mode == "colocate":
                engines.append(VLLMInProcess(self.llm))
            elif self.accelerator.is_main_process:
                engines.append(VLLMServer(self.vllm_client.base_url))
            self._driver = Driver(Publisher(_source(self.model, self.accelerator), self._sync), engines)
        if self.mode == "colocate" and self.enable_sleep_mode:
            self._module.empty_cache()
            self.llm.wake_up(tags=["weights"])
            self._llm_weights_sleeping = False
        self.delivery = self._driver.sync()
