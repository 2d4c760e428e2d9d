"""Learns where an engine's code moves the elements of a tensor, and holds that as strided views.

Only the elements on the tensor's axes are marked, so no table of all positions is needed. The others are
taken to move by the sum of those steps, as any tiling moves them. A proof with random values follows.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from weightsync._rank.executors.lists import INTEGERS, as_bits
from weightsync._rank.sources.parts import PLAIN_FLOATS, Ints
from weightsync.layouts.cuts import Spot

_BASE = 15  # Each run shows one digit of every mark's number.
_MOST_PIECES, _MOST_AXES = 64, 24


class NotArranged(Exception):
    pass


class Piece(NamedTuple):
    """`spot`, reshaped to `extent`, holds the part at `corner` of a box."""

    corner: Ints
    extent: Ints
    spot: Spot


def palette(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The background, and a mark for each digit. Floats are powers of two, as some scales must be."""
    if dtype in PLAIN_FLOATS:
        return torch.tensor([2.0**power for power in (*range(9), *range(-7, 0))], dtype=dtype, device=device)
    return torch.arange(_BASE + 1, device=device).to(INTEGERS[dtype.itemsize]).view(dtype)


class Moves:
    """Where the elements of a tensor of `shape` and `strides` land in some flat memory."""

    def __init__(self, shape: Ints, strides: Ints, positions: torch.Tensor) -> None:
        self._origin = int(positions[0])
        steps = (positions[1:] - self._origin).split([size - 1 for size in shape]) if shape else []
        axes = [
            (stride, torch.cat([step.new_zeros(1), step]))
            for stride, step in zip(strides, steps, strict=True)
            if len(step)
        ]
        self._axes = sorted(axes, key=lambda axis: -axis[0])

    def _position(self, offsets: torch.Tensor) -> torch.Tensor:
        positions = torch.full_like(offsets, self._origin)
        for stride, steps in self._axes:
            positions += steps[(offsets // stride).clamp(max=len(steps) - 1)]
            offsets = offsets % stride
        return positions

    def pieces(self, box: Spot, key: str) -> list[Piece]:
        """The views of the flat memory `key` that hold a view of the tensor."""
        start = int(self._position(torch.tensor([box.start], device="cpu")))
        axes = [
            list(_segments(self._position(box.start + torch.arange(size, device="cpu") * stride) - start))
            for size, stride in zip(box.extent, box.strides, strict=True)
        ]
        if math.prod(map(len, axes)) > _MOST_PIECES:
            raise NotArranged
        pieces = []
        for segments in itertools.product(*axes):
            runs = [run for segment in segments for run in segment.runs or [(1, 1)]]
            if len(runs) > _MOST_AXES:
                raise NotArranged
            sizes, strides = tuple(size for size, _ in runs), tuple(stride for _, stride in runs)
            spot = Spot(key, sizes, strides, start + sum(segment.step for segment in segments))
            pieces.append(
                Piece(tuple(each.begin for each in segments), tuple(each.length for each in segments), spot)
            )
        return pieces


class _Segment(NamedTuple):
    begin: int
    length: int
    step: int  # to its first position
    runs: list[tuple[int, int]]  # sizes and strides, outermost first


def _segments(steps: torch.Tensor) -> Iterator[_Segment]:
    begin = 0
    for _ in range(_MOST_PIECES):
        runs = _runs(steps[begin:])
        length = math.prod(size for size, _ in runs)
        yield _Segment(begin, length, int(steps[begin]), runs)
        if (begin := begin + length) == len(steps):
            return
    raise NotArranged


def _runs(steps: torch.Tensor) -> list[tuple[int, int]]:
    """The strided axes that make up as long a beginning of `steps` as they can."""
    if len(steps) < 2 or (stride := int(steps[1] - steps[0])) <= 0:
        return []
    size = 1 + _leading(steps.diff() == stride)
    blocks = steps[: len(steps) // size * size].view(-1, size)
    return [*_runs(blocks[: _leading((blocks.diff() == stride).all(1)), 0].contiguous()), (size, stride)]


def _leading(flags: torch.Tensor) -> int:
    return int(flags.cumprod(0).sum())


def learn(
    shape: Ints,
    strides: Ints,
    unmarked: Mapping[str, torch.Tensor],
    run: Callable[[Callable[[torch.Tensor], None]], Mapping[str, torch.Tensor]],
) -> dict[str, Moves]:
    """Finds the flat memories that hold one tensor. Each of them must hold all of it, once.

    `run(mark)` finalises with that tensor as `mark` leaves it. Without marks, it would give `unmarked`.
    """
    count = 1 + sum(size - 1 for size in shape)
    places: dict[str, torch.Tensor] = {}
    numbers: dict[str, torch.Tensor] = {}
    weight = 1
    while weight == 1 or weight < count:
        digits = torch.arange(count, device="cpu") // weight % _BASE + 1
        for key, flat in run(lambda tensor, digits=digits: _mark(tensor, digits)).items():  # type: ignore[misc]
            if weight == 1 and len(changed := _differences(flat, unmarked[key], count)):
                places[key], numbers[key] = changed, torch.zeros(count, dtype=torch.int64, device="cpu")
            if key in places:
                marks = as_bits(flat)[places[key], None] == as_bits(palette(flat.dtype, flat.device))[1:]
                if len(places[key]) != count or not marks.any(1).all():
                    raise NotArranged
                numbers[key] += marks.int().argmax(1).cpu() * weight
        weight *= _BASE
    if any(
        not torch.equal(each.sort().values, torch.arange(count, device="cpu")) for each in numbers.values()
    ):
        raise NotArranged
    return {key: Moves(shape, strides, places[key].cpu()[numbers[key].argsort()]) for key in places}


def _mark(tensor: torch.Tensor, digits: torch.Tensor) -> None:
    marks, bits = as_bits(palette(tensor.dtype, tensor.device))[digits.to(tensor.device)], as_bits(tensor)
    bits[(0,) * tensor.ndim] = marks[0]
    for axis, own in enumerate(marks[1:].split([size - 1 for size in tensor.shape]) if tensor.ndim else ()):
        bits[tuple(slice(1, None) if each == axis else 0 for each in range(tensor.ndim))] = own


def _differences(a: torch.Tensor, b: torch.Tensor, most: int) -> torch.Tensor:
    differs = as_bits(a) != as_bits(b)
    if torch.count_nonzero(differs) > most:
        raise NotArranged
    return differs.nonzero()[:, 0]
