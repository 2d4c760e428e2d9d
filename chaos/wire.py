"""A proxy that flips bits inside the frames that one host receives, and leaves all other bytes alone."""

import asyncio
import contextlib
import random
import re
import socket
import struct

from chaos.processes import FORK, Child

PORT = 7500
MARK = 1
"""On the proxy's own connections, so that they are not led back to it."""

_SO_ORIGINAL_DST = 80
_HTTP2_HEADER_BYTES = 9
_HTTP2_DATA = 0
# See docs/formats.md.
_FRAME_START = re.compile(rb"WSYN\x02\x00[\x00-\x02][\x01\x02\x04\x08]")
_HEADER = struct.Struct("<6xBB32xII")


def _frame_end(data: bytearray, start: int) -> int:
    """The least that the frame reaches to, or the end of `data` if that comes first."""
    try:
        encoding, width, elements, count = _HEADER.unpack_from(data, start)
    except struct.error:
        return len(data)
    # A gap takes a bit at least, and so does a sign.
    payload = (elements * width, count // 4, count // 8)[encoding]
    return min(start + _HEADER.size + int(payload), len(data))


def damage(data: bytearray, chance: random.Random) -> bool:
    """Flips one bit of one frame that starts in `data`, if there is any."""
    starts = [match.start() for match in _FRAME_START.finditer(data)]
    if not starts:
        return False
    start = chance.choice(starts)
    end = _frame_end(data, start)
    if chance.random() < 0.3:  # Left to its size, the header would hardly ever be hit.
        end = min(end, start + _HEADER.size)
    data[chance.randrange(start, end)] ^= 1 << chance.randrange(8)
    return True


class Proxy:
    """Listens in the present network namespace, for connections that nftables redirects to it."""

    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        # Each has one writer, so neither needs a lock.
        self._wanted, self._hits = FORK.RawValue("q"), FORK.RawValue("q")
        with socket.create_server(("127.0.0.1", PORT)) as listener:
            self.child = Child(lambda: asyncio.run(self._serve(listener)))

    @property
    def hits(self) -> int:
        """The frames damaged so far."""
        return int(self._hits.value)

    def damage_next(self, frames: int) -> None:
        self._wanted.value = self.hits + frames

    async def _serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._connect, sock=listener, limit=1 << 20)).serve_forever()

    async def _connect(self, requests: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
        original = caller.get_extra_info("socket").getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        port, address = struct.unpack_from("!2xH4s", original)
        with contextlib.closing(caller), socket.socket() as onward, contextlib.suppress(OSError):
            onward.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
            onward.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            onward.setblocking(False)
            caller.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_connect(onward, (socket.inet_ntoa(address), port))
            answers, callee = await asyncio.open_connection(sock=onward.dup(), limit=1 << 20)
            # Either direction ends the other, by closing the connection that the other reads.
            await asyncio.gather(self._pass(requests, callee), self._tamper(answers, caller))

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                writer.write(data)
                await writer.drain()

    async def _tamper(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Follows HTTP/2, whose own headers may lie in the middle of a frame."""
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                header = await reader.readexactly(_HTTP2_HEADER_BYTES)
                body = bytearray(await reader.readexactly(int.from_bytes(header[:3], "big")))
                if header[3] == _HTTP2_DATA and self.hits < self._wanted.value:
                    self._hits.value += damage(body, self._chance)
                writer.write(header + body)
                await writer.drain()
