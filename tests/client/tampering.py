"""A loopback proxy in front of one agent, which flips a bit in frames that the agent sends."""

import contextlib
import socket
import threading

MAGIC = b"WSYN\x02\x00"
# In the header's result fingerprint. See docs/formats.md.
DAMAGED_BYTE = 24


class Tamperer:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target, self._left = (host, int(port)), 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def damage(self, frames):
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
            threading.Thread(target=self._pass, args=[caller, agent], daemon=True).start()
            self._tamper(agent.makefile("rb"), caller)

    def _pass(self, caller, agent):
        with contextlib.suppress(OSError):
            while data := caller.recv(1 << 20):
                agent.sendall(data)
            agent.shutdown(socket.SHUT_WR)

    def _tamper(self, answers, caller):
        """Reads one HTTP/2 frame at a time, so that none of their own headers is hit."""
        with answers:
            while header := answers.read(9):
                body, start = bytearray(answers.read(int.from_bytes(header[:3], "big"))), 0
                while self._left and 0 <= (start := body.find(MAGIC, start)) < len(body) - DAMAGED_BYTE:
                    start += DAMAGED_BYTE
                    body[start] ^= 1
                    self._left -= 1
                caller.sendall(header + body)
