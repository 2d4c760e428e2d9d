"""What an engine's rank does when its agent sends a hook."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.binding import Binding
from weightsync._rank.checker.inventory import take_inventory
from weightsync._rank.checker.samples import take_samples
from weightsync._rank.checker.snapshot_file import SnapshotFile
from weightsync._rank.loader import Load, Loader
from weightsync._rank.lora import adapter
from weightsync._rank.offload.loader_coverage import LoaderCoverage
from weightsync._rank.offload.odd_buffers import OddBuffers
from weightsync._rank.offload.padding import add_padding
from weightsync._rank.offload.spare import Spare
from weightsync._rank.session import unexpected_hook

UserHook = Callable[[], object] | None


def _run(hook: Callable[[], object]) -> None:
    if inspect.iscoroutine(result := hook()):
        result.close()
        raise errors.SpecError("a hook returned a coroutine, which update cannot await.")


class EngineHooks:
    def __init__(self, binding: Binding, load: Load | None, before: UserHook, after: UserHook) -> None:
        self._binding = binding
        self._loader = Loader(load)
        self._coverage = LoaderCoverage(binding)
        self._before, self._after = before, after
        self._fresh = True
        self._torn = False  # whether writing began, and no update has succeeded since
        self._overwritten = False  # whether an audit has left other weights than the engine's own load
        self._fatal_error = ""
        # Shards, and samples of the weights that the engine loaded itself, taken before any offload or reset.
        self._samples: tuple[object, pb.Samples] = None, pb.Samples()
        self._spare = Spare()
        self._odd_buffers: OddBuffers | None = None
        self.scrambled = False
        """Whether `checker.reset` has run, with no successful update, compare or restore since."""
        self.file: SnapshotFile | None = None
        self.adapter_config: dict[str, Any] | None = None

    @property
    def offloaded(self) -> bool:
        return self._binding.offloaded

    @property
    def intact(self) -> bool:
        return not (self._binding.written or self.scrambled or self.offloaded)

    @contextlib.contextmanager
    def offloading(self) -> Iterator[None]:
        spare = self._spare
        try:
            yield
        except BaseException:
            self._spare = spare
            self._coverage.require_nothing()
            raise
        self._binding.offloaded = True

    def note_updated(self, version: int) -> None:
        self._fresh &= version == 0
        if self._binding.offloaded:
            self._spare, self._odd_buffers = Spare(), None
        self._torn = self.scrambled = self._binding.offloaded = self._binding.written = False
        if not self._fresh:
            self._samples = None, pb.Samples()

    def end_update(self) -> None:
        """An update that was cut short may have left stages open."""
        self._loader.stages.close()

    def note_failed_check(self) -> None:
        """A failed check means that something else wrote, so an engine with a version is not intact."""
        self._binding.written |= not self._fresh

    def before_call(self, call: pb.Call) -> None:
        if call.kind == pb.Call.OFFLOAD:
            self._overwritten |= self._torn
        call.fresh, call.own_load = self._fresh, self._fresh and not self._overwritten
        call.has_hook = self._before is not None
        call.fatal_error, call.spare = self._fatal_error, self._spare.held
        # A torn or scrambled engine needs real weights, so it waits for a version. A wake restores its own.
        if call.kind == pb.Call.UPDATE and ((self._torn and not self.offloaded) or self.scrambled):
            call.version = max(call.version, 1)

    def handle(self, hook: pb.Hook, ack: pb.Ack) -> None:
        binding = self._binding
        match hook.WhichOneof("body"):
            case "before_update":
                self._torn = True
                if self._before is not None:
                    binding.drop()
                    _run(self._before)
                # Even with no hook: the call may have waited long, and the writes go by address.
                ack.moved = binding.refresh_in_call("before_update")
            case "after_update":
                self._finish()
            case "adopt":
                loaded = [
                    shard.name for shard in self._loader.layout.shards if shard.traits & pb.Shard.ADAPTER
                ]
                self.adapter_config = adapter.apply(
                    hook.adopt.adapter, binding.views, tuple(hook.adopt.exclude), self._note_change, loaded
                )
            case "sample":
                if not (self.offloaded or self.scrambled):
                    self._sample()
                if self._samples[0] == binding.views.infos:
                    ack.samples.CopyFrom(self._samples[1])
            case "list":
                self._answer_list(ack, padding=hook.list.padding)
            case "keep_spare":
                inventory, numbers = pb.Inventory(), hook.keep_spare.shards
                tensors = self._list(inventory, padding=True) if numbers else []
                self._spare = Spare([(inventory.layout.shards[n], tensors[n]) for n in numbers])
            case "recover":
                self._recover()
            case "confirm":
                self._list(inventory := pb.Inventory(), padding=True)
                self._spare.confirm(inventory, hook.confirm.shards)
                if self._odd_buffers is not None:
                    self._odd_buffers.write_back(binding.views.found)
            case "allocate":
                binding.bind_resident(
                    self._loader.allocate(hook.allocate.layout, in_batches=hook.allocate.batched)
                )
            case "begin_batch":
                if 0 in hook.begin_batch.shards:
                    self._coverage.prepare(self._loader.layout)
                    self._loader.stages.begin(binding.views.stages())
                binding.drop()
                binding.bind_batch(self._loader.allocate_batch(hook.begin_batch.shards))
            case "load_batch":
                if hook.load_batch.last:
                    binding.refresh_after_load()
            case "abort_load":
                self._loader.stages.close()
                binding.refresh_after_load()
            case "open_file" if self.file is not None:
                binding.drop()
                binding.renumber(self.file.open(hook.open_file))
            case "note":
                self._fatal_error = self._fatal_error or hook.note.fatal_error
                self._overwritten = hook.note.overwritten
            case _:
                raise unexpected_hook()

    def load(self, batches: Iterator[None]) -> None:
        self._note_change()
        self._coverage.run(lambda: self._loader.load_batches(batches), self._loader.layout)

    def _note_change(self) -> None:
        self._binding.written = True

    def _sample(self) -> None:
        views, samples = self._binding.views, pb.Samples()
        take_samples(views, range(len(views.infos)), samples, transposed=True)
        self._samples = views.infos, samples

    def _list(self, out: pb.Inventory, *, padding: bool) -> list[torch.Tensor]:
        views = self._binding.views
        tensors = take_inventory(views, self._loader, out, to_save=padding)
        return tensors + add_padding(views, out.layout) if padding else tensors

    def _answer_list(self, ack: pb.Ack, *, padding: bool) -> None:
        binding = self._binding
        ack.moved = binding.refresh_in_call("after_update")
        if self._fresh and not (self.offloaded or binding.written):
            self._sample()
        binding.add_numbers(self._list(ack.inventory, padding=padding))
        offloading = padding and not self.offloaded
        self._coverage.mark(ack.inventory.layout.shards, offloading=offloading)
        if offloading:
            self._odd_buffers = OddBuffers(binding.views.found, ack.inventory.unreadable)

    def _recover(self) -> None:
        binding = self._binding
        tensors = self._list(inventory := pb.Inventory(), padding=True)
        binding.note_write()
        listed = list(zip(inventory.layout.shards, tensors, strict=True))
        # The loader's input may have the very names and shapes of the engine's own tensors.
        del listed[len(binding.views.infos) : len(binding.views.infos) + inventory.loaded]
        self._coverage.require(self._spare.write_back(listed))

    def _finish(self) -> None:
        if self._loader.is_resident:
            self._note_change()
            self._coverage.prepare(self._loader.layout)
        self._binding.drop()
        if self._loader.is_resident:
            self._coverage.run(self._loader.load_resident, self._loader.layout)
        self._coverage.confirm()
        if self._after is not None:
            _run(self._after)
