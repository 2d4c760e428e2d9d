"""Fast, verified weight updates from RL trainers to rollout engines."""

import importlib
from typing import TYPE_CHECKING, Any

from weightsync.cluster import local
from weightsync.errors import BudgetError, CheckError, Error, LayoutError, SpecError, Timeout, Unavailable
from weightsync.report import CheckReport, Mismatch, Report, Tier
from weightsync.version import __version__

if TYPE_CHECKING:
    from weightsync import layouts
    from weightsync._rank.checker.skip_marks import skip_check
    from weightsync._rank.computed.formulas import Offset, Permuted
    from weightsync.flat_ranges import FlatRange, FlatRanges
    from weightsync.publisher import Publisher
    from weightsync.rollouts import Delivery, Driver, SGLangServer, VLLMInProcess, VLLMServer
    from weightsync.shard import Computed, Shard
    from weightsync.subscriber import Subscriber

__all__ = [
    "BudgetError",
    "CheckError",
    "CheckReport",
    "Computed",
    "Delivery",
    "Driver",
    "Error",
    "FlatRange",
    "FlatRanges",
    "LayoutError",
    "Mismatch",
    "Offset",
    "Permuted",
    "Publisher",
    "Report",
    "SGLangServer",
    "Shard",
    "SpecError",
    "Subscriber",
    "Tier",
    "Timeout",
    "Unavailable",
    "VLLMInProcess",
    "VLLMServer",
    "__version__",
    "layouts",
    "local",
    "skip_check",
]

# These import torch, which takes seconds that `weightsync status` has no need to spend.
_LATER = {
    **dict.fromkeys(("FlatRange", "FlatRanges"), "flat_ranges"),
    **dict.fromkeys(("Delivery", "Driver", "SGLangServer", "VLLMInProcess", "VLLMServer"), "rollouts"),
    **dict.fromkeys(("Offset", "Permuted"), "_rank.computed.formulas"),
    **dict.fromkeys(("Computed", "Shard"), "shard"),
    "Publisher": "publisher",
    "Subscriber": "subscriber",
    "skip_check": "_rank.checker.skip_marks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("layouts", "rollouts"):
            return importlib.import_module(f"weightsync.{name}")
        if name not in _LATER:
            raise AttributeError(f"module 'weightsync' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"weightsync.{_LATER[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
