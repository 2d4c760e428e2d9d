"""Publishes, and then takes each engine through pause, update, flush and resume."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from weightsync import arguments, errors
from weightsync.frameworks.receiver import Settings
from weightsync.publisher import Publisher
from weightsync.report import Report
from weightsync.rollouts.engine import ELSEWHERE, Engine

_Result = TypeVar("_Result")
# Rank 0's calls each have a deadline, so this only has to be longer than their sum.
_RANKS_WAIT = datetime.timedelta(hours=2)


@dataclasses.dataclass(frozen=True)
class Delivery:
    """It is the same on every trainer rank, except for `published`."""

    published: Report
    updated: Mapping[str, Sequence[Report]]
    """By engine, the report of each of its ranks."""
    failed: Mapping[str, errors.Error]
    """By engine. One that was paused stays so, until a later `sync` succeeds."""


class Driver:
    """Every trainer rank makes one, and calls `sync`. Change `engines` between calls as the fleet changes.

    `adapter` is the name under which engines serve the adapter, under `lora.mode: Adapter`. `sync` raises if
    more than `tolerate` engines fail. `process_group` is a gloo group of the trainer's ranks.
    """

    def __init__(
        self,
        publisher: Publisher,
        engines: Iterable[Engine],
        *,
        group: str | None = None,
        adapter: str | None = None,
        tolerate: int = 0,
        process_group: Any = None,
    ) -> None:
        self.publisher, self.engines = publisher, list(engines)
        self._own_engines()
        self._adapter = None if adapter is None else arguments.text("adapter", adapter)
        group = None if group is None else arguments.text("group", group)
        self._settings = Settings(str(publisher.sync), group, adapter is not None)
        self._tolerate = arguments.whole_number("tolerate", tolerate, 0, 2**31)
        if publisher.world_size > 1 and process_group is None:
            if not dist.is_initialized() or dist.get_world_size() != publisher.world_size:
                raise errors.SpecError(
                    "the trainer's ranks are not torch.distributed's. Pass process_group=."
                )
            # A wait in NCCL would hold up the copies that serve the engines.
            process_group = dist.new_group(backend="gloo", timeout=_RANKS_WAIT)
        self._process_group = process_group

    def sync(self, step: int | None = None) -> Delivery:
        """Engines generate until their nodes have the version's changes. On return the weights may change."""
        engines = self._own_engines()
        _, failed = self._on_each(engines, lambda engine: engine.join(self._settings))
        self._check(failed, "join")
        published = self.publisher.publish(step, will_serve=True)
        with contextlib.suppress(errors.Timeout):  # Its own update will say what is wrong with that replica.
            self.publisher.wait(published.version, staged=True)
        with self.publisher.serving():
            joined = [engine for engine in engines if engine.name not in failed]
            updated, late = self._on_each(joined, lambda engine: self._update(engine, published))
        self._check(failed | late, f"reach version {published.version}")
        return Delivery(published, updated, failed | late)

    def _own_engines(self) -> list[Engine]:
        for engine in self.engines:
            if not isinstance(engine, Engine):
                raise errors.SpecError(f"{engine!r} is no engine. Wrap a URL in VLLMServer or SGLangServer.")
        names = [engine.name for engine in self.engines]
        if len(set(names)) < len(names):
            raise errors.SpecError(f"the engine {max(names, key=names.count)} is listed twice.")
        return [engine for engine in self.engines if engine.in_process or self.publisher.rank == 0]

    def _update(self, engine: Engine, published: Report) -> list[Report]:
        engine.pause()
        reports = engine.update(published.version, self._adapter)
        for report in reports:
            if (report.version, report.step) != (published.version, published.step):
                raise errors.Unavailable(
                    f"it has version {report.version}, of step {report.step}. {ELSEWHERE}"
                )
        engine.flush()
        engine.resume()
        return reports

    def _on_each(
        self, engines: Sequence[Engine], work: Callable[[Engine], _Result]
    ) -> tuple[dict[str, _Result], dict[str, errors.Error]]:
        """The results and the errors of all ranks' engines."""

        def attempt(engine: Engine) -> _Result | errors.Error:
            try:
                return work(engine)
            except errors.Error as error:
                return error
            except Exception as error:  # The other ranks are waiting.
                return errors.Unavailable(f"{type(error).__name__}: {error}")

        with ThreadPoolExecutor(max(len(engines), 1)) as pool:
            remote = {
                engine.name: pool.submit(attempt, engine) for engine in engines if not engine.in_process
            }
            own = {engine.name: attempt(engine) for engine in engines if engine.in_process}
        ranks: list[Any] = [own | {name: future.result() for name, future in remote.items()}]
        if self._process_group is not None:
            mine, ranks = ranks[0], [None] * self.publisher.world_size
            dist.all_gather_object(ranks, mine, group=self._process_group)
        outcomes = {name: outcome for rank in ranks for name, outcome in rank.items()}
        failed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, errors.Error)}
        return {name: outcome for name, outcome in outcomes.items() if name not in failed}, failed

    def _check(self, failed: Mapping[str, errors.Error], goal: str) -> None:
        if len(failed) > self._tolerate:
            (name, error), *others = failed.items()
            more = f" Also failed: {', '.join(other for other, _ in others)}." if others else ""
            raise type(error)(f"the engine {name} did not {goal}: {error}{more}")
