"""The Unix socket to the node's agent."""

import contextlib
import math
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.pod_token import PodToken
from weightsync.report import check_from_message
from weightsync.version import PROTOCOL

MAX_MESSAGE_BYTES = 256 << 20
# The agent answers a hello at once, and a join as soon as its coordinator has.
HANDSHAKE_SECONDS = 15.0
# The agent enforces the timeout and knows who was awaited. The client waits this much longer, and so
# gives up only on an agent that is frozen.
GRACE_SECONDS = 4.0

_LENGTH = struct.Struct("<I")
_ROOM_FOR_DESCRIPTOR = socket.CMSG_LEN(struct.calcsize("i"))


class Disconnected(errors.Unavailable):
    """The agent closed the connection between two messages."""


class Superseded(errors.Unavailable):
    """Another process has taken this rank's place."""


_ERRORS: dict[int, type[errors.Error]] = {
    pb.Failure.SPEC: errors.SpecError,
    pb.Failure.LAYOUT: errors.LayoutError,
    pb.Failure.CHECK: errors.CheckError,
    pb.Failure.BUDGET: errors.BudgetError,
    pb.Failure.TIMEOUT: errors.Timeout,
    pb.Failure.SUPERSEDED: Superseded,
}


def error_for(failure: pb.Failure) -> errors.Error:
    error = _ERRORS.get(failure.kind, errors.Unavailable)(failure.message)
    if isinstance(error, errors.CheckError) and failure.HasField("check"):
        error.report = check_from_message(failure.check)
    return error


def framed(message: pb.ToAgent) -> bytes:
    body: bytes = message.SerializeToString()
    if len(body) > MAX_MESSAGE_BYTES:
        raise errors.LayoutError(f"the layout takes {len(body)} bytes; the limit is {MAX_MESSAGE_BYTES}.")
    return _LENGTH.pack(len(body)) + body


def _close(channel: socket.socket, descriptors: list[int]) -> None:
    channel.close()
    while descriptors:
        os.close(descriptors.pop())


def _advice(path: str) -> str:
    if PodToken().mounted and os.path.isdir(os.path.dirname(path)):
        return (
            "The agent of this pod's node is restarting, or the node has none. "
            "`kubectl describe weightsync` says which."
        )
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return (
            "This pod lacks the agent's socket. Create it with the label `weightsync.io/sync: NAME`, or with "
            "the two volumes that docs/kubernetes.md shows. Without the chart, start an agent in the pod."
        )
    return "Start one, or use weightsync.local(); socket= or WEIGHTSYNC_SOCKET says where it is."


class Connection:
    """Length-prefixed messages. One thread receives; any may send."""

    def __init__(self, path: str, timeout: float = math.inf) -> None:
        """`timeout` shortens the wait for the agent's first answers."""
        self.path = path
        self._received = bytearray()
        self._descriptors: list[int] = []
        self._sending = threading.Lock()
        try:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        except OSError as error:
            raise errors.Unavailable(f"cannot open a socket to the agent: {error.strerror}.") from None
        # Unlike `__del__`, this does not run while the interpreter takes its modules apart.
        weakref.finalize(self, _close, self._socket, self._descriptors).atexit = False
        self._socket.settimeout(min(HANDSHAKE_SECONDS, timeout))
        try:
            self._socket.connect(path)
        except (OSError, ValueError) as error:
            self._socket.close()
            raise errors.Unavailable(
                f"no agent answers at {path}: {getattr(error, 'strerror', None) or error}. {_advice(path)}"
            ) from None
        _open.add(self)

    def greet(self, release: str, pod_token: bytes) -> None:
        self.send(pb.ToAgent(hello=pb.Hello(protocol=PROTOCOL, release=release, pod_token=pod_token)))
        welcome = self.expect("welcome").welcome
        if welcome.protocol != PROTOCOL:
            raise errors.Unavailable(
                f"the client (release {release!r}) speaks protocol {PROTOCOL}, and the agent (release "
                f"{welcome.release!r}) speaks protocol {welcome.protocol}. Upgrade the older one."
            )

    def join(self, join: pb.Join, release: str, pod_token: bytes = b"") -> tuple[pb.Joined, int]:
        """Returns the agent's answer, and the window's descriptor, which lasts until `close`."""
        self.greet(release, pod_token)
        self.send(pb.ToAgent(join=join))
        joined = self.expect("joined").joined
        if len(self._descriptors) != 1:
            raise errors.Unavailable(
                f"the window of the agent at {self.path} did not arrive. Is this process out of descriptors?"
            )
        return joined, self._descriptors[0]

    @contextlib.contextmanager
    def later_descriptor(self) -> Iterator[int]:
        """The descriptor that came with a hook or a share. It pins memory, so it is closed afterwards."""
        if len(self._descriptors) < 2:
            raise errors.Unavailable(
                "a descriptor from the agent did not arrive. Is this process out of descriptors?"
            )
        descriptor = self._descriptors.pop(1)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: pb.ToAgent) -> None:
        self.send_framed(framed(message))

    def send_framed(self, data: bytes) -> None:
        try:
            with self._sending:
                self._socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            pass  # An agent that has hung up may have said why, so it is for `receive` to report.

    def receive(self) -> pb.ToRank:
        self._fill(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(self._received)
        if length > MAX_MESSAGE_BYTES:
            raise errors.Unavailable(
                f"a message from the agent at {self.path} is oversized: it has {length} bytes, and the limit "
                f"is {MAX_MESSAGE_BYTES}."
            )
        end = _LENGTH.size + length
        self._fill(end)
        body = bytes(self._received[_LENGTH.size : end])
        del self._received[:end]
        try:
            return pb.ToRank.FromString(body)
        except DecodeError:
            raise errors.Unavailable(f"a message from the agent at {self.path} is malformed.") from None

    def hung_up(self) -> bool:
        """Whether the agent has ended the connection. What it said before can still be received."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def hang_up(self) -> None:
        """Ends the connection, also for a thread that is waiting in `receive`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def leave(self) -> None:
        """Gives the agent a moment to see the rank go, so that what the caller does next comes after."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(1.0)
            self._socket.recv(1)

    def close(self) -> None:
        _close(self._socket, self._descriptors)

    def expect(self, kind: str) -> pb.ToRank:
        message = self.receive()
        if message.HasField("failure"):
            raise error_for(message.failure)
        if message.WhichOneof("body") != kind:
            raise errors.Unavailable(f"what answers at {self.path} is not a WeightSync agent.")
        return message

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            try:
                chunk = self._read()
            except TimeoutError:
                raise errors.Timeout(
                    f"the agent at {self.path} said nothing for {self._socket.gettimeout():g} s."
                ) from None
            except OSError:
                chunk = b""
            if not chunk and self._received:
                raise errors.Unavailable(
                    f"a message from the agent at {self.path} was truncated after {len(self._received)} of "
                    f"{size} bytes."
                )
            if not chunk:
                raise Disconnected(f"the agent at {self.path} closed the connection.")
            self._received += chunk

    def _read(self) -> bytes:
        chunk, extras, _, _ = self._socket.recvmsg(1 << 16, _ROOM_FOR_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC)
        for level, kind, data in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._descriptors += memoryview(data).cast("i")
        return chunk


_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked worker that kept the socket would hide its parent's death from the agent.
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
