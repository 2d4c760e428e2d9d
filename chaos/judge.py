"""The rules that every call is held to, whatever has been done to the fleet."""

import bisect
import re
from collections import Counter
from collections.abc import Hashable, Sequence

from chaos.ranks import Call, Outcome

# What docs/failures.md promises. They are not imported, so that a longer wait in the client fails a run.
_GRACE_SECONDS = 4
_FIRST_JOIN_SECONDS = 15
_SOMEBODY = re.compile(r"\branks? \d|\breplicas? (of group )?\"|\b(agent|coordinator|relay) at \S")


class Violation(Exception):
    """WeightSync broke a promise."""


class Judge:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.steps: dict[int, int] = {}
        """By version."""
        self.compared = 0
        """Updates that returned, counted on each rank."""
        self.errors: Counter[str] = Counter()
        self.longest: dict[Call, float] = {}
        self._offered: set[int] = set()
        self._held: dict[Hashable, int] = {}
        self._records = [(0.0, 0)]  # when each highest version so far was first reported

    def deadline(self, call: Call) -> float:
        """One timeout each to join again, to gather the ranks, to copy, and to deliver or finish; and then
        a timeout and the grace, after which a client gives up on a silent agent."""
        if call == "join":  # A new client has not been told the timeout yet.
            return _FIRST_JOIN_SECONDS + self._timeout
        return 5 * self._timeout + _GRACE_SECONDS

    def offer(self, step: int) -> None:
        """The trainer is about to publish it."""
        self._offered.add(step)

    def check_wait(self, name: str, call: Call, seconds: float) -> None:
        if seconds > self.deadline(call):
            raise Violation(
                f"{name} was inside {call} for {seconds:.1f} s, and the deadline is {self.deadline(call):g} s"
            )

    def check(self, rank: Hashable, name: str, outcome: Outcome, seconds: float) -> None:
        """`rank` stands for one process, and `seconds` are those of the call in which it was not frozen."""
        order, report = outcome.order, outcome.report
        self.check_wait(name, order.call, seconds)
        self.longest[order.call] = max(self.longest.get(order.call, 0), seconds)
        if outcome.foreign:
            raise Violation(f"{order.call} of {name} raised what is no weightsync.Error:\n{outcome.error}")
        if outcome.error:
            kind = outcome.error.partition(":")[0]
            self.errors[f"{order.call} {kind}"] += 1
            if kind == "Timeout" and not _SOMEBODY.search(outcome.error):
                raise Violation(f"{order.call} of {name} did not name who was awaited: {outcome.error}")
            if outcome.difference:
                raise Violation(f"{order.call} of {name} raised {kind}, and {outcome.difference}")
        if report is None:
            return

        said = f"{order.call} of {name} returned version {report.version} of step {report.step}"
        if outcome.difference:
            raise Violation(f"{said}, but {outcome.difference}")
        if order.call == "publish":
            known = self._records[bisect.bisect(self._records, (outcome.began, 0)) - 1][1]
            if report.version <= known:
                raise Violation(f"{said}, but version {known} had been reported before it began")
            if report.step != order.number:
                raise Violation(f"{said}, but it published step {order.number}")
        else:
            self.compared += 1
            if report.version < order.number:
                raise Violation(f"{said}, but min_version was {order.number}")
            if report.version == 0:
                return
            if report.version < self._held.get(rank, 0):
                raise Violation(f"{said}, but it had version {self._held[rank]} before")
            self._held[rank] = report.version

        if report.step is None or report.step not in self._offered:
            raise Violation(f"{said}, which no trainer published")
        if self.steps.setdefault(report.version, report.step) != report.step:
            raise Violation(f"{said}, but that version was step {self.steps[report.version]} before")
        if report.version > self._records[-1][1]:
            self._records.append((max(outcome.ended, self._records[-1][0]), report.version))

    def check_superseded(self, name: str, outcome: Outcome, since: float | None) -> None:
        """`since` is when the rank's successor had published, and is None if it has no successor."""
        if since is None:
            if outcome.error.startswith("Superseded"):
                raise Violation(
                    f"no live process has taken the place of {name}, but it raised {outcome.error}"
                )
            return
        if outcome.report and outcome.began > since:
            raise Violation(f"{name} published version {outcome.report.version} after it was superseded")

    def forget(self, rank: Hashable) -> None:
        self._held.pop(rank, None)

    def check_round(self, name: str, outcomes: Sequence[Outcome]) -> int:
        """Takes one call of a group's ranks. Returns the version that all of them report, or 0."""
        versions = [outcome.report.version for outcome in outcomes if outcome.report]
        if len(set(versions)) > 1:
            raise Violation(f"the ranks of {name} returned versions {versions} from one call")
        return versions[0] if versions and len(versions) == len(outcomes) else 0
