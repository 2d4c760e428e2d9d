"""The trainer's side."""

import contextlib
import functools
from collections.abc import Iterator

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import arguments
from weightsync._rank.adamw.detector import Optimizers
from weightsync._rank.binding import Binding
from weightsync._rank.cleanup import with_cleanup
from weightsync._rank.quantized.declaration import declare_held
from weightsync._rank.quantized.rules import Rules, ScaleRule
from weightsync._rank.serving import Serving
from weightsync._rank.session import Session
from weightsync._rank.timeline import TimelinePath, recording
from weightsync._rank.trainer_hooks import TrainerHooks
from weightsync._rank.views import Source, Views
from weightsync.report import Report


class Publisher:
    """One trainer rank. Its tensors are only ever read.

    `source` is a module, a mapping of canonical names to tensors, a list of `Shard`, or a callable that
    returns one of these. `optimizer`, or a list of them, is for the `AdamW` detector.

    `scale_rule` chooses the scales for quantised engines: a rule's name, a function from the blocks' largest
    sizes to their scales, or a mapping of formats to these. It defaults to `WEIGHTSYNC_SCALE_RULE`.
    """

    def __init__(
        self,
        source: Source,
        sync: str = arguments.DEFAULT_SYNC,
        *,
        optimizer: Optimizers | None = None,
        scale_rule: ScaleRule | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        socket: arguments.SocketPath = None,
    ) -> None:
        self.optimizer = optimizer
        rules = Rules(scale_rule)
        self.rank, self.world_size = arguments.place(rank, world_size)
        self.sync = arguments.sync_name(sync)
        join = pb.Join(sync=self.sync, role=pb.Join.TRAINER, rank=self.rank, world_size=self.world_size)
        path = arguments.socket_path(socket)
        binding = Binding(source, writable=False, alone=self.world_size == 1, declare=self._declare)
        join.optimizer = optimizer is not None
        self._hooks = self._make_hooks(binding)
        self._session = Session(
            binding, join, path, self._hooks, functools.partial(self._hooks.measure, rules)
        )
        self._publishes = 0
        self._serving: Serving | None = None
        self._blocks: set[object] = set()  # of `serving`, that are open

    def publish(
        self, step: int | None = None, *, will_serve: bool = False, timeline: TimelinePath = None
    ) -> Report:
        """Makes the present weights the next version. Every rank calls it, with the same `step`.

        When it returns, the weights may change, move or be offloaded. With `will_serve` they must stand
        still until `serving` ends, and in return it never waits for a replica to call `update`.
        `timeline` is a file to write for Perfetto; `{rank}` in its name becomes this rank's number.
        """
        self._publishes += 1
        if step is not None:
            step = arguments.whole_number("step", step, -(2**63), 2**63 - 1)
        call = pb.Call(kind=pb.Call.PUBLISH, step=step, publishes=self._publishes, will_serve=will_serve)
        call.timeline = timeline is not None
        with recording(timeline, "publish", self.rank) as messages:
            report = self._call(call, messages)
        self._hooks.published(report.version)
        return report

    def wait(self, version: int, *, staged: bool = False) -> None:
        """Returns when every live replica that is not offloaded holds `version` or a newer one.

        With `staged`, it is enough that the replica's nodes have the changes, so that it is time to pause.
        """
        self._call(pb.Call(kind=pb.Call.WAIT, version=arguments.version("version", version), staged=staged))

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Promises that the weights stand still in the block, so that joiners and repairs may read them."""
        block = object()
        try:
            self._blocks.add(block)
            self._serve()
            yield
            self._leave(block)
        except BaseException:
            with contextlib.suppress(errors.Error):
                self._leave(block)
            raise

    def ping(self) -> None:
        """Raises unless this rank's agent answers, joining again if need be. No other rank takes part."""
        self._call(pb.Call(kind=pb.Call.ATTACH))

    @property
    def timeout(self) -> float:
        """The seconds for which a call waits for a silent agent: `transfer.timeout`, and a few more."""
        return self._session.timeout

    def close(self) -> None:
        """Leaves the sync. What the node holds of the last version stays available."""
        self._blocks.clear()
        with contextlib.suppress(errors.Error):
            self._stop_serving()
        self._hooks.close()
        self._session.close()

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _declare(self, views: Views) -> pb.Layout:
        return declare_held(None, views)

    def _make_hooks(self, binding: Binding) -> TrainerHooks:
        return TrainerHooks(binding, self.optimizer)

    def _serve(self) -> None:
        if self._serving is None or not self._serving.running:
            self._stop_serving()
            self._serving = Serving(self._session)
            self._serving.start()

    def _leave(self, block: object) -> None:
        self._blocks.discard(block)
        if not self._blocks:
            self._stop_serving()

    def _stop_serving(self) -> None:
        if serving := self._serving:
            serving.stop()
            self._serving = None
            if serving.error is not None:
                raise serving.error

    def _call(self, call: pb.Call, messages: list[pb.Report] | None = None) -> Report:
        unreachable = False

        def carry_out() -> Report:
            self._stop_serving()
            return self._session.call(call, messages)

        def resume() -> None:
            nonlocal unreachable
            try:
                if self._blocks and not unreachable:
                    self._serve()
            except (errors.Unavailable, errors.Timeout):  # The next call finds that too, and tries again.
                unreachable = True
                self._stop_serving()

        return with_cleanup(carry_out, resume)
