"""Weights that are a pure function of the step, and the comparison that judges a rank's memory.

It uses only NumPy, so a fault in WeightSync's boxes, copies or fingerprints cannot hide itself here.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[Any]
Box = tuple[slice, ...]

# The bits of bfloat16 and float32 tensors. Unshrunk they are 4.75 MiB, and the largest is three blocks.
_TENSORS: dict[str, tuple[tuple[int, ...], type[np.signedinteger[Any]]]] = {
    "embed": ((1024, 1280), np.int16),
    "mlp": ((768, 1024), np.int16),
    "router": ((384, 512), np.int32),
    "norm": ((1000,), np.int16),
}
_PERIOD_BITS = 6
_DENSE_EVERY = 40
_PADDING = 0x5A5A


class Model:
    """Each step moves one element in 64 by one unit in the last place, and every 40th moves nearly all."""

    def __init__(self, shrink: int = 1) -> None:
        random = np.random.default_rng(0)
        self.shapes = {name: (shape[0] // shrink, *shape[1:]) for name, (shape, _) in _TENSORS.items()}
        self._terms = {
            name: [
                random.integers(limit, size=self.shapes[name], dtype=dtype)
                for limit in (np.iinfo(dtype).max, 1 << _PERIOD_BITS, 1000)
            ]
            for name, (_, dtype) in _TENSORS.items()
        }

    def bits(self, name: str, box: Box, step: int) -> Bits:
        start, phase, leap = (term[box] for term in self._terms[name])
        steps, leaps = np.array([step, step // _DENSE_EVERY]).astype(start.dtype)
        # Without the exponent's top bit, every value is finite.
        finite = ~(1 << (8 * start.itemsize - 2))
        bits: Bits = (start + ((phase + steps) >> _PERIOD_BITS) + leap * leaps) & finite
        return bits


@dataclass(frozen=True)
class Layout:
    """Every tensor is cut in `parts` along `axis`, or is whole if it lacks that. Further ranks are copies."""

    parts: int = 1
    axis: int = 0
    skew: int = 0
    """Moves the cuts by this many elements."""
    transposed: bool = False

    def box(self, shape: tuple[int, ...], rank: int) -> Box:
        box = [slice(0, extent) for extent in shape]
        if self.axis < len(shape):
            extent, part = shape[self.axis], rank % self.parts
            inner = [min(extent * cut // self.parts + self.skew, extent) for cut in range(1, self.parts)]
            box[self.axis] = slice(*[0, *inner, extent][part : part + 2])
        return tuple(box)


class Memory:
    """One rank's part of the model. A row of padding follows each tensor."""

    def __init__(self, model: Model, layout: Layout, rank: int, step: int) -> None:
        self.model = model
        self.boxes = {name: layout.box(shape, rank) for name, shape in model.shapes.items()}
        self.arrays: dict[str, Bits] = {}
        self._padding: dict[str, Bits] = {}
        for name, box in self.boxes.items():
            rows, *rest = (axis.stop - axis.start for axis in box)
            whole = np.full((rows + 1, *rest), _PADDING, _TENSORS[name][1], "F" if layout.transposed else "C")
            self.arrays[name], self._padding[name] = whole[:rows], whole[rows:]
        self.load(step)

    def load(self, step: int) -> None:
        for name, array in self.arrays.items():
            array[...] = self.model.bits(name, self.boxes[name], step)

    def discard(self) -> None:
        for array in self.arrays.values():
            array.fill(-1)

    def difference(self, step: int) -> str:
        """How the memory differs from the weights of `step`. Empty if it does not."""
        for name, array in self.arrays.items():
            wrong = array != self.model.bits(name, self.boxes[name], step)
            if wrong.any():
                first = np.argwhere(wrong)[0] + [axis.start for axis in self.boxes[name]]
                return (
                    f"{name} differs from step {step} in {wrong.sum()} of {wrong.size} elements, "
                    f"first at {first.tolist()}"
                )
            if (self._padding[name] != _PADDING).any():
                return f"the padding of {name} was written"
        return ""
