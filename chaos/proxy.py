"""A proxy for one host's calls to other agents, which flips bits in their answers when it is told to."""

import contextlib
import random
import socket
import struct
import threading

from chaos import wire
from chaos.processes import FORK, Child
from chaos.wire import Part

PROXY_PORT = 7500
MARK = 1
"""On the proxy's own connections, so that they are not led back to it."""

_SO_ORIGINAL_DST = 80
# Messages come before the slices that they announce, and would otherwise take nearly every hit.
_MESSAGE_CHANCE = 0.1


class Proxy:
    """Listens in the present network namespace, for connections that nftables redirects to it.

    One to any port but `agent_port` is taken to be libfabric's.
    """

    def __init__(self, seed: int, agent_port: int) -> None:
        self._chance, self._agent_port, self._lock = random.Random(seed), agent_port, threading.Lock()
        # Each is written by only one of the two processes, so they need no lock between them.
        self._wanted, self._hits = FORK.RawValue("q"), FORK.RawValue("q")
        self._passed = {part: FORK.RawValue("q") for part in Part}
        with socket.create_server(("127.0.0.1", PROXY_PORT)) as listener:
            self.child = Child(lambda: self._serve(listener))

    @property
    def hits(self) -> int:
        """The bits flipped so far."""
        return int(self._hits.value)

    @property
    def passed(self) -> set[Part]:
        """The kinds of answer that have come through."""
        return {part for part, count in self._passed.items() if count.value}

    def damage_next(self, count: int) -> None:
        self._wanted.value = self.hits + count

    def _serve(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._connect, args=[listener.accept()[0]], daemon=True).start()

    def _connect(self, caller: socket.socket) -> None:
        with caller, socket.socket() as callee, contextlib.suppress(OSError):
            port, address = struct.unpack_from(
                "!2xH4s", caller.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            )
            callee.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
            for end in caller, callee:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            callee.connect((socket.inet_ntoa(address), port))
            wire.relay(caller, callee, self._tamper, fabric=port != self._agent_port)

    def _tamper(self, part: Part, data: bytearray) -> None:
        with self._lock:
            self._passed[part].value += 1
            if self.hits >= self._wanted.value:
                return
            if part in (Part.SLICE, Part.FABRIC):
                # libfabric's own headers may lie anywhere in a frame's payload.
                self._hits.value += wire.damage(data, self._chance, header_only=part is Part.FABRIC)
            elif part is Part.SLICE_RECORD or self._chance.random() < _MESSAGE_CHANCE:
                wire.flip(data, 0, len(data), self._chance)
                self._hits.value += 1
