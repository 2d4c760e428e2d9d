"""verl's plug-in: `checkpoint_engine.backend=weightsync`. verl runs `attach` by importing `verl_plugin`.

A checkpoint engine is handed tensors that are already gathered, and the colocated trainer never uses one. So
the engine here only makes the name known, and the manager's and the worker's `update_weights` are wrapped.
"""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Awaitable, Iterable
from types import ModuleType
from typing import Any

from weightsync import errors
from weightsync._rank import arguments
from weightsync.frameworks import faults, patching, releases
from weightsync.frameworks.receiver import Settings
from weightsync.frameworks.sender import Sender
from weightsync.frameworks.vllm import BACKEND
from weightsync.frameworks.vllm_core import RECOVER
from weightsync.publisher import Publisher
from weightsync.rollouts import SGLangServer


def attach() -> None:
    patching.after_import("verl.checkpoint_engine.base", _attach_to_manager)
    patching.after_import("verl.workers.engine_workers", _attach_to_worker)


class _Engine:
    """What a worker keeps. Its arguments are `checkpoint_engine.engine_kwargs.weightsync`."""

    problem: errors.Error | None = None

    def __init__(self, bucket_size: int, is_master: bool = False, sync: str = arguments.DEFAULT_SYNC) -> None:
        releases.check("verl")
        if self.problem is not None:
            raise self.problem
        self._sync = sync
        self._sender: Sender | None = None

    def reach_agent(self, worker: Any) -> tuple[float, errors.Error | None]:
        """Returns how long the manager may go on trying, and why the agent is out of reach if it is."""
        if self._sender is None:
            if (strategy := worker.config.actor.strategy) != "fsdp2":
                raise errors.SpecError(f"verl is supported with actor.strategy=fsdp2 only, not {strategy}.")
            self._sender = Sender(Publisher(lambda: worker.actor.engine.module, self._sync))
        self.stop_serving()
        try:
            self._sender.reach_agent()
        except errors.Error as error:
            return self._sender.timeout, error
        return self._sender.timeout, None

    def publish(self, step: int | None) -> dict[str, Any]:
        assert self._sender is not None
        self._report = self._sender.publish(step)
        return dataclasses.asdict(self._report)

    def serve(self, worker: Any) -> None:
        assert self._sender is not None
        self._sender.wait(self._report.version)
        if (engine := worker.actor.engine).is_param_offload_enabled:
            engine.to("cpu", model=True, optimizer=False, grad=False)
        importlib.import_module("verl.utils.device").get_torch_device().empty_cache()
        self._sender.serve()

    def stop_serving(self) -> None:
        if self._sender is not None:
            self._sender.close()


def _or_remember(attach: Any) -> Any:
    """Everyone who has the package installed runs this, so only those who choose the backend may fail."""

    @functools.wraps(attach)
    def careful(module: ModuleType) -> None:
        try:
            attach(module)
        except errors.Error as error:
            _Engine.problem = error

    return careful


@_or_remember
def _attach_to_worker(module: ModuleType) -> None:
    worker = patching.need("verl", module, "ActorRolloutRefWorker")
    original = patching.need("verl", worker, "update_weights")

    @functools.wraps(original)  # That also carries over how verl dispatches it.
    async def update_weights(self: Any, global_steps: int | None = None, mode: str = "auto") -> Any:
        backend, _, action = mode.partition(":")
        if backend != BACKEND:
            return await original(self, global_steps=global_steps, mode=mode)
        if action == "reach":
            return self.checkpoint_engine.reach_agent(self)
        if action == "publish":
            return self.checkpoint_engine.publish(global_steps)
        if action == "serve":
            return self.checkpoint_engine.serve(self)
        if action == "stop":
            return self.checkpoint_engine.stop_serving()
        if action not in ("weights", "kv_cache"):
            raise releases.unfit("verl", "the checkpoint manager in use is not verl's own")
        return await self.rollout.resume(tags=[action]) if self.config.rollout.free_cache_engine else None

    worker.update_weights = update_weights


