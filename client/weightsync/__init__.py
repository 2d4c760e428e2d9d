"""Fast, verified weight updates from RL trainers to rollout engines."""

from weightsync.errors import BudgetError, CheckError, Error, LayoutError, SpecError, Timeout, Unavailable
from weightsync.shard import Shard

__all__ = ["BudgetError", "CheckError", "Error", "LayoutError", "Shard", "SpecError", "Timeout", "Unavailable"]
