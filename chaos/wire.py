"""What agents send each other, as far as it takes to damage weights and leave all other bytes alone."""

import contextlib
import io
import random
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from enum import Enum

# See docs/formats.md.
_PREAMBLE_BYTES = 6
_MESSAGE = struct.Struct("<I")
_SLICE = struct.Struct("<12xI")
_FRAME_START = re.compile(rb"WSYN\x02\x00[\x00-\x02][\x01\x02\x04\x08]")
_FRAME = struct.Struct("<6xBB32xII")
_TLS_RECORD = struct.Struct("!3xH")
_READ_BYTES = 1 << 20


class Part(Enum):
    """A run of bytes that an agent answers with, without the header that gives its length."""

    SLICE = "slices"
    SLICE_RECORD = "TLS records of slices"
    MESSAGE_RECORD = "TLS records of messages"
    FABRIC = "reads of libfabric's stream"


Tamper = Callable[[Part, bytearray], object]
"""May change the bytes in place, but not their number."""


def flip(data: bytearray, start: int, end: int, chance: random.Random) -> None:
    data[chance.randrange(start, end)] ^= 1 << chance.randrange(8)


def frame_starts(data: bytearray) -> list[int]:
    return [match.start() for match in _FRAME_START.finditer(data)]


def damage(data: bytearray, chance: random.Random, *, header_only: bool = False) -> bool:
    """Flips one bit of one frame that starts in `data`, if there is any."""
    if not (starts := frame_starts(data)):
        return False
    start = chance.choice(starts)
    end = _frame_end(data, start)
    if header_only or chance.random() < 0.3:  # Left to its size, the header would hardly ever be hit.
        end = min(end, start + _FRAME.size)
    flip(data, start, end, chance)
    return True


def _frame_end(data: bytearray, start: int) -> int:
    """The least that the frame reaches to, or the end of `data` if that comes first."""
    try:
        encoding, width, elements, count = _FRAME.unpack_from(data, start)
    except struct.error:
        return len(data)
    # A gap takes a bit at least, and so does a sign.
    payload = (elements * width, count // 4, count // 8)[encoding]
    return min(start + _FRAME.size + int(payload), len(data))


def relay(caller: socket.socket, callee: socket.socket, tamper: Tamper, *, fabric: bool = False) -> None:
    """Passes a connection on until either side ends it. It is to an agent's port, unless it is `fabric`."""
    with caller.makefile("rb") as requests, callee.makefile("rb") as answers:
        preamble = b""
        with contextlib.suppress(OSError):
            if not fabric:  # A caller of gRPC, too, speaks first and says more than this.
                callee.sendall(preamble := requests.read(_PREAMBLE_BYTES))
        asking = threading.Thread(target=_send, args=[_reads(requests), callee, caller], daemon=True)
        asking.start()
        _send(_fabric(answers, tamper) if fabric else _answers(preamble, answers, tamper), caller, callee)
        asking.join()


def _send(chunks: Iterator[bytes], target: socket.socket, source: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for chunk in chunks:
            target.sendall(chunk)
    for end in target, source:  # This ends the other direction too.
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _reads(stream: io.BufferedReader) -> Iterator[bytes]:
    while data := stream.read1(_READ_BYTES):
        yield data


def _fabric(stream: io.BufferedReader, tamper: Tamper) -> Iterator[bytes]:
    for data in map(bytearray, _reads(stream)):
        tamper(Part.FABRIC, data)
        yield bytes(data)


def _answers(preamble: bytes, stream: io.BufferedReader, tamper: Tamper) -> Iterator[bytes]:
    match preamble:
        case b"WSYB\x00D":
            yield _next(stream, _MESSAGE, lambda body: None)
            header, part = _SLICE, Part.SLICE
        case b"WSYB\x01D":
            header, part = _TLS_RECORD, Part.SLICE_RECORD
        case b"WSYB\x01Q":
            header, part = _TLS_RECORD, Part.MESSAGE_RECORD
        case _:
            yield from _reads(stream)
            return
    while data := _next(stream, header, lambda body: tamper(part, body)):
        yield data


def _next(stream: io.BufferedReader, header: struct.Struct, tamper: Callable[[bytearray], object]) -> bytes:
    """A header and the bytes that it announces, or as much of them as came before the end."""
    head = stream.read(header.size)
    if len(head) < header.size:
        return head
    if body := bytearray(stream.read(*header.unpack(head))):
        tamper(body)
    return head + body