@_or_remember
def _attach_to_manager(module: ModuleType) -> None:
    patching.need("verl", module, "CheckpointEngineRegistry").register(BACKEND)(_Engine)
    manager = patching.need("verl", module, "CheckpointEngineManager")
    original = patching.need("verl", manager, "update_weights")

    @functools.wraps(original)
    async def update_weights(self: Any, global_steps: int | None = None) -> Any:
        # A colocated trainer puts "naive" in the manager's own configuration.
        configs = [self.config, *(replica.config.checkpoint_engine for replica in self.replicas)]
        if (config := next((config for config in configs if config.backend == BACKEND), None)) is None:
            return await original(self, global_steps)
        return await _sync(
            self, Settings(sync=config.engine_kwargs.get(BACKEND, {}).get("sync")), global_steps
        )

    manager.update_weights = patching.need("verl", module, "auto_await")(update_weights)


async def _all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Waits for every one before it raises."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    if failures := [result for result in results if isinstance(result, BaseException)]:
        raise min(failures, key=faults.transient)
    return results


async def _sync(manager: Any, settings: Settings, step: int | None) -> dict[str, float]:
    async def on_actors(action: str) -> list[Any]:
        return await _all(manager.actor_wg.update_weights(global_steps=step, mode=f"{BACKEND}:{action}"))

    colocated = asleep = manager.backend == "naive"
    replicas = [_Replica(replica, pause=not colocated) for replica in manager.replicas]
    await _all(replica.join(settings) for replica in replicas)
    retries = faults.Retries()
    while True:
        timeouts, failures = zip(*await on_actors("reach"), strict=True)
        try:
            if any(failures):
                raise faults.worst(failures)
            reports = await on_actors("publish")
            await on_actors("serve")
            if asleep:
                await on_actors("weights")
                asleep = False
            await _all(replica.update(reports[0]["version"], step) for replica in replicas)
            break
        except errors.Error as error:
            if (wait := retries.wait_after(error, timeouts[0])) is None:
                raise
        finally:
            await on_actors("stop")
        await asyncio.sleep(wait)
    if colocated:
        await on_actors("kv_cache")
    return {
        "weightsync/version": reports[0]["version"],
        "weightsync/wire_bytes": sum(report["wire_bytes"] for report in reports),
        "weightsync/publish_seconds": max(report["seconds"]["total"] for report in reports),
    }


class _Replica:
    """One of verl's rollout replicas. If its update fails, it is resumed only if it is intact."""

    def __init__(self, replica: Any, *, pause: bool) -> None:
        self._replica, self._pause = replica, pause
        name = replica.config.name
        if name not in ("vllm", "sglang"):
            raise errors.SpecError(f"verl is supported with rollout.name=vllm or sglang, not {name}.")
        self._sglang = SGLangServer(f"http://{replica.server_address}") if name == "sglang" else None

    async def join(self, settings: Settings) -> None:
        if self._sglang:
            await asyncio.to_thread(self._sglang.join, settings)
        else:
            await self._on_workers("init_weight_transfer_engine", init_info=dataclasses.asdict(settings))

    async def update(self, version: int, step: int | None) -> None:
        replica = self._replica
        if self._pause:
            await replica.abort_all_requests()
        try:
            if self._sglang:
                await asyncio.to_thread(self._sglang.update, version)
            else:
                await self._on_workers("start_weight_update")
                await self._on_workers("update_weights", update_info={"min_version": version})
                await self._on_workers("finish_weight_update")
        except errors.Error:
            with contextlib.suppress(errors.Error):
                if self._pause and await self._recover():
                    await replica.resume_generation()
            raise
        await replica.servers[0].clear_kv_cache.remote()
        if step is not None:
            await replica.servers[0].set_global_steps.remote(step)
        if self._pause:
            await replica.resume_generation()

    async def _recover(self) -> bool:
        if self._sglang:
            return await asyncio.to_thread(self._sglang.recover)
        await self._on_workers(RECOVER)
        return True

    async def _on_workers(self, method: str, **kwargs: Any) -> None:
        try:
            await self._replica.servers[0].collective_rpc.remote(method, kwargs=kwargs)
        except Exception as error:
            raise faults.from_engine(getattr(error, "cause", error)) from error  # Ray wraps it.
