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
from weightsync._rank.loader import Weights
from weightsync.frameworks import faults
from weightsync.frameworks.adapter_folder import Adapter
from weightsync.frameworks.host_copies import HostCopies
from weightsync.frameworks.models import Model, Models
from weightsync.layouts.discovery import Gather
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

    model: Model
    dtype: torch.dtype
    rank: int
    gather: Gather
    save_adapter: Callable[[Adapter, Path], object] | None = None  # raises if it could not be served as it is
    drafts: list[Model] = dataclasses.field(default_factory=list)  # those that a sync can carry
    unsaved: list[torch.nn.Module] = dataclasses.field(default_factory=list)  # drafts that a sleep discards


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
        self._copies = HostCopies()
        self._asleep = asleep
        self._torn = False  # on any rank
        self.lost = lost
        self._bare = False  # whether what finalising had put around the weights, such as padding, is lost too
        self.offloaded = False
        self.restored = 0
        """The version that the last wake brought back by itself, if it did."""
        # Agreed now, because a collective in `join` could cross those of an engine that is generating.
        self._names = host.gather(f"{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(4)}")
        self._warn_of_loader()

    def join(self, settings: Settings) -> None:
        """Does nothing if the replica has joined with these settings."""
        host, layout, names = self._host, self._host.model.layout, self._names
        if self._subscriber is not None and settings == self._settings:
            return
        if self.offloaded:
            raise errors.SpecError("the engine's weights are offloaded to another sync. Wake it first.")
        layout.dummy |= self.lost
        if settings.adapter and not layout.in_place and layout.dummy:
            raise errors.SpecError(
                "only the adapter can be synced to this engine, and its base is dummy or discarded weights. "
                "Start it from the checkpoint, or use spec.lora.mode: Merged."
            )
        self.close()
        models = Models(host.model, [] if settings.adapter else host.drafts)
        load = self._save_adapter if settings.adapter else models.load if models.needs_loader else None
        self._subscriber = Subscriber(
            {} if settings.adapter and not layout.in_place else models,
            settings.sync or arguments.DEFAULT_SYNC,
            group=settings.group,
            replica=names[0],
            rank=host.rank,
            world_size=len(names),
            load=load,
            load_dtype=host.dtype if load else None,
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
        self._prove_layouts()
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
        if not self._asleep:
            for model in self._host.model, *self._host.drafts:
                model.layout.casts.look()
        if discard and self._subscriber is not None and not self.offloaded:
            if self._asleep:
                raise errors.SpecError("the engine's weights are asleep. Wake them before discarding them.")
            if self._settings.adapter and not self._host.model.layout.in_place:
                raise errors.SpecError(
                    "only the adapter is synced to this engine, so nothing could restore its base. Keep the "
                    "weights when it sleeps."
                )
            self._offload(self._subscriber)
        if discard and not self._asleep:
            layout = self._host.model.layout
            drafts = (draft.layout for draft in self._host.drafts if draft.layout.model in self._host.unsaved)
            packed = [tensor for draft in drafts for tensor in draft.finalised()]
            self._copies.save(self._host.unsaved, packed, but=layout.model)
            if not layout.in_place and not (self._report and self._report.version):
                self._copies.save_derived(layout.model)  # A wake to its own weights runs no loader.
        if discard and self._subscriber is None:
            self.lost = self._bare = True
        self._asleep = True

    def wake(self, *, weights: bool, generating: bool) -> bool:
        """Call it once memory is mapped again. Returns whether it restored the engine for generating."""
        self._asleep &= not weights
        self.restored = 0
        if not self._asleep:
            self._copies.write_back()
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
        if (reason := self._host.model.layout.reason) and self._host.rank == 0:
            _log.warning("Every update will go through the engine's loader: %s.", reason)

    def _prove_layouts(self) -> None:
        """Waits for the first update, as only then is the engine sure to be awake and not generating."""
        host, changed = self._host, False
        bare = self._bare and self.lost
        # A proof on generated values finalises each module, which brings that back.
        if not host.model.layout.proven or (bare and any(host.gather(host.model.layout.repacks))):
            self._torn |= host.model.layout.dummy
            changed = host.model.prove(host.gather)
        self._bare = False
        for draft in (draft for draft in host.drafts if not draft.layout.proven):
            if draft.layout.dummy:  # It may have been loaded since, and the trainer may not have it.
                self._copies.save([draft.layout.model], draft.layout.finalised(), but=host.model.layout.model)
            try:
                changed |= draft.prove(host.gather)
            finally:
                self._copies.write_back()
        if changed:
            self.offloaded = False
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
