"""What an engine provides for a module that it computes with before it keeps its weights."""

import abc
from collections.abc import Sequence

import torch


class Stage(abc.ABC):
    """Memory that a module of the engine has only while it is being updated."""

    @abc.abstractmethod
    def open(self) -> Sequence[torch.Tensor]:
        """Makes that memory. Returns a view for each of its `Sliced` shards, in the target's order."""

    @abc.abstractmethod
    def finalise(self) -> None:
        """The views are written and verified. Brings the module's own tensors up to date from them."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the memory. It follows every `open`, whether or not `finalise` has run."""
