"""Stands between an operator and the real API server, and injects the faults that are hard to provoke."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class ApiProxyDouble(ThreadingHTTPServer):
    """`expiry` is how watches from before the last `expire` fail: as an HTTP "status" or as an "event"."""

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.plane = plane
        self.trust = ssl.create_default_context(cafile=plane.authority.certificate)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plane.tls / "tls.crt", plane.tls / "tls.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.server_port)}
        self.seen = []  # (time, method, path, token, code)
        self.deaf = False  # whether watch events are dropped
        self.throttles = lambda method, path: False
        self.expiry, self.expired = None, set()
        self.watches = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def expire(self, form):
        """Ends the watches, and fails each collection's later ones until it has been listed again."""
        # The server's cache of pods is as old as its store, so no version is too old for that one.
        paths = {path for path, _ in self.watches if form == "status" or path.endswith("/weightsyncs")}
        self.expiry, self.expired = form, paths
        self.end_watches()
        self.deaf = False

    def end_watches(self):
        watches, self.watches = self.watches, []
        for _, upstream in watches:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)

    def handle_error(self, request, address):
        """Operators hang up when they please."""

    def __exit__(self, *_):
        self.shutdown()
        self.end_watches()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, path = self.server, self.path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        collection, watch = urlsplit(path).path, "watch=true" in path
        if proxy.throttles(self.command, path):
            return self.answer(429, [b"Too many requests, please try again later.\n"], {"Retry-After": "1"})
        if not watch:
            proxy.expired.discard(collection)
        elif collection in proxy.expired and proxy.expiry == "status":
            return self.answer(
                410, [json.dumps({"kind": "Status", "code": 410, "message": "too old"}).encode()]
            )
        elif collection in proxy.expired:
            path = re.sub(r"resourceVersion=\d+", "resourceVersion=1", path)  # The real server says the rest.

        upstream = http.client.HTTPSConnection(proxy.plane.host, proxy.plane.port, context=proxy.trust)
        with contextlib.closing(upstream):
            upstream.request(self.command, path, body, dict(self.headers))
            if watch:
                proxy.watches.append((collection, upstream.sock))
            response = upstream.getresponse()
            self.answer(response.status, self.events(response) if watch else [response.read()])

    def events(self, response):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for line in response:
                if not self.server.deaf:
                    yield from (line[:50], line[50:])  # Chunks need not line up with events.

    def answer(self, code, chunks, headers=None):
        self.server.seen.append(
            (time.monotonic(), self.command, self.path, self.headers["Authorization"], code)
        )
        self.send_response(code)
        for name, value in {"Transfer-Encoding": "chunked", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass

    do_GET = do_PUT = do_POST = do_PATCH = forward
