"""One rank of an inference engine. It is the part of the plug-ins that is the same for every engine."""

import dataclasses
import logging
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from weightsync import errors
from weightsync._rank import arguments
from weightsync._rank.loader import Load, Weights
from weightsync.frameworks import faults
from weightsync.frameworks.adapter_folder import Adapter
from weightsync.frameworks.drafts import SavedDrafts
from weightsync.layouts.discovery import EngineLayout, Gather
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
    save_adapter: Callable[[Adapter, Path], object] | None = None  # raises if it could not be served as it is
    drafts: Callable[[], list[torch.nn.Module]] = list


class Receiver:
    """Every rank of the replica makes one, and calls `update` and `wake`, together.

    `lost` says that the weights were discarded with no sync to bring them back.
    """

    def __init__(self, host: Host, *, asleep: bool = False, lost: bool = False) -> None:
        self._host = host
        self._subscriber: Subscriber | None = None
        self._settings = Settings()
        self._folder: Path | None = None
        self._report: Report | None = None
        self._drafts: SavedDrafts | None = None
        self._asleep = asleep
        self._torn = False  # on any rank
        self.lost = lost
        self.offloaded = False
        self.restored = 0
        """The version that the last wake brought back by itself, if it did."""
        # Agreed now, because a collective in `join` could cross those of an engine that is generating.
        self._names = host.gather(f"{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(4)}")
        self._warn_of_loader()

    def join(self, settings: Settings) -> None:
        """Does nothing if the replica has joined with these settings."""
        host, layout, names = self._host, self._host.layout, self._names
        if self._subscriber is not None and settings == self._settings:
            return
        if self.offloaded:
            raise errors.SpecError("the engine's weights are offloaded to another sync. Wake it first.")
        layout.dummy |= self.lost
        if settings.adapter and layout.loaded and layout.dummy:
            raise errors.SpecError(
                "only the adapter can be synced to this engine, and its base is dummy or discarded weights. "
                "Start it from the checkpoint, or use spec.lora.mode: Merged."
            )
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
            before_update=layout.fill_padding,
            after_update=None if layout.reason else host.refresh,
        )
        self._settings = settings
        if settings.adapter:
            self._folder = Path(tempfile.gettempdir(), f"weightsync-adapter-{names[0]}")

    def state(self) -> dict[str, Any]:
        """What a `Driver` and the server read. `intact` covers the whole replica."""
        return {
            "joined": self._subscriber and dataclasses.asdict(self._settings),
            "intact": not (self._torn or self._asleep or self.offloaded or self.lost),
            "report": self._report and dataclasses.asdict(self._report),
            "adapter": self._folder and str(self._folder),
            "restored": self.restored,
        }

    def update(self, min_version: int | None = None) -> Report:
        if self._subscriber is None:
            raise errors.SpecError("the engine has not joined a sync. Initialise its weight transfer first.")
        if self._asleep:
            raise errors.SpecError(
                "the engine's weights are asleep. Wake the tag 'weights' before an update."
            )
        self.restored, report = 0, None
        self._prove_layout()
        try:
            report = self._subscriber.update(min_version)
        finally:
            unwritten = self._subscriber.intact and not self._torn
            updated, untouched = zip(
                *self._host.gather((report is not None, not report and unwritten)), strict=True
            )
            self._torn = not (all(updated) or all(untouched))
        self._report, self.offloaded = report, False
        self.lost &= report.version == 0
        return report

    def sleep(self, *, discard: bool) -> None:
        """Call it before the weights' memory is unmapped. If it raises, keep the memory."""
        if discard and self._subscriber is not None and not self.offloaded:
            if self._asleep:
                raise errors.SpecError("the engine's weights are asleep. Wake them before discarding them.")
            if self._settings.adapter and self._host.layout.loaded:
                raise errors.SpecError(
                    "only the adapter is synced to this engine, so nothing could restore its base. Keep the "
                    "weights when it sleeps."
                )
            self._offload(self._subscriber)
        if discard and not self._asleep:
            self._drafts = SavedDrafts(self._host.drafts(), self._host.layout.model)
        self.lost |= discard and self._subscriber is None
        self._asleep = True

    def wake(self, *, weights: bool, generating: bool) -> bool:
        """Call it once memory is mapped again. Returns whether it restored the engine for generating."""
        self._asleep &= not weights
        self.restored = 0
        if not self._asleep and self._drafts is not None:
            self._drafts.write_back()
        if self._asleep or not generating or all(self._host.gather(self.state()["intact"])):
            return False
        if self._subscriber is not None or not self.lost:
            self.restored = self.update().version
        if self.lost:
            raise errors.SpecError(
                "the engine's weights were discarded before it joined a sync, and no version has replaced "
                "them. Sync it, and then wake it again."
            )
        return True

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._subscriber = self._folder = None

    def _warn_of_loader(self) -> None:
        if self._host.layout.reason and self._host.rank == 0:
            _log.warning("Every update will go through the engine's loader: %s.", self._host.layout.reason)

    def _prove_layout(self) -> None:
        """Waits for the first update, as only then is the engine sure to be awake and not generating."""
        host = self._host
        if host.layout.proven:
            return
        self._torn |= host.layout.dummy
        layout = host.layout.prove(host.reload, host.gather)
        if layout is not host.layout:
            host.layout, self.offloaded = layout, False
            self._warn_of_loader()
            self.close()
            self.join(self._settings)

    def _offload(self, subscriber: Subscriber) -> None:
        retries = faults.Retries()
        while not self.offloaded:
            try:
                subscriber.offload()
                self.offloaded = True
            except errors.Error as error:
                if (wait := retries.wait_after(error, subscriber.timeout)) is None:
                    raise
                time.sleep(wait)

    def _save_adapter(self, weights: Weights) -> None:
        assert self._subscriber is not None
        assert self._folder is not None
        config = self._subscriber.adapter_config
        if config is None or self._host.save_adapter is None:
            raise errors.SpecError(
                "the driver names an adapter, which needs spec.lora.mode: Adapter and a PEFT trainer."
            )
        self._host.save_adapter(Adapter.of_factors(config, dict(weights)), self._folder)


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
