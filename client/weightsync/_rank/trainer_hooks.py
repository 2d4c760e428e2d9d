"""What a trainer's rank does when its agent sends a hook."""

from collections.abc import Callable, Iterator

from weightsync._proto import window_pb2 as pb
from weightsync._rank.adamw.detector import Detector, Optimizers
from weightsync._rank.binding import Binding
from weightsync._rank.checker.samples import take_samples
from weightsync._rank.computed.computation import with_merges
from weightsync._rank.computed.formulas import Formula
from weightsync._rank.lora import adapter, merged
from weightsync._rank.quantized.quantizer import Quantizer
from weightsync._rank.quantized.rules import Rules
from weightsync._rank.session import unexpected_hook
from weightsync._rank.views import Views
from weightsync._rank.window import Window
from weightsync.errors import LayoutError


class TrainerHooks:
    def __init__(
        self,
        binding: Binding,
        optimizer: Optimizers | None,
        describe: Callable[[Views], bytes] = adapter.describe,
        merge: Callable[[Views], dict[int, Formula]] = merged.prepare,
    ) -> None:
        """`describe` and `merge` read the adapter, by default from the source's PEFT layers."""
        self._binding = binding
        self._describe, self._merge = describe, merge
        self._prepared_publish = 0  # the last publish that the source was made ready for
        self._detector = Detector(optimizer)
        self._plan = pb.Quantizing()  # the last that the agent sent
        self._quantizer: Quantizer | None = None
        self._measured = False  # whether its tables await a `prepare`

    def before_call(self, call: pb.Call) -> None:
        if not call.offloaded:
            self._hold_memory(call)
        # After a lost connection some ranks start the same call again, and must not repeat its collectives.
        if call.kind != pb.Call.PUBLISH or call.publishes == self._prepared_publish:
            return
        views = self._binding.views
        # This is not checked on joining, as a trainer may gather its parameters only to publish.
        if views.placeholder:
            raise LayoutError(views.placeholder)
        self._prepared_publish = call.publishes
        for work in views.pending:
            work()

    def load(self, batches: Iterator[None]) -> None:
        raise unexpected_hook()

    def handle(self, hook: pb.Hook, ack: pb.Ack) -> None:
        if hook.HasField("prepare"):
            self._prepare(hook.prepare, ack.prepared)
        elif hook.HasField("sample"):
            scales = self._quantizer.scales() if self._quantizer and self._binding.extension else {}
            take_samples(
                self._binding.views, hook.sample.shards, ack.samples, transposed=False, scales=scales
            )
        else:
            raise unexpected_hook()

    def measure(self, rules: Rules, hook: pb.Hook.Measure, window: Window, out: pb.Maxima) -> None:
        binding, quantizer = self._binding, self._quantizer
        self._measured = False
        if hook.HasField("quantizing"):
            self._plan = hook.quantizing
        self._compute(hook.lora)
        same = quantizer and (quantizer.plan is self._plan or quantizer.plan == self._plan)
        if quantizer is None or not same or quantizer.infos is not binding.views.infos:
            quantizer = self._quantizer = binding.extension = None  # Frees the old tables first.
            quantizer = self._quantizer = Quantizer(self._plan, binding.views, rules)
        self._plan, binding.extension = quantizer.plan, quantizer.extend
        out.SetInParent()
        quantizer.measure(window, binding.bound(), out)
        self._measured = True

    def published(self, version: int) -> None:
        self._detector.published(version)
        if self._quantizer is not None:
            self._quantizer.published()

    def close(self) -> None:
        self._detector.close()
        self._quantizer = self._binding.extension = None

    def _hold_memory(self, call: pb.Call) -> None:
        """Keeps the weights alive for the call, whatever other threads assign to the tensors meanwhile."""
        # Views are slow to make, so only two calls make them in advance. Serving reads them on another
        # thread, and the first publish may be asked for samples after a long wait.
        if call.kind == pb.Call.SERVE or call.publishes == 1:
            _ = self._binding.views.tensors
        else:
            self._binding.views.hold()

    def _compute(self, lora: int) -> None:
        """Once in each publish, as merging may take collectives."""
        binding = self._binding
        binding.computed = binding.views.computed
        if lora == pb.Hook.Prepare.MERGED:
            binding.computed = with_merges(binding.views.computed, self._merge(binding.views))

    def _prepare(self, hook: pb.Hook.Prepare, out: pb.Ack.Prepared) -> None:
        binding = self._binding
        measured, self._measured = self._measured, False
        if not hook.HasField("maxima"):
            self._quantizer = binding.extension = None
            self._compute(hook.lora)
        elif self._quantizer is None or not measured:
            raise unexpected_hook()
        else:
            self._quantizer.prepare(hook.maxima, adamw=hook.adamw)
        described = self._describe(binding.views) if hook.lora == hook.ADAPTER else b""
        out.adapter = adapter.with_state(
            described, binding.views, tuple(hook.exclude), merged=hook.lora == hook.MERGED
        )
        if not hook.adamw:
            self._detector.close()
        elif (quantizer := self._quantizer) is None:
            binding.marks = self._detector.prepare(binding.views, hook.casts, binding.computed, out.marks)
        else:
            casts = quantizer.float_casts(hook.casts)
            binding.marks = self._detector.prepare(
                binding.views, casts, binding.computed, out.marks, quantizer.marks
            )
