"""Draft models. A sync carries those of their tensors that the trainer has, and the rest are kept."""

import logging
from collections.abc import Callable

from torch import nn

from weightsync import errors
from weightsync._rank.loader import Load
from weightsync._rank.names.models import DRAFT
from weightsync.frameworks.models import Model
from weightsync.layouts.discovery import EngineLayout

_log = logging.getLogger("weightsync")


def find(layout: Callable[[], EngineLayout], load: Load, reload: Load, *, separate: bool) -> list[Model]:
    """The draft, unless no sync could carry it. `separate` says that it has a checkpoint of its own."""
    try:
        return [Model(layout(), load, reload, DRAFT * separate)]
    except (errors.LayoutError, errors.SpecError) as error:
        _log.warning("The draft model keeps the weights that it started with. %s", error)
        return []


class Absent(nn.Module):
    """The draft of a pipeline stage that has none, which must still join the others' collectives."""

    def load_weights(self, weights: object) -> None:
        pass
