"""Fast, verified weight updates from RL trainers to rollout engines."""

from weightsync import layouts
from weightsync.adamw.flat import FlatRange, FlatRanges
from weightsync.checker.marks import skip_check
from weightsync.cluster import local
from weightsync.errors import BudgetError, CheckError, Error, LayoutError, SpecError, Timeout, Unavailable
from weightsync.publisher import Publisher
from weightsync.report import CheckReport, Mismatch, Report
from weightsync.rollouts import Delivery, Driver, SGLangServer, VLLMInProcess, VLLMServer
from weightsync.shard import Shard
from weightsync.subscriber import Subscriber
from weightsync.version import __version__

__all__ = [
    "BudgetError",
    "CheckError",
    "CheckReport",
    "Delivery",
    "Driver",
    "Error",
    "FlatRange",
    "FlatRanges",
    "LayoutError",
    "Mismatch",
    "Publisher",
    "Report",
    "SGLangServer",
    "Shard",
    "SpecError",
    "Subscriber",
    "Timeout",
    "Unavailable",
    "VLLMInProcess",
    "VLLMServer",
    "__version__",
    "layouts",
    "local",
    "skip_check",
]
