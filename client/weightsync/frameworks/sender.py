"""One rank of a trainer. It is the part of a driven sync that is the same for every framework."""

import contextlib

from weightsync import errors
from weightsync.publisher import Publisher
from weightsync.report import Report


class Sender:
    """Every rank takes each step in turn, and goes on only once it has succeeded on all of them."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._serving = contextlib.ExitStack()

    @property
    def timeout(self) -> float:
        return self._publisher.timeout

    def reach_agent(self) -> None:
        """Fails early if this rank's agent is away, so the other ranks do not time out in `publish`."""
        self._publisher.ping()

    def publish(self, step: int | None) -> Report:
        return self._publisher.publish(step, will_serve=True)

    def wait(self, version: int) -> None:
        with contextlib.suppress(errors.Timeout):  # Its own update will say what is wrong with that replica.
            self._publisher.wait(version, staged=True)

    def serve(self) -> None:
        self._serving.enter_context(self._publisher.serving())

    def close(self) -> None:
        """Ends the serving. If the loss of an agent has mattered, an engine's update says so."""
        with contextlib.suppress(errors.Unavailable, errors.Timeout):
            self._serving.close()
