"""Publishes, and then takes each engine through pause, update, flush and resume."""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from weightsync import errors
from weightsync._rank import arguments
from weightsync.frameworks import faults
from weightsync.frameworks.receiver import Settings
from weightsync.frameworks.sender import Sender
from weightsync.publisher import Publisher
from weightsync.report import Report
from weightsync.rollouts.engine import ELSEWHERE, Engine

_Result = TypeVar("_Result")
# Rank 0's calls each have a deadline, so this only has to be longer than their sum.
_RANKS_WAIT = datetime.timedelta(hours=2)


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The result of `Driver.sync`. It is the same on every trainer rank, except for `published`."""

    published: Report
    updated: Mapping[str, Sequence[Report]]
    """By engine, the report of each of its ranks."""
    failed: Mapping[str, errors.Error]
    """By engine. One that is half-written stays paused, until a later `sync` succeeds."""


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
        self._reached = False  # whether the engines have ever joined

    def sync(self, step: int | None = None) -> Delivery:
        """Engines generate until their nodes have the version's changes. On return the weights may change.

        If an agent is lost, it publishes again, for up to `transfer.timeout` from the first failure.
        """
        engines, sender, retries = self._own_engines(), Sender(self.publisher), faults.Retries()
        while True:
            try:
                return self._attempt(engines, sender, step)
            except errors.Error as error:
                # Every rank has the same error. An engine that never found its agent is misconfigured.
                if not (self._reached and faults.transient(error)):
                    raise
                if (wait := self._gather(retries.wait_after(error, sender.timeout))[0]) is None:
                    raise
            time.sleep(wait)

    def _attempt(self, engines: Sequence[Engine], sender: Sender, step: int | None) -> Delivery:
        _, failed = self._on_each(engines, lambda engine: engine.join(self._settings))
        self._check(failed, "join")
        self._reached = True
        self._on_ranks(sender.reach_agent)
        published = self._on_ranks(lambda: sender.publish(step))
        with contextlib.closing(sender):
            self._on_ranks(lambda: sender.wait(published.version))
            self._on_ranks(sender.serve)
            joined = [engine for engine in engines if engine.name not in failed]
            updated, late = self._on_each(joined, lambda engine: self._update_or_recover(engine, published))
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

    def _update_or_recover(self, engine: Engine, published: Report) -> list[Report]:
        try:
            return self._update(engine, published)
        except Exception as error:
            if engine.in_process or isinstance(error, faults.EngineSilent):
                raise
            failure, resumed = faults.from_engine(error), False
            with contextlib.suppress(Exception):
                resumed = engine.recover()
            fate = "It generates with the weights that it has." if resumed else "Sync again to resume it."
            raise type(failure)(f"{failure} {fate}") from error

    def _update(self, engine: Engine, published: Report) -> list[Report]:
        engine.pause()
        reports = engine.update(published.version, self._adapter)
        for report in reports:
            if (report.version, report.step) != (published.version, published.step):
                raise faults.EngineFault(
                    f"it has version {report.version}, of step {report.step}. {ELSEWHERE}"
                )
        engine.flush()
        engine.resume()
        return reports

    def _gather(self, value: _Result) -> list[_Result]:
        values: list[Any] = [value] * self.publisher.world_size
        if self._process_group is not None:
            dist.all_gather_object(values, value, group=self._process_group)
        return values

    def _on_ranks(self, work: Callable[[], _Result]) -> _Result:
        """If it fails on any rank, every rank raises, and either all of them may try again or none."""
        try:
            result = work()
        except Exception as error:
            shared = error if isinstance(error, errors.Error) else faults.EngineFault(faults.describe(error))
            worst = faults.worst(self._gather(shared))
            if faults.transient(error) and not faults.transient(worst):
                raise worst from error
            raise
        if any(failures := self._gather(None)):
            raise faults.worst(failures)
        return result

    def _on_each(
        self, engines: Sequence[Engine], work: Callable[[Engine], _Result]
    ) -> tuple[dict[str, _Result], dict[str, errors.Error]]:
        """The results and the errors of all ranks' engines."""

        def attempt(engine: Engine) -> _Result | errors.Error:
            try:
                return work(engine)
            except Exception as error:  # The other ranks are waiting.
                return faults.from_engine(error)

        with ThreadPoolExecutor(max(len(engines), 1)) as pool:
            remote = {
                engine.name: pool.submit(attempt, engine) for engine in engines if not engine.in_process
            }
            own = {engine.name: attempt(engine) for engine in engines if engine.in_process}
        ranks: list[Any] = self._gather(own | {name: future.result() for name, future in remote.items()})
        outcomes = {name: outcome for rank in ranks for name, outcome in rank.items()}
        failed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, errors.Error)}
        return {name: outcome for name, outcome in outcomes.items() if name not in failed}, failed

    def _check(self, failed: Mapping[str, errors.Error], goal: str) -> None:
        if len(failed) > self._tolerate:
            # Those that an agent's return would mend come first, if the others alone could be tolerated.
            hopeless = sum(not faults.transient(error) for error in failed.values()) > self._tolerate
            (name, error), *others = sorted(
                failed.items(), key=lambda pair: faults.transient(pair[1]) == hopeless
            )
            more = f" Also failed: {', '.join(other for other, _ in others)}." if others else ""
            raise type(error)(f"the engine {name} did not {goal}: {error}{more}")
