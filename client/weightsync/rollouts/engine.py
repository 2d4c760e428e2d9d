"""What a driver needs of an engine."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from weightsync.frameworks.faults import EngineFault
from weightsync.frameworks.receiver import Settings
from weightsync.report import Report, from_dict

ELSEWHERE = "Is its agent one of this sync's?"


class Engine(abc.ABC):
    name: str
    in_process = False
    """Each trainer rank drives its own. The others are driven by rank 0."""

    @abc.abstractmethod
    def join(self, settings: Settings) -> None:
        """Called before every publish, so that an engine that has restarted joins again."""

    @abc.abstractmethod
    def pause(self) -> None: ...

    @abc.abstractmethod
    def update(self, version: int, adapter: str | None = None) -> list[Report]:
        """Updates every rank, loads the adapter under that name, and stamps the version."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Empties the prefix cache, or raises."""

    @abc.abstractmethod
    def resume(self) -> None: ...

    def recover(self) -> bool:
        """After a failure in the pause: resumes if every rank holds one whole version, and says if it did."""
        return False


def read_states(states: Sequence[Mapping[str, Any]], version: int) -> tuple[list[Report], str]:
    """Each rank's report, and the folder that the adapter is in."""
    reports = [from_dict(state["report"]) for state in states if state.get("report")]
    if not reports or len(reports) < len(states):
        raise EngineFault(f"it did not report version {version} on every rank.")
    if others := [report.version for report in reports if report.version != version]:
        raise EngineFault(f"it is at version {others[0]}. {ELSEWHERE}")
    return reports, states[0]["adapter"]
