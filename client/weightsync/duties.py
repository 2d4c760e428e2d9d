"""What a rank does when its agent sends a hook."""

import inspect
from collections.abc import Callable
from typing import Any

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync.binding import Binding
from weightsync.checker.file import SnapshotFile
from weightsync.checker.inventory import take_inventory
from weightsync.lora import adapter, merged
from weightsync.lora.base import BaseWatch
from weightsync.lora.loader import Load, Loader

UserHook = Callable[[], object] | None


def _out_of_turn() -> errors.Error:
    return errors.Unavailable("the agent sent a hook that is not for this rank.")


def _run(hook: Callable[[], object]) -> None:
    if inspect.iscoroutine(result := hook()):
        result.close()
        raise errors.SpecError("a hook returned a coroutine, which update cannot await.")


class TrainerDuties:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._base = BaseWatch()

    def annotate(self, call: pb.Call) -> None:
        pass

    def obey(self, hook: pb.Hook, ack: pb.Ack) -> None:
        if hook.kind != pb.Hook.PREPARE:
            raise _out_of_turn()
        binding = self._binding
        binding.merges = {}
        if hook.lora == pb.Hook.MERGED:
            binding.merges = merged.prepare(binding.views)
        elif hook.lora == pb.Hook.ADAPTER:
            ack.adapter = adapter.describe(binding.views)
            ack.base_touched = self._base.touched(binding.views)


class EngineDuties:
    def __init__(self, binding: Binding, load: Load | None, before: UserHook, after: UserHook) -> None:
        self._binding = binding
        self._loader = Loader(load)
        self._before, self._after = before, after
        self._fresh = True
        self._torn = False  # whether writing began, and no update has succeeded since
        self._doubt = ""
        self.scrambled = False
        """Whether the user has reset the engine, and nothing has shown it whole since."""
        self.file: SnapshotFile | None = None
        self.adapter_config: dict[str, Any] | None = None

    def note_updated(self) -> None:
        self._fresh = self._torn = self.scrambled = False

    def annotate(self, call: pb.Call) -> None:
        if call.kind != pb.Call.UPDATE:
            return
        call.fresh, call.doubt = self._fresh, self._doubt
        if self._torn or self.scrambled:  # "Nothing has been published" is no answer for such an engine.
            call.version = max(call.version, 1)

    def obey(self, hook: pb.Hook, ack: pb.Ack) -> None:
        binding = self._binding
        if hook.kind == pb.Hook.BEFORE_UPDATE:
            self._torn = True
            if self._before is not None:
                binding.drop()
                _run(self._before)
            if not binding.looked:
                ack.moved = binding.look_again("before_update")
        elif hook.kind == pb.Hook.AFTER_UPDATE:
            self._finish(hook.adapter)
        elif hook.kind == pb.Hook.LIST:
            ack.moved = binding.look_again("after_update")
            tensors = take_inventory(binding.views, self._loader.layout, binding.loaded, ack.inventory)
            binding.renumber(tensors)
        elif hook.kind == pb.Hook.ALLOCATE:
            binding.loaded = self._loader.allocate(hook.layout)
        elif hook.kind == pb.Hook.OPEN_FILE and self.file is not None:
            binding.renumber(self.file.open(hook.layout))
        elif hook.kind == pb.Hook.NOTE:
            self._doubt = hook.doubt
        else:
            raise _out_of_turn()

    def _finish(self, description: bytes) -> None:
        self.adapter_config = adapter.apply(description, self._binding.views)
        self._binding.drop()
        self._loader.load()
        if self._after is not None:
            _run(self._after)
