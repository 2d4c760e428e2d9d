"""Row S10: runs the program that times the planner."""

from dataclasses import dataclass, fields

from bench import programs


@dataclass(frozen=True)
class Plan:
    seconds: float
    peak_bytes: int
    pieces: int
    tensors: int
    parameters: int
    most_sent_bytes: int
    """By one trainer node, in a full update."""
    most_received_bytes: int


def measure() -> Plan:
    """Once, in a process of its own, so that the peak is this plan's alone."""
    found = programs.run("plan", row="S10", target="bench")
    return Plan(**{field.name: found[field.name] for field in fields(Plan)})
