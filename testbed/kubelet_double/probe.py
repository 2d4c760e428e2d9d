import http.client
import time
from contextlib import closing

from testbed.api import Object


class Probe:
    """An HTTP probe of one run of a container."""

    def __init__(self, spec: Object, ports: list[Object], ip: str, *, passing: bool) -> None:
        self._spec, self._ip = spec, ip
        port = spec["httpGet"]["port"]
        self._port = {entry.get("name"): entry["containerPort"] for entry in ports}.get(port, port)
        self._due = time.monotonic() + spec.get("initialDelaySeconds", 0)
        self._failures = 0
        self._passing = passing

    def passing(self) -> bool:
        """Probes if that is due. A failing probe is always due, so that tests need not wait a period."""
        if time.monotonic() >= self._due:
            self._failures = 0 if self._get() else self._failures + 1
            tolerated = self._passing and self._failures < self._spec["failureThreshold"]
            self._passing = self._failures == 0 or tolerated
            self._due = time.monotonic() + (self._spec["periodSeconds"] if self._passing else 0)
        return self._passing

    def _get(self) -> bool:
        try:
            with closing(
                http.client.HTTPConnection(self._ip, self._port, self._spec["timeoutSeconds"])
            ) as to:
                to.request("GET", self._spec["httpGet"]["path"])
                return 200 <= to.getresponse().status < 400
        except (OSError, http.client.HTTPException):
            return False
