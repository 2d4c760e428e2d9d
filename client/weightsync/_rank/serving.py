"""Reads a trainer's weights for its agent, on a thread of its own."""

import logging
import threading
import time

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.connection import Superseded
from weightsync._rank.session import Session

_log = logging.getLogger("weightsync")


class Serving:
    """`stop` tidies up after a `start` or a `stop` that was interrupted at any point."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread: threading.Thread | None = None
        self._started = False
        self._stopped = self._finished = False
        self._owner: dict[None, str] = {}  # whether the thread or `stop` is to end the call
        # An Event or a join that is interrupted can be left in a wrong state, and a bare lock cannot.
        self._done = threading.Lock()
        self._done.acquire()
        self.error: BaseException | None = None
        """The first error that is not transient."""

    @property
    def running(self) -> bool:
        return self._started and not self._stopped

    def start(self) -> None:
        call = self._session.begin(pb.Call(kind=pb.Call.SERVE), self)
        self._thread = threading.Thread(target=self._run, args=[call], name="weightsync-serving", daemon=True)
        self._thread.start()
        self._started = True

    def stop(self) -> None:
        session, self._stopped = self._session, True
        if session.inherited or self._finished:
            return
        if not self._started and self._owner.setdefault(None, "stop") == "stop":
            return session.release(self)
        session.stop_serving()
        # The garbage collector may end a block that was abandoned, on any thread.
        if threading.current_thread() is not self._thread and not self._await(session.timeout):
            session.hang_up()
            self._await(threading.TIMEOUT_MAX)
            self.error = errors.Timeout(
                f"the agent at {session.path} did not end serving within {session.timeout:g} s."
            )

    def _await(self, seconds: float) -> bool:
        return self._finished or self._done.acquire(timeout=seconds)

    def _run(self, call: pb.Call) -> None:
        if self._owner.setdefault(None, "thread") != "thread":
            return
        try:
            # An agent that was lost has lost its plan too, so it can serve only after the next publish.
            while self._serve() and not self._stopped and self._session.connected:
                time.sleep(0.01)
                self._session.repeat(call)
        except BaseException as error:
            self._note(error)
        finally:
            self._session.release(self)
            self._finished = True
            self._done.release()

    def _serve(self) -> bool:
        """Returns whether the memory may still be read."""
        try:
            self._session.finish(until_stopped=True)
        except Exception as error:
            self._note(error)
            return not isinstance(error, errors.LayoutError)
        return True

    def _note(self, error: BaseException) -> None:
        if isinstance(error, errors.Unavailable | errors.Timeout) and not isinstance(error, Superseded):
            _log.warning("Serving was interrupted: %s", error)
        else:
            self.error = self.error or error
