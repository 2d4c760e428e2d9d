"""The engine's side."""

import dataclasses
import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import arguments, own_hooks
from weightsync._rank.binding import Binding
from weightsync._rank.engine_hooks import EngineHooks
from weightsync._rank.loader import Load
from weightsync._rank.offload.tags import WEIGHTS, offload_tags
from weightsync._rank.quantized.declaration import declare
from weightsync._rank.session import Session
from weightsync._rank.sources.parts import PLAIN_FLOATS, dtype_name
from weightsync._rank.views import Source, Views
from weightsync.checker import Checker
from weightsync.report import Report


class Subscriber:
    """One rank of one rollout replica. Its tensors are written in place, and only inside `update`.

    `target` is a module, a mapping of canonical names to tensors, a list of `Shard`, or a callable that
    returns one of these. The ranks of a replica share a `replica` name; a lone rank may leave it out.

    `before_update` runs before the first write, and `after_update` once every rank has verified. They run
    on all of a replica's ranks or on none: not when the replica already holds the version.

    `load` is the engine's own loader, for one that quantises or repacks. It is called once in each update
    that writes, with pairs of canonical name and whole tensor, floats in `load_dtype`. It gets all that
    `target` does not list as a `Shard` or, under `lora.mode: Adapter`, what `target` lacks of the adapter.

    `quantization` is a Hugging Face `quantization_config`. The trainer then sends the tensors of such a
    checkpoint. Without it or `load`, a transformers model's own is taken.
    """

    def __init__(
        self,
        target: Source,
        sync: str = arguments.DEFAULT_SYNC,
        *,
        group: str | None = None,
        replica: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        socket: arguments.SocketPath = None,
        load: Load | None = None,
        load_dtype: torch.dtype | None = None,
        quantization: Mapping[str, Any] | None = None,
        before_update: Callable[[], object] | None = None,
        after_update: Callable[[], object] | None = None,
    ) -> None:
        if load is not None and (not callable(load) or inspect.iscoroutinefunction(load)):
            raise errors.SpecError(f"load must be a function of one argument that is not async: {load!r}.")
        if load_dtype is not None and (load is None or load_dtype not in PLAIN_FLOATS):
            raise errors.SpecError(
                f"load_dtype must be a 16-, 32- or 64-bit float dtype, and needs load=: {load_dtype!r}."
            )
        for name, hook in ("before_update", before_update), ("after_update", after_update):
            if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
                raise errors.SpecError(
                    f"{name} must be a function of no arguments that is not async: {hook!r}."
                )
        before_update, after_update = own_hooks.around(target, before_update, after_update)
        self.rank, self.world_size = arguments.place(rank, world_size)
        self.sync = arguments.sync_name(sync)
        join = pb.Join(sync=self.sync, role=pb.Join.ENGINE, rank=self.rank, world_size=self.world_size)
        if group is not None or (group := os.environ.get("WEIGHTSYNC_GROUP") or None):
            join.group = arguments.text("group", group)
        if replica is not None:
            join.replica = arguments.text("replica", replica)
        path = arguments.socket_path(socket)
        if quantization is None and isinstance(target, own_hooks.OwnHooks):
            quantization = target.quantization

        def declared(views: Views) -> pb.Layout:
            # A loader takes floats unless it says otherwise, as it may be what quantises them.
            floats = load is not None and quantization is None
            layout = pb.Layout() if floats else declare(quantization, views, load_dtype)
            layout.loader_dtype = dtype_name(load_dtype) if load_dtype else ""
            return layout

        binding = Binding(
            target, writable=True, alone=self.world_size == 1, loader=load is not None, declare=declared
        )
        self._hooks = EngineHooks(binding, load, before_update, after_update)
        self._session = Session(binding, join, path, self._hooks)
        self.checker = Checker(self._session, self._hooks)
        self.group: str = self._session.identity.group
        self.replica: str = self._session.identity.replica

    def update(self, min_version: int | None = None) -> Report:
        """Brings the replica to the newest version, waiting if that is below `min_version`.

        Every rank of the replica calls it. If it raises, the engine must not generate until a later
        update has returned, unless every rank is `intact`.
        """
        least = 0 if min_version is None else arguments.version("min_version", min_version)
        try:
            report = self._session.call(pb.Call(kind=pb.Call.UPDATE, version=least))
        except errors.CheckError:
            self._hooks.note_failed_check()
            raise
        finally:
            self._hooks.end_update()
        self._hooks.note_updated(report.version)
        return report

    def offload(self, tags: str | Iterable[str] | None = None) -> Report:
        """Lets the engine discard the memory under `tags`, by default all. The next `update` restores it.

        Only `weights` costs anything. Each rank calls it by itself. If it raises, keep the memory.
        """
        names = offload_tags(tags)
        report = pb.Report(version=self._session.identity.holds, mode="none", verified="no")
        start = time.perf_counter()
        if WEIGHTS in names and not self._hooks.offloaded:
            with self._hooks.offloading():
                report = self._session.exchange(pb.Call(kind=pb.Call.OFFLOAD))
        copied = {name: (report.wire_bytes + report.saved_bytes) * (name == WEIGHTS) for name in names}
        return dataclasses.replace(self._session.report(report, start), tags=copied)

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        """Under `lora.mode: Adapter`, the trainer's PEFT configuration. It is set before `load` is called."""
        return self._hooks.adapter_config

    @property
    def intact(self) -> bool:
        """Whether this rank still holds what it did when an `update` last returned, or before the first.

        After an `update` that raised, the replica may go on generating only if all its ranks are intact.
        """
        return self._hooks.intact

    @property
    def timeout(self) -> float:
        """The seconds for which a call waits for a silent agent: `transfer.timeout`, and a few more."""
        return self._session.timeout

    def close(self) -> None:
        """Leaves the sync, so that the trainer no longer waits for this replica."""
        self._session.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
