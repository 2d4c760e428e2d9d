"""Decides exactly whether strided views share a byte, without looking at any element."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

# Stands for stride * x, where x is any integer from 0 to `last`.
Term = tuple[int, int]


class Region(NamedTuple):
    """The bytes of a view that is not empty."""

    address: int
    terms: list[Term]  # in bytes, largest stride first; the last is the bytes of one element
    end: int

    @classmethod
    def of(cls, address: int, itemsize: int, extent: Sequence[int], strides: Sequence[int]) -> "Region":
        axes = [
            (stride * itemsize, size - 1) for size, stride in zip(extent, strides, strict=True) if size > 1
        ]
        terms = [*sorted(axes, reverse=True), (1, itemsize - 1)]
        return cls(address, terms, address + _reach(terms) + 1)


def storage_of(tensor: torch.Tensor) -> int:
    """The same for all the views of one storage, even if it is empty or has no memory."""
    return int(tensor.untyped_storage()._cdata)


def overlaps_itself(region: Region) -> bool:
    axes = region.terms[:-1]
    for index, (stride, last) in enumerate(axes):
        if stride == 0:
            return True
        # Two elements meet if steps forward on this axis can be undone by steps either way on the rest.
        rest = axes[index + 1 :]
        reach = _reach(rest)
        if stride <= reach and _reachable(
            [(stride, last - 1), *((s, 2 * n) for s, n in rest)], reach - stride
        ):
            return True
    return False


def find_overlap(regions: Sequence[Region]) -> tuple[int, int] | None:
    """The indices of two regions that share a byte. All must be on one device."""
    for cluster in _clusters(regions):
        for first, second in _intersecting(_footprints(regions, cluster)):
            a, b = regions[first], regions[second]
            # Counting b from its last byte backwards makes every coefficient positive.
            if _reachable(a.terms + b.terms, b.end - 1 - a.address):
                return min(first, second), max(first, second)
    return None


def _clusters(regions: Sequence[Region]) -> Iterator[list[int]]:
    """Groups of two or more regions whose address ranges run into one another."""
    cluster: list[int] = []
    end = 0
    for index in sorted(range(len(regions)), key=lambda index: regions[index].address):
        if regions[index].address >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(index)
        end = max(end, regions[index].end)
    if len(cluster) > 1:
        yield cluster


def _footprints(regions: Sequence[Region], cluster: list[int]) -> list[tuple[int, int, int]]:
    """Intervals (begin, end, index) that intersect wherever their regions do.

    Column slices of one buffer all span it, so by address every pair would be a suspect. Modulo the row
    length, they lie side by side.
    """
    period = math.gcd(*(regions[index].terms[0][0] for index in cluster))
    folded = []
    for index in cluster:
        begin = (regions[index].address - regions[cluster[0]].address) % period
        folded.append((begin, begin + _reach(t for t in regions[index].terms if t[0] % period) + 1, index))
    if period > 1 and all(end <= period for _, end, _ in folded):
        return folded
    return [(regions[index].address, regions[index].end, index) for index in cluster]


def _intersecting(intervals: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    earlier: list[tuple[int, int]] = []
    for begin, end, index in sorted(intervals):
        earlier = [entry for entry in earlier if entry[0] > begin]
        yield from ((other, index) for _, other in earlier)
        earlier.append((end, index))


def _reach(terms: Iterable[Term]) -> int:
    return sum(stride * last for stride, last in terms)


def _reachable(terms: Iterable[Term], target: int) -> bool:
    """Whether the terms can add up to `target`."""
    merged: list[Term] = []
    for stride, last in sorted(term for term in terms if term[0] and term[1]):
        if merged and stride % merged[-1][0] == 0 and stride <= merged[-1][0] * (merged[-1][1] + 1):
            # The smaller stride fills every gap that this one leaves, so the two act as one.
            step, count = merged[-1]
            merged[-1] = step, count + last * (stride // step)
        else:
            merged.append((stride, last))
    return _search(merged, target)


def _search(terms: list[Term], target: int) -> bool:
    """Tries each multiple of the last and largest stride that leaves a remainder the others might make."""
    if not terms:
        return target == 0
    *rest, (stride, last) = terms
    if target % math.gcd(*(step for step, _ in terms)):
        return False
    low, high = max(0, -((_reach(rest) - target) // stride)), min(last, target // stride)
    return any(_search(rest, target - stride * count) for count in range(low, high + 1))
