"""A trainer's and an engine's rank, which use the public API and say what came of each call."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import weightsync
from chaos.weights import Layout, Memory, Model
from weightsync._proto import window_pb2 as pb
from weightsync._rank.window import Window

Call = Literal["join", "publish", "wait", "serve", "update", "offload", "close"]

_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_SERVE_SECONDS = 0.3
_COPIES_IN_HALF_A_BATCH = 3


@dataclass(frozen=True)
class Placement:
    replica: str | None
    """None for the trainer."""
    socket: str
    rank: int = 0
    world_size: int = 1
    layout: Layout = Layout()  # noqa: RUF009 (it is frozen)
    step: int = 0
    """Of the checkpoint that the rank starts from."""


@dataclass(frozen=True)
class Order:
    call: Call
    number: int = 0
    """The step to publish, or the version to wait for."""
    halt_at: int = 0
    """Stand still before this copy of the call. An engine counts from `before_update`."""


@dataclass(frozen=True)
class Outcome:
    order: Order
    began: float
    ended: float
    report: weightsync.Report | None = None
    error: str = ""
    foreign: bool = False
    """Whether the error is not a `weightsync.Error`."""
    difference: str = ""
    """How the rank's bytes differ from what the call says that they are."""

    def __str__(self) -> str:
        said = self.error or "done"
        if report := self.report:
            said = f"version {report.version}, step {report.step}, {report.mode} {report.reason}".rstrip()
        return f"{self.order.call}({self.order.number or ''}) in {self.ended - self.began:.2f} s: {said}"


def shards(memory: Memory) -> list[weightsync.Shard]:
    return [
        weightsync.Shard(
            name,
            torch.from_numpy(array).view(_DTYPES[array.itemsize]),
            [axis.start for axis in memory.boxes[name]],
            memory.model.shapes[name],
        )
        for name, array in memory.arrays.items()
    ]


class _Tripwire(TorchFunctionMode):
    """A call lasts milliseconds, so a fault that is only timed would seldom land inside its work.

    It halts at a copy of the portable executor's, which is inside a batch, or else at an end of a batch.
    """

    def __init__(self, halt: Callable[[], object]) -> None:
        super().__init__()
        self._halt = halt
        self.copies_left = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.copy_, torch.Tensor.scatter_add_):
            self._count(1)
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        def run(window: Window, batch: pb.Batch) -> None:
            copies = 0 if window.executor == "torch" else _COPIES_IN_HALF_A_BATCH
            self._count(copies)
            real(window, batch)
            self._count(copies)

        real = Window.run
        with self, mock.patch.object(Window, "run", run):
            yield

    def _count(self, copies: int) -> None:
        before, self.copies_left = self.copies_left, self.copies_left - copies
        if before > 0 >= self.copies_left:
            self._halt()


class Rank:
    """`halt` is called where an order says to stand still."""

    def __init__(self, model: Model, placement: Placement, halt: Callable[[], object] = lambda: None) -> None:
        self.memory = Memory(model, placement.layout, placement.rank, placement.step)
        self._placement = placement
        self._step = placement.step  # of the weights that the rank last had whole
        self._whole = True  # whether it must have them still
        self._tripwire = _Tripwire(halt)
        self._halt_at = 0
        self._member: weightsync.Publisher | weightsync.Subscriber | None = None

    def handle(self, order: Order) -> Outcome:
        self._halt_at = order.halt_at
        self._tripwire.copies_left = order.halt_at if order.call == "publish" else 0
        if order.call == "publish":
            self.memory.load(order.number)
            self._step = order.number
        began = time.monotonic()
        try:
            with self._tripwire.armed() if order.halt_at else contextlib.nullcontext():
                report = self._call(order)
        except weightsync.Error as error:
            ended = time.monotonic()
            # Only an update may leave the memory in doubt.
            intact = self._placement.replica is None or (order.call == "offload" and self._whole)
            self._whole &= order.call != "update"
            difference = self.memory.difference(self._step) if intact else ""
            return Outcome(
                order, began, ended, error=f"{type(error).__name__}: {error}", difference=difference
            )
        except Exception:
            return Outcome(order, began, time.monotonic(), error=traceback.format_exc(), foreign=True)
        ended = time.monotonic()

        # Version 0 says that there is nothing to take, so the engine must have what it had before.
        if order.call == "update" and report is not None and report.version and report.step is not None:
            self._step = report.step
        difference = self.memory.difference(self._step) if order.call in ("publish", "update") else ""
        if order.call == "offload":
            self.memory.discard()
        self._whole = {"update": True, "offload": False}.get(order.call, self._whole)
        return Outcome(order, began, ended, report, difference=difference)

    def _call(self, order: Order) -> weightsync.Report | None:
        match order.call, self._member:
            case "join", None:
                self._member = self._join()
            case "publish", weightsync.Publisher() as publisher:
                return publisher.publish(order.number)
            case "wait", weightsync.Publisher() as publisher:
                publisher.wait(order.number)
            case "serve", weightsync.Publisher() as publisher:
                with publisher.serving():
                    time.sleep(_SERVE_SECONDS)
            case "update", weightsync.Subscriber() as subscriber:
                return subscriber.update(order.number or None)
            case "offload", weightsync.Subscriber() as subscriber:
                subscriber.offload()
            case "close", member:
                if member is not None:
                    member.close()
                self._member = None
            case _:
                raise ValueError(f"{self._placement} cannot {order.call} now")
        return None

    def _join(self) -> weightsync.Publisher | weightsync.Subscriber:
        placement = self._placement
        place: dict[str, Any] = {
            "rank": placement.rank,
            "world_size": placement.world_size,
            "socket": placement.socket,
        }
        if placement.replica is None:
            return weightsync.Publisher(shards(self.memory), **place)
        return weightsync.Subscriber(
            shards(self.memory), replica=placement.replica, before_update=self._begin_counting, **place
        )

    def _begin_counting(self) -> None:
        self._tripwire.copies_left = self._halt_at
