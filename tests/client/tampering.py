"""A loopback proxy in front of one agent, which flips a bit in frames that the agent sends."""

import contextlib
import socket
import threading

from chaos import wire

# In the header's base fingerprint. See docs/formats.md.
DAMAGED_BYTE = 24


class Tamperer:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target, self._left, self._lock = (host, int(port)), 0, threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def damage(self, frames):
        with self._lock:
            self._left = frames

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[caller], daemon=True).start()

    def _serve(self, caller):
        with caller, contextlib.suppress(OSError), socket.create_connection(self._target) as agent:
            for end in (caller, agent):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire.relay(caller, agent, self._tamper)

    def _tamper(self, part, data):
        with self._lock:
            for start in wire.frame_starts(data) if self._left else ():
                if self._left and start + DAMAGED_BYTE < len(data):
                    data[start + DAMAGED_BYTE] ^= 1
                    self._left -= 1
