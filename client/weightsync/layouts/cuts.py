"""A layout that is worked out once, and applied to whatever tensors the model holds at each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from weightsync._rank.computed.formulas import Formula
from weightsync._rank.sources.parts import Ints
from weightsync.errors import LayoutError
from weightsync.layouts.attributes import form_of
from weightsync.shard import Arranged, Computed, Shard


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `tensor.data`, it shares the version counter, which an update moves."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


class Spot(NamedTuple):
    """A strided view of the model's tensor `key`."""

    key: str
    extent: Ints
    strides: Ints
    start: int  # in elements, from the tensor's first

    @staticmethod
    def of(key: str, tensor: torch.Tensor, view: torch.Tensor) -> "Spot":
        start = int(view.storage_offset()) - int(tensor.storage_offset())
        return Spot(key, tuple(view.shape), view.stride(), start)

    def view(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        tensor = plain(tensors[self.key])
        return tensor.as_strided(self.extent, self.strides, tensor.storage_offset() + self.start)


class Cut(NamedTuple):
    """The spot holds the box at `offset` of canonical `name`, or what `formula` turns into that box."""

    spot: Spot
    name: str
    offset: Ints
    shape: Ints
    formula: Formula | None = None
    optional: bool = False
    box: Ints | None = None  # its extent, if the spot has more axes
    reason: str = ""  # for that

    @property
    def extent(self) -> Ints:
        return self.spot.extent if self.box is None else self.box

    def shard(self, tensors: Mapping[str, torch.Tensor], *, dummy: bool = False) -> Shard:
        view = self.spot.view(tensors)
        if self.box is not None:
            return Arranged(
                self.name, view, self.offset, self.shape, extent=self.box, reason=self.reason, dummy=dummy
            )
        if self.formula is None:
            return Shard(self.name, view, self.offset, self.shape, dummy=dummy, optional=self.optional)
        return Computed(
            self.name, view, self.offset, self.shape, formula=self.formula, optional=self.optional
        )


class Cuts:
    """A source or a target. `tensors` gives the model's tensors by key, as they are now."""

    def __init__(self, tensors: Callable[[], Mapping[str, torch.Tensor]], cuts: Sequence[Cut]) -> None:
        self.cuts = cuts
        self._tensors = tensors
        now = tensors()
        self._forms = {cut.spot.key: form_of(now[cut.spot.key]) for cut in cuts}

    def __call__(self, *, dummy: bool = False) -> list[Shard]:
        now = self._tensors()
        for key, form in self._forms.items():
            if key not in now or form_of(now[key]) != form:
                raise LayoutError(
                    f"{key} is gone, or has changed its shape, strides or dtype, since its layout was found."
                )
        return [cut.shard(now, dummy=dummy) for cut in self.cuts]
