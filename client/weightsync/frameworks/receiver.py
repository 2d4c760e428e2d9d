"""One rank of an inference engine. It is the part of the plug-ins that is the same for every engine."""

import dataclasses
import json
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from weightsync import arguments, errors
from weightsync.layouts.discovery import EngineLayout, Gather
from weightsync.loader import Load, Weights
from weightsync.report import Report
from weightsync.subscriber import Subscriber

_log = logging.getLogger("weightsync")


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a trainer tells an engine. The engine's environment gives the socket, and the other defaults."""

    sync: str | None = None
    group: str | None = None
    adapter: bool = False


@dataclasses.dataclass
class Host:
    """What the engine provides."""

    layout: EngineLayout
    dtype: torch.dtype
    rank: int
    gather: Gather
    load: Load  # some tensors, into the live model
    reload: Load  # all of them, and finalise
    refresh: Callable[[], object] | None = None  # what it derives from tensors that were written in place


class Receiver:
    """Every rank of the replica makes one, and calls `update`, together."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._subscriber: Subscriber | None = None
        self._settings = Settings()
        self._folder: Path | None = None
        self._asleep = False
        self._torn = False
        self.offloaded = False
        # Agreed now, because a collective in `join` could cross those of an engine that is generating.
        self._names = host.gather(f"{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(4)}")
        if host.layout.reason and host.rank == 0:
            _log.warning("Every update will go through the engine's loader: %s.", host.layout.reason)

    def join(self, settings: Settings) -> None:
        """Does nothing if the replica has joined with these settings."""
        host, layout, names = self._host, self._host.layout, self._names
        if self._subscriber is not None and settings == self._settings:
            return
        if self.offloaded:
            raise errors.SpecError("the engine's weights are offloaded to another sync. Wake it first.")
        self.close()
        load = None if not layout.loaded else host.reload if layout.reason else host.load
        self._subscriber = Subscriber(
            {} if settings.adapter and layout.loaded else layout,
            settings.sync or arguments.DEFAULT_SYNC,
            group=settings.group,
            replica=names[0],
            rank=host.rank,
            world_size=len(names),
            load=self._save_adapter if settings.adapter else load,
            load_dtype=host.dtype if load or settings.adapter else None,
            before_update=self._before_update,
            after_update=None if layout.reason else host.refresh,
        )
        self._settings = settings
        if settings.adapter:
            self._folder = Path(tempfile.gettempdir(), f"weightsync-adapter-{names[0]}")

    def update(self, min_version: int | None = None) -> dict[str, Any]:
        """Returns what a `Driver` reads."""
        if self._subscriber is None:
            raise errors.SpecError("the engine has not joined a sync. Initialise its weight transfer first.")
        if self._asleep:
            raise errors.SpecError(
                "the engine's weights are asleep. Wake the tag 'weights' before an update."
            )
        report: Report = self._subscriber.update(min_version)
        self.offloaded = self._torn = False
        return {"report": dataclasses.asdict(report), "adapter": self._folder and str(self._folder)}

    def sleep(self, *, discard: bool) -> None:
        """Comes before the weights' memory is unmapped. If it raises, keep the memory."""
        if discard and self._subscriber is not None and not self.offloaded:
            if self._asleep:
                raise errors.SpecError("the engine's weights are asleep. Wake them before discarding them.")
            if self._settings.adapter and self._host.layout.loaded:
                raise errors.SpecError(
                    "only the adapter is synced to this engine, so nothing could restore its base. Keep the "
                    "weights when it sleeps."
                )
            self._subscriber.offload()
            self.offloaded = True
        self._asleep = True

    def wake(self, *, weights: bool, generating: bool) -> bool:
        """Comes after memory is mapped again. Returns whether it restored an engine that may now generate."""
        self._asleep &= not weights
        restore = generating and (self.offloaded or self._torn) and not self._asleep
        if restore:
            self.update()
        return restore

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._subscriber = self._folder = None

    def _before_update(self) -> None:
        self._torn = True
        self._host.layout.fill_padding()

    def _save_adapter(self, weights: Weights) -> None:
        """Engines load an adapter from a PEFT folder. The ranks of a node all write the same one."""
        from safetensors.torch import save  # It needs numpy, which every engine has.

        assert self._subscriber is not None
        assert self._folder is not None
        config = self._subscriber.adapter_config
        if config is None:
            raise errors.SpecError(
                "the driver names an adapter, which needs spec.lora.mode: Adapter and a PEFT trainer."
            )
        self._folder.mkdir(mode=0o700, exist_ok=True)
        files = {
            "adapter_model.safetensors": save({f"base_model.model.{name}": value for name, value in weights}),
            "adapter_config.json": json.dumps(config).encode(),
        }
        for name, contents in files.items():
            draft = self._folder / f".{self._host.rank}"
            draft.write_bytes(contents)
            draft.replace(self._folder / name)


def gather_over(*groups: Any) -> tuple[int, Gather]:
    """A rank's number among the ranks of crossed process groups, innermost first, and a way to gather."""
    rank = 0
    for group in reversed(groups):
        rank = rank * group.size() + group.rank()

    def gather(value: Any) -> list[Any]:
        values = [value]
        for group in groups:
            if group.size() > 1:
                parts: list[Any] = [None] * group.size()
                torch.distributed.all_gather_object(parts, values, group=group)
                values = [value for part in parts for value in part]
        return values

    return rank, gather
