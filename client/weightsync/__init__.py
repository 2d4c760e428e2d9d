"""Fast, verified weight updates from RL trainers to rollout engines."""

from weightsync.adamw.flat import FlatRange, FlatRanges
from weightsync.checker.marks import skip_check
from weightsync.cluster import local
from weightsync.errors import BudgetError, CheckError, Error, LayoutError, SpecError, Timeout, Unavailable
from weightsync.publisher import Publisher
from weightsync.report import CheckReport, Mismatch, Report
from weightsync.shard import Shard
from weightsync.subscriber import Subscriber
from weightsync.version import __version__

__all__ = [
    "BudgetError",
    "CheckError",
    "CheckReport",
    "Error",
    "FlatRange",
    "FlatRanges",
    "LayoutError",
    "Mismatch",
    "Publisher",
    "Report",
    "Shard",
    "SpecError",
    "Subscriber",
    "Timeout",
    "Unavailable",
    "__version__",
    "local",
    "skip_check",
]
