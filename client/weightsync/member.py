"""What a trainer's and an engine's rank have in common: joining, and carrying a call through."""

import contextlib
import inspect
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from weightsync import errors, rejoin
from weightsync._proto import window_pb2 as pb
from weightsync.connection import Connection, Disconnected, Superseded, error_for
from weightsync.pod_token import PodToken
from weightsync.report import Report, from_message
from weightsync.version import __version__
from weightsync.views import Resolver, ShardInfo, Source
from weightsync.window import Window

# The agent enforces the timeout and knows who was awaited. The client waits this much longer, and so
# gives up only on an agent that is frozen.
GRACE_SECONDS = 4.0

Hooks = Mapping[int, Callable[[], object] | None]


def _layout(infos: tuple[ShardInfo, ...]) -> pb.Layout:
    layout = pb.Layout()
    for name, dtype, shape, offset, extent, view in infos:
        width = getattr(torch, dtype).itemsize
        layout.shards.add(
            name=name, dtype=dtype, width=width, shape=shape, offset=offset, extent=extent, view=view
        )
    return layout


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()


class Member:
    """A call is `begin` and then `finish`. After a lost connection, it joins again."""

    def __init__(self, source: Source, join: pb.Join, path: str, hooks: Hooks) -> None:
        self._writable = join.role == pb.Join.ENGINE
        # One rank of several may hold nothing. The agent checks that together they hold everything.
        self._resolver = Resolver(source, writable=self._writable, may_be_empty=join.world_size > 1)
        self._join = join
        self._join.token = secrets.randbits(64)
        self._path = path
        self._pod_token = PodToken()
        self._hooks = hooks
        self._link: tuple[Connection, Window] | None = None
        self._busy = threading.Lock()
        self._rejoining = threading.Lock()  # callers wait for a rejoin, and do not take it for a call
        self._orphaned = False  # whether the agent ended the last connection
        self._ended = ""  # why no more calls can be made
        self._timeout = 0.0
        self._torn = False  # whether writing began, and no update has succeeded since

        views = self._resolver.resolve()
        self._infos = views.infos
        self._addresses: Any = views.addresses
        self._join.strategy = views.strategy or ("plain" if isinstance(source, torch.nn.Module) else "")
        self._connect()
        rejoin.keep_trying(self._rejoin)

    @property
    def identity(self) -> pb.Join:
        return self._join

    @property
    def patience(self) -> float:
        return self._timeout + GRACE_SECONDS

    def call(self, call: pb.Call) -> Report:
        start = time.perf_counter()
        self.begin(call)
        return from_message(self.finish(), time.perf_counter() - start)

    def begin(self, call: pb.Call) -> None:
        """Returns once the agent has taken the call."""
        with self._rejoining:
            if not self._busy.acquire(blocking=False):
                raise errors.Unavailable(
                    "this rank is already inside a call. Give each thread an object of its own."
                )
        try:
            if self._ended:
                raise errors.Unavailable(self._ended)
            try:
                self._offer(call)
            except Disconnected:
                # The connection ended while the rank was idle: its agent may have restarted.
                if self._ended:
                    raise
                self._offer(call)
        except BaseException:
            self._release()
            raise

    def finish(self, *, until_stopped: bool = False) -> pb.Report:
        """Does what the agent asks until it reports."""
        assert self._link is not None
        connection, window = self._link
        # Once the rank's own code has raised, nothing more is copied, and that is the error to report.
        raised: list[Exception] = []
        try:
            with self._dropping_on_error():
                connection.set_timeout(None if until_stopped else self.patience)
                while (message := connection.receive()).WhichOneof("body") not in ("report", "failure"):
                    if not message.HasField("progress"):
                        connection.send(pb.ToAgent(ack=self._obey(message, window, raised)))
            if message.HasField("failure"):
                raise self._noted(error_for(message.failure))
            self._torn = False
            self._join.seen = max(self._join.seen, message.report.version)
            self._join.holds = message.report.version or self._join.holds
            return message.report
        except errors.Error:
            if not raised:
                raise
        finally:
            self._release()
        raise raised.pop()

    def stop_serving(self) -> None:
        if link := self._link:
            link[0].send(pb.ToAgent(stop=pb.Stop()))

    def hang_up(self) -> None:
        if link := self._link:
            link[0].hang_up()

    def close(self) -> None:
        self._ended = self._ended or "this rank has been closed."
        if self._rejoining.acquire(timeout=1):  # A rejoin that takes longer counts as a call.
            self._rejoining.release()
        if not self._busy.acquire(blocking=False):
            self.hang_up()  # The thread that is inside the call tidies up.
            return
        if self._link is not None:
            self._link[0].leave()
        self._release()

    def _rejoin(self) -> bool:
        """Returns whether there may be need again."""
        with self._rejoining:
            if self._ended or not self._busy.acquire(blocking=False):
                return not self._ended
            try:
                if self._link is not None and self._link[0].hung_up():
                    with contextlib.suppress(errors.Error), self._dropping_on_error():
                        while True:  # Its last words may be that this rank was superseded.
                            self._noted(error_for(self._link[0].receive().failure))
                if self._orphaned and not self._ended:
                    self._connect()
            finally:
                self._release()
        return not self._ended

    def _connect(self) -> tuple[Connection, Window]:
        connection = Connection(self._path)
        try:
            join = pb.Join(layout=_layout(self._infos))
            join.MergeFrom(self._join)
            joined, descriptor = connection.join(join, __version__, self._pod_token.read())
            window = Window(descriptor, joined.slots, joined.slot_bytes)
        except BaseException as error:
            self._noted(error)
            connection.close()
            raise
        self._join.MergeFrom(pb.Join(resumed=True, group=joined.group, replica=joined.replica))
        self._timeout = joined.timeout_seconds
        self._link, self._orphaned = (connection, window), False
        return self._link

    def _offer(self, call: pb.Call) -> None:
        views = self._resolver.resolve()
        if self._link is None:
            self._infos = views.infos
        connection, window = self._link or self._connect()
        message = pb.ToAgent(call=call)
        if self._torn:  # "Nothing has been published" is no answer for a half-written engine.
            message.call.version = max(call.version, 1)
        message.call.moved = views.addresses != self._addresses
        changed = views.infos != self._infos
        if changed:
            message.call.layout.CopyFrom(_layout(views.infos))
        window.bind(views.tensors)

        with self._dropping_on_error():
            connection.set_timeout(self.patience)
            connection.send(message)
            answer = connection.receive()
            if answer.WhichOneof("body") not in ("progress", "failure"):
                raise errors.Unavailable(f"the agent at {self._path} sent a message out of turn.")
        if answer.HasField("failure"):
            raise self._noted(error_for(answer.failure))
        if changed:
            window.forget_regions()
        self._infos, self._addresses = views.infos, views.addresses
        self._timeout = answer.progress.timeout_seconds
        self._join.publishes = max(self._join.publishes, call.publishes)

    def _obey(self, message: pb.ToRank, window: Window, raised: list[Exception]) -> pb.Ack:
        ack = pb.Ack(slot=message.batch.slot, hook=message.HasField("hook"))
        if not ack.hook:
            if not message.HasField("batch"):
                raise errors.Unavailable(f"the agent at {self._path} sent a message out of turn.")
            window.learn_regions(message.batch)
        try:
            if raised:
                pass
            elif ack.hook:
                ack.moved = self._run_hook(message.hook.kind, window)
            else:
                window.run(message.batch, writable=self._writable)
        except Exception as error:
            raised.append(error)
        if raised:
            ack.error = _describe(raised[0])
        return ack

    def _run_hook(self, kind: int, window: Window) -> bool:
        """Returns whether the tensors that are about to be written have moved."""
        self._torn, self._join.holds = True, 0
        hook = self._hooks[kind]
        if hook is None:
            return False
        window.unbind()
        if inspect.iscoroutine(result := hook()):
            result.close()
            raise errors.SpecError("a hook returned a coroutine, which update cannot await.")
        if kind != pb.Hook.BEFORE_UPDATE:
            return False
        views = self._resolver.resolve()
        if views.infos != self._infos:
            raise errors.LayoutError(
                "before_update changed the names, shapes or dtypes of the engine's tensors. Change them "
                "before calling update."
            )
        window.bind(views.tensors)
        moved: bool = views.addresses != self._addresses
        self._addresses = views.addresses
        return moved

    def _noted(self, error: BaseException) -> BaseException:
        if isinstance(error, Superseded):
            self._ended = str(error)
        if isinstance(error, errors.CheckError):
            self._join.holds = 0
        return error

    @contextlib.contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        """A call that is left half-way, by Ctrl-C for one, leaves the connection in no known state."""
        try:
            yield
        except BaseException as error:
            self._orphaned = isinstance(error, Disconnected)
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._link is not None:
            self._link[0].close()
            self._link = None

    def _release(self) -> None:
        if self._link is not None:
            self._link[1].unbind()
        if self._ended:
            self._disconnect()
        self._busy.release()
