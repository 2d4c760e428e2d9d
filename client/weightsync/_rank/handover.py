"""Carries a call on from inside an engine's loader.

A loader is called once, and pulls its tensors from an iterator. So while it runs, it is that iterator which
answers the agent.
"""

from collections.abc import Callable, Iterator

from weightsync import errors
from weightsync._proto import window_pb2 as pb


class Handover:
    """`answer` carries a request out and acknowledges it, and returns False once the rank has failed."""

    def __init__(
        self, first: pb.ToRank, requests: Iterator[pb.ToRank], answer: Callable[[pb.ToRank], bool]
    ) -> None:
        self._unanswered: pb.ToRank | None = first
        self._requests = requests
        self._answer = answer
        self._session_error: BaseException | None = None

    def run(self, load: Callable[[Iterator[None]], None], raised: list[Exception]) -> None:
        """Adds the loader's exception to `raised`, unless the update had already been cut short."""
        try:
            load(self._batches())
        except Exception as error:
            if self._unanswered is not None:
                raised.append(error)
        # The session's error passed through the loader, which may have swallowed it.
        if self._session_error is not None:
            raise self._session_error
        if self._unanswered is not None:
            self._answer(self._unanswered)

    def _batches(self) -> Iterator[None]:
        while (request := self._unanswered) is not None:
            yield
            if request.hook.load_batch.last:
                return
            self._unanswered = None
            try:
                self._answer(request)
                self._unanswered = self._next_batch()
            except BaseException as error:
                self._session_error = error
                raise
        raise errors.Unavailable("the update was cut short, so the loader gets no more of this version.")

    def _next_batch(self) -> pb.ToRank | None:
        for request in self._requests:
            if request.hook.HasField("load_batch"):
                return request
            if not self._answer(request) or request.hook.HasField("abort_load"):
                break
        return None
