"""Calls an engine's routes, with a deadline, and turns its failures into WeightSync's errors."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

from weightsync import errors
from weightsync.frameworks.faults import EngineFault, EngineSilent, named_in

_MOST_REPLY_BYTES = 64 << 20
_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/[\w.~%/-]*)?", re.ASCII)


class Routes:
    """`missing` says what to do about a server that lacks a route."""

    def __init__(self, url: str, timeout: float, api_key: str | None, missing: Callable[[str], str]) -> None:
        if not isinstance(url, str) or not _URL.fullmatch(url):
            raise errors.SpecError("an engine's URL must be like http://host:8000, with no user or password.")
        if url.rstrip("/").endswith("/v1"):
            raise errors.SpecError(
                f"give the server's root, {url.rstrip('/').removesuffix('/v1')}, without /v1."
            )
        if not timeout > 0:
            raise errors.SpecError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise errors.SpecError("api_key must be printable ASCII with no spaces.")
        self.url, self._timeout, self._missing = url.rstrip("/"), timeout, missing
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self._headers["Authorization"] = f"Bearer {api_key}"
        # With no proxy and no redirects, the key goes to the engine alone.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def get(self, route: str) -> Any:
        return self._call(route, None)

    def post(self, route: str, body: object = None, **query: str) -> Any:
        return self._call(
            route + "?" * bool(query) + urllib.parse.urlencode(query), json.dumps(body or {}).encode()
        )

    def _call(self, route: str, data: bytes | None) -> Any:
        request = urllib.request.Request(self.url + route, data, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                status, reply = response.status, response.read(_MOST_REPLY_BYTES).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            if isinstance(cause := getattr(error, "reason", error), TimeoutError):
                raise EngineSilent(f"{route} did not answer within {self._timeout:g} s.") from None
            raise EngineFault(f"cannot call {route}: {cause}.") from None
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(reply)
        if status == 200:
            return reply
        message = _message(reply).partition("', please check the stack trace")[0]
        if named := named_in(message):
            raise named
        advice = f". {self._missing(route)}" if status == 404 else ""
        raise EngineFault(f"{route} answered {status}: {message[:2000]}{advice}")


def _message(reply: Any) -> str:
    while isinstance(reply, dict) and (
        inner := reply.get("error") or reply.get("message") or reply.get("detail")
    ):
        reply = inner
    return str(reply)
