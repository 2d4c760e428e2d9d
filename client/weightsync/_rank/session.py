"""A rank's session with its agent: joins the sync, makes calls, and does what the agent asks in them."""

import contextlib
import functools
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import devices, rejoin
from weightsync._rank.binding import Binding
from weightsync._rank.cleanup import with_cleanup
from weightsync._rank.connection import GRACE_SECONDS, Connection, Disconnected, Superseded, error_for, framed
from weightsync._rank.handover import Handover
from weightsync._rank.memory_guard import MemoryGuard
from weightsync._rank.pod_token import PodToken
from weightsync._rank.window import Window
from weightsync.report import Report, from_message
from weightsync.version import __version__

_LEAST_TIMEOUT = 0.5

# A trainer's answer to the one hook that runs the executors itself.
Measure = Callable[[pb.Hook.Measure, Window, pb.Maxima], None]


class Hooks(Protocol):
    """The part of a call that differs between a trainer and an engine."""

    def before_call(self, call: pb.Call) -> None:
        """Prepares the rank for the call, and adds the rank's state to the message."""

    def handle(self, hook: pb.Hook, ack: pb.Ack) -> None: ...

    def load(self, batches: Iterator[None]) -> None:
        """Runs the engine's loader. Each step of `batches` makes the next few tensors ready for it."""


def unexpected_hook() -> errors.Error:
    return errors.Unavailable("the agent sent a hook that is not for this rank.")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()


@functools.lru_cache(maxsize=16)
def _slot_ack(slot: int) -> bytes:
    return framed(pb.ToAgent(ack=pb.Ack(slot=slot)))


def _receive(connection: Connection, window: Window) -> pb.ToRank:
    """The next message that is not about shared memory."""
    while True:
        message = connection.receive()
        if message.HasField("share"):
            with connection.later_descriptor() as descriptor:
                window.share(message.share, descriptor)
        elif message.HasField("unshare"):
            window.unshare(message.unshare)
        else:
            return message


