"""What a trainer's rank does when its agent sends a hook."""

from collections.abc import Callable, Iterator

from weightsync._proto import window_pb2 as pb
from weightsync.adamw.detector import Detector, Optimizers
from weightsync.binding import Binding
from weightsync.checker.samples import take_samples
from weightsync.errors import LayoutError
from weightsync.executors.portable import Merge
from weightsync.lora import adapter, merged
from weightsync.member import out_of_turn
from weightsync.views import Views


class TrainerDuties:
    def __init__(
        self,
        binding: Binding,
        optimizer: Optimizers | None,
        describe: Callable[[Views], bytes] = adapter.describe,
        merge: Callable[[Views], dict[int, Merge]] = merged.prepare,
    ) -> None:
        """The last two give the adapter, which by default is that of the source's PEFT layers."""
        self._binding = binding
        self._describe, self._merge = describe, merge
        self._readied = 0  # the last publish that the source was made ready for
        self.detector = Detector(optimizer)

    def annotate(self, call: pb.Call) -> None:
        # A call is offered again after a lost connection, on some ranks only.
        if call.kind != pb.Call.PUBLISH or call.publishes == self._readied:
            return
        views = self._binding.views
        # Not sooner: a trainer may join first, and gather its parameters only to publish.
        if name := views.placeholder:
            raise LayoutError(
                f"{name} is empty, as DeepSpeed's ZeRO-3 leaves a partitioned parameter. Publish inside "
                "deepspeed.zero.GatheredParameters, or shard the model with FSDP2."
            )
        self._readied = call.publishes
        for work in views.pending:
            work()

    def load(self, turns: Iterator[None]) -> None:
        raise out_of_turn()

    def obey(self, hook: pb.Hook, ack: pb.Ack) -> None:
        if hook.kind == pb.Hook.PREPARE:
            self._prepare(hook, ack)
        elif hook.kind == pb.Hook.SAMPLE:
            take_samples(self._binding.views, hook.shards, ack.samples, transposed=False)
        else:
            raise out_of_turn()

    def _prepare(self, hook: pb.Hook, ack: pb.Ack) -> None:
        binding = self._binding
        binding.merges = {}
        if hook.lora == pb.Hook.MERGED:
            binding.merges = self._merge(binding.views)
        described = self._describe(binding.views) if hook.lora == pb.Hook.ADAPTER else b""
        ack.adapter = adapter.with_state(
            described, binding.views, tuple(hook.exclude), merged=hook.lora == pb.Hook.MERGED
        )
        if hook.adamw:
            binding.marks = self.detector.prepare(binding.views, hook.casts, binding.merges, ack.marks)
        else:
            self.detector.close()
