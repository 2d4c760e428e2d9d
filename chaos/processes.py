"""Children that are forked from this process, which spares each the seconds that importing torch takes."""

import ctypes
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from chaos.judge import Violation
from chaos.ranks import Order, Outcome, Placement, Rank
from chaos.weights import Model

FORK = multiprocessing.get_context("fork")

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1


class Child:
    """It ends with the thread that made it, however that ends, and even while it is frozen."""

    def __init__(self, main: Callable[[], object]) -> None:
        parent = os.getpid()

        def run() -> None:
            os.setsid()  # Ctrl-C is for the parent.
            _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                main()

        self._process = FORK.Process(target=run, daemon=True)
        self._process.start()

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def send_signal(self, number: signal.Signals) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


class RankProcess:
    """A `Rank` in a child. It answers each order with an `Outcome`, and before that with None if it halts."""

    def __init__(self, model: Model, placement: Placement) -> None:
        self.placement = placement
        self.name = f"{placement.replica or 'trainer'}[{placement.rank}]"
        self.order: Order | None = None
        """The one that has not been answered yet."""
        self.ordered_at = 0.0
        self.joined = False
        self._freezes: list[tuple[float, float]] = []
        self.pipe, theirs = FORK.Pipe()
        with theirs:
            self._child = Child(lambda: _serve(model, placement, theirs))

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return not self.pipe.closed

    @property
    def frozen(self) -> bool:
        return bool(self._freezes) and self._freezes[-1][1] == math.inf

    def post(self, order: Order) -> None:
        self.order, self.ordered_at = order, time.monotonic()
        self.pipe.send(order)

    def receive(self) -> Outcome | None:
        try:
            outcome: Outcome | None = self.pipe.recv()
        except (EOFError, OSError):
            raise Violation(f"{self.name} ended by itself") from None
        if outcome is not None:
            self.order = None
            self.joined |= outcome.order.call == "join" and not outcome.error
        return outcome

    def resume(self) -> None:
        """Lets it go on from a halt."""
        if self.alive:
            self.pipe.send(None)

    def freeze(self) -> None:
        self._freezes.append((time.monotonic(), math.inf))
        self._child.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._child.send_signal(signal.SIGCONT)
        self._freezes[-1] = self._freezes[-1][0], time.monotonic()

    def seconds_awake(self, start: float, end: float) -> float:
        return end - start - sum(max(0, min(end, to) - max(start, since)) for since, to in self._freezes)

    def kill(self) -> None:
        self._child.kill()
        self.pipe.close()
        self.order = None


def _serve(model: Model, placement: Placement, pipe: Connection) -> None:
    def halt() -> None:
        pipe.send(None)
        pipe.recv()

    torch.set_num_threads(1)  # The parent's OpenMP threads do not survive a fork.
    if placement.rank == 1:  # Only the portable executor can be halted half-way through a batch.
        os.environ["WEIGHTSYNC_EXECUTOR"] = "torch"
    rank = Rank(model, placement, halt)
    while True:
        pipe.send(rank.handle(pipe.recv()))
