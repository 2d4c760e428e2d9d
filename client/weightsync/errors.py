"""The errors that WeightSync raises."""

from weightsync.report import CheckReport


class Error(Exception):
    """The base of every WeightSync error."""


class SpecError(Error):
    """The spec, or an argument that must agree with it, is invalid."""


class LayoutError(Error):
    """Tensors cannot be described as shards, or the two sides' shards do not match."""


class CheckError(Error):
    """Some memory does not hold what it should."""

    report: CheckReport | None = None
    """What this rank's comparison found, if it made one."""


class BudgetError(Error):
    """The host-memory ledger refused a grant."""


class Timeout(Error):
    """A wait passed its deadline. The message names who was awaited."""


class Unavailable(Error):
    """An agent or another rank is absent, has failed, or broke the protocol."""