class Session:
    """A call is `begin`, `finish` and `release`. After a lost connection, it joins again."""

    def __init__(
        self, binding: Binding, join: pb.Join, path: str, hooks: Hooks, measure: Measure | None = None
    ) -> None:
        self._writable = join.role == pb.Join.ENGINE
        self._binding = binding
        self._join = join
        self._join.token = secrets.randbits(64)
        self.path = path
        self._pod_token = PodToken()
        self._hooks, self._measure = hooks, measure
        self._channel: tuple[Connection, Window] | None = None
        # The next call frees it. Freeing it on the rejoin thread could break a CUDA graph capture.
        self._old_window: Window | None = None
        self._pid = os.getpid()
        # Has one entry during a call. Unlike a lock, it tells an interrupted caller whether it got in.
        self._caller: dict[None, object] = {}
        self._unfinished = False  # whether the last call ended before the agent's report
        self._rejoining = threading.RLock()  # makes a caller wait for a rejoin, and not fail as busy
        self._needs_rejoin = False  # whether the background thread should connect again
        self._end_reason = ""  # why no more calls can be made
        self._transfer_timeout = 0.0
        self._guard = MemoryGuard(binding)
        self._digest = pb.RankDigest()
        self._executor = ""  # of the last call
        self._join.strategy = binding.strategy
        self._connect(math.inf)
        # The executor and the agent take their memory before an engine sizes its cache.
        if binding.device >= 0:
            try:
                self.call(pb.Call(kind=pb.Call.ATTACH))
            except BaseException:
                self.close()
                raise
        rejoin.keep_trying(self._rejoin)

    @property
    def identity(self) -> pb.Join:
        return self._join

    @property
    def timeout(self) -> float:
        return self._transfer_timeout + GRACE_SECONDS

    @property
    def connected(self) -> bool:
        return self._channel is not None and not self._unfinished and not self._end_reason

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def call(self, call: pb.Call, messages: list[pb.Report] | None = None) -> Report:
        """The agent's own report is added to `messages`."""
        start = time.perf_counter()
        message = self.exchange(call)
        if messages is not None:
            messages.append(message)
        return self.report(message, start)

    def exchange(self, call: pb.Call) -> pb.Report:
        def carry_out() -> pb.Report:
            self.begin(call, caller)
            return self.finish()

        caller = object()
        return with_cleanup(carry_out, lambda: self.release(caller))

    def report(self, message: pb.Report, start: float) -> Report:
        """The public report of a call that began at `start`, a `time.perf_counter` value."""
        return from_message(message, time.perf_counter() - start, self._executor)

    def begin(self, call: pb.Call, caller: object) -> pb.Call:
        """Returns the call as sent, once the agent has accepted it. Call `release` even if this raises."""
        if self.inherited:
            raise errors.Unavailable(
                f"this rank belongs to process {self._pid}, and cannot be used in a child that was forked "
                "from it. Make the Publisher or Subscriber in the process that calls it."
            )
        deadline = time.monotonic() + self.timeout  # This includes waiting for a rejoin.
        with self._rejoining:
            if not self._enter(caller):
                raise errors.Unavailable(
                    "this rank is already inside a call. Give each thread an object of its own."
                )
        self._old_window = None
        if self._end_reason:
            raise errors.Unavailable(self._end_reason)
        try:
            return self._start_call(call, deadline)
        except Disconnected:
            # The connection ended while the rank was idle: its agent may have restarted.
            if self._end_reason:
                raise
            return self._start_call(call, deadline)

    def repeat(self, call: pb.Call) -> None:
        """Starts the call that has just finished again, without refreshing the tensors."""
        call.ClearField("layout")
        self._send(call)

    def finish(self, *, until_stopped: bool = False) -> pb.Report:
        """Does what the agent asks until it reports."""
        assert self._channel is not None
        connection, window = self._channel
        # Once the rank's own code has raised, nothing more is copied, and that is the error to report.
        raised: list[Exception] = []
        message = pb.ToRank()

        def receive() -> Iterator[pb.ToRank]:
            nonlocal message
            while (kind := (message := _receive(connection, window)).WhichOneof("body")) not in (
                "report",
                "failure",
            ):
                if kind != "progress":
                    yield message

        def answer(request: pb.ToRank) -> bool:
            if request.HasField("batch"):
                if not raised and (moved := self._guard.check()):
                    raised.append(moved)
                connection.send_framed(self._copy(request.batch, window, raised))
                if not until_stopped:
                    self._guard.postpone()
            else:
                connection.send(pb.ToAgent(ack=self._answer_hook(request, window, raised)))
            return not raised

        try:
            with self._dropping_on_error():
                connection.set_timeout(None if until_stopped else self.timeout)
                for request in (requests := receive()):
                    healthy = not raised
                    if request.hook.HasField("load_batch") and healthy:
                        Handover(request, requests, answer).run(self._hooks.load, raised)
                    elif not answer(request) and healthy and until_stopped:
                        self.stop_serving()  # Only a new call can read again.
                self._unfinished = False
            if message.HasField("failure"):
                raise self._note_error(error_for(message.failure))
            if raised and until_stopped:
                raise raised.pop()
            self._executor = window.executor
            self._join.seen = max(self._join.seen, message.report.version)
            self._join.holds = message.report.version or self._join.holds
            if message.report.HasField("digest"):
                self._digest = message.report.digest
            return message.report
        except errors.Error as error:
            # An agent empties the window of a rank that it drops, so the library may refuse a list there.
            dropped = isinstance(error, Superseded | Disconnected)
            if not raised or (dropped and isinstance(raised[0], errors.Unavailable)):
                raise
        raise raised.pop()

    def release(self, caller: object) -> None:
        """Does nothing unless that caller is inside a call."""
        if self._caller.get(None) is not caller:
            return
        if self._channel is not None:
            self._channel[1].unbind()
        self._binding.drop()
        if self._end_reason or self._unfinished:
            self._needs_rejoin = True  # The trainer may be about to wait for this rank.
            self._disconnect()
        del self._caller[None]

    def stop_serving(self) -> None:
        if channel := self._channel:
            channel[0].send(pb.ToAgent(stop=pb.Stop()))

    def hang_up(self) -> None:
        if channel := self._channel:
            channel[0].hang_up()

    def close(self) -> None:
        def leave() -> None:
            if not self._enter(caller):
                return self.hang_up()  # The thread that is inside the call tidies up.
            if self._channel is not None:
                self._channel[0].leave()
            self._old_window = None

        self._end_reason = self._end_reason or "this rank has been closed."
        if self.inherited:
            return
        if self._rejoining.acquire(timeout=1):  # A rejoin that takes longer counts as a call.
            self._rejoining.release()
        caller = object()
        with_cleanup(leave, lambda: self.release(caller))

    def _enter(self, caller: object) -> bool:
        return self._caller.setdefault(None, caller) is caller

    def _rejoin(self) -> bool:
        """Joins again if the agent has hung up. Returns False once the session has ended for good."""
        with self._rejoining:
            if self._end_reason or not self._enter(self):
                return not self._end_reason
            try:
                if self._channel is not None and self._channel[0].hung_up():
                    if self._channel[1].uses_cuda:
                        self._old_window = self._channel[1]
                    with contextlib.suppress(errors.Error), self._dropping_on_error():
                        while True:  # An unread message may say that this rank was superseded.
                            self._note_error(error_for(self._channel[0].receive().failure))
                if self._needs_rejoin and not self._end_reason:
                    self._connect(self.timeout)
            finally:
                self.release(self)
        return not self._end_reason

    def _connect(self, timeout: float) -> tuple[Connection, Window]:
        connection = Connection(self.path, timeout)
        try:
            join = pb.Join(layout=self._binding.layout(), offloaded=self._binding.offloaded)
            join.MergeFrom(self._join)
            if self._binding.device >= 0:
                with contextlib.suppress(errors.Unavailable):  # The first call reports it.
                    join.device.CopyFrom(devices.identify(self._binding.device))
            joined, descriptor = connection.join(join, __version__, self._pod_token.read())
            window = Window(descriptor, joined.window_bytes, writable=self._writable)
            if joined.resource != self._join.resource:
                self._join.holds, self._join.resource = 0, joined.resource
            self._join.MergeFrom(pb.Join(resumed=True, group=joined.group, replica=joined.replica))
            self._transfer_timeout = joined.timeout_seconds
            self._channel, self._needs_rejoin = (connection, window), False
        except BaseException as error:
            self._note_error(error)
            connection.close()
            self._channel = None
            raise
        return connection, window

    def _start_call(self, call: pb.Call, deadline: float) -> pb.Call:
        binding = self._binding
        try:
            binding.refresh()
        except errors.LayoutError:
            # Neither call needs the memory yet: before_update may bring it back, and wait serves if it can.
            if not binding.offloaded and call.kind != pb.Call.WAIT:
                raise
        if self._channel is None:
            binding.accept_layout()
        left = max(round(deadline - time.monotonic(), 1), _LEAST_TIMEOUT)
        _, window = self._channel or self._connect(left)
        message = pb.ToAgent(call=call)
        if call.kind == pb.Call.UPDATE and self._join.holds == self._digest.version != 0:
            message.call.digest.CopyFrom(self._digest)
        message.call.offloaded = binding.offloaded or not binding.has_views
        if not message.call.offloaded:
            window.announce(binding.bound().table, message.call)
        # The coordinator does not hear of an ATTACH, so changes are reported with the next call.
        news = call.kind != pb.Call.ATTACH
        if news:
            self._hooks.before_call(message.call)
        message.call.moved, changed = news and binding.moved, news and binding.changed
        if changed:
            message.call.layout.CopyFrom(binding.present_layout())

        self._send(message.call)
        if news:
            binding.accept()
        window.bind(binding.bound())
        if call.kind in (pb.Call.RESET, pb.Call.RESTORE):
            self._join.holds = 0
        self._guard.start_call(serving=call.kind == pb.Call.SERVE)
        self._join.publishes = max(self._join.publishes, call.publishes)
        return message.call

    def _send(self, call: pb.Call) -> None:
        """Returns once the agent has taken the call."""
        assert self._channel is not None
        connection, window = self._channel
        data = framed(pb.ToAgent(call=call))
        with self._dropping_on_error():
            self._unfinished = True
            connection.set_timeout(self.timeout)
            connection.send_framed(data)
            answer = _receive(connection, window)
            if answer.WhichOneof("body") not in ("progress", "failure"):
                raise errors.Unavailable(f"the agent at {self.path} sent a message out of turn.")
        if answer.HasField("failure"):
            self._unfinished = False
            raise self._note_error(error_for(answer.failure))
        self._transfer_timeout = answer.progress.timeout_seconds

    def _copy(self, batch: pb.Batch, window: Window, raised: list[Exception]) -> bytes:
        """Runs one list, and returns the acknowledgement ready to send."""
        try:
            if not raised:
                self._binding.hold()
                if batch.writes:
                    self._binding.note_write()
                window.run(batch)
                return _slot_ack(batch.slot)
        except Exception as error:
            raised.append(error)
        return framed(pb.ToAgent(ack=pb.Ack(slot=batch.slot, error=_describe(raised[0]))))

    def _answer_hook(self, message: pb.ToRank, window: Window, raised: list[Exception]) -> pb.Ack:
        if not message.HasField("hook"):
            raise errors.Unavailable(f"the agent at {self.path} sent a message out of turn.")
        ack = pb.Ack(hook=True)
        try:
            if message.hook.HasField("map_device"):
                if reason := self._map_device(message.hook.map_device, window):
                    ack.not_mapped = reason
            elif not raised:
                self._run_hook(message.hook, ack, window)
        except Exception as error:
            raised.append(error)
        if raised:
            ack.error = _describe(raised[0])
        return ack

    def _map_device(self, hook: pb.Hook.MapDevice, window: Window) -> str:
        """Maps a device window. A failure is returned and not raised, as the host window still works."""
        assert self._channel is not None
        window.drop_device()
        try:
            if hook.HasField("window"):
                with self._channel[0].later_descriptor() as descriptor:
                    window.map_device(hook.window, descriptor)
        except Exception as error:
            return _describe(error)
        return ""

    def _run_hook(self, hook: pb.Hook, ack: pb.Ack, window: Window) -> None:
        if hook.HasField("before_update"):
            self._join.holds = 0
        window.unbind()
        try:
            if hook.HasField("measure") and self._measure is not None:
                self._measure(hook.measure, window, ack.measured)
            else:
                self._hooks.handle(hook, ack)
        finally:
            window.bind(self._binding.bound())

    def _note_error(self, error: BaseException) -> BaseException:
        if isinstance(error, Superseded):
            self._end_reason = str(error)
        if isinstance(error, errors.CheckError):
            self._join.holds = 0
        return error

    @contextlib.contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        """A call that is left half-way leaves the connection in no known state."""
        try:
            yield
        except Exception as error:
            self._needs_rejoin = isinstance(error, Disconnected)
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._channel is not None:
            self._channel[0].close()
            self._channel = None
        self._unfinished = False
