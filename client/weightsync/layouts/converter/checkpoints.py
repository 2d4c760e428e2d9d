"""Checkpoints whose tensors are generated as they are read."""

import abc
import math
from collections.abc import Iterator, Mapping

import torch

from weightsync._rank.sources.parts import PLAIN_FLOATS, Ints

# bf16 holds each digit exactly, with a small offset too.
BASE = 250
# A larger stack of matrices, such as a layer's fused experts, is a view whose elements overlap.
_LARGEST_STACK = 1 << 28
# Of the noise, from the last axis.
_STRIDES = (1, 37, 1031, 4099, 8209, 16411, 32771, 65537)


def _digits(count: int) -> int:
    """How many it takes to write each number below `count`."""
    return next(digits for digits in range(9) if BASE**digits >= count)


class Catalog:
    """Numbers a checkpoint's tensors from 1, and spreads each element's address over passes.

    The first pass is all zeros, which shows what a converter adds. The next hold the digits of the tensor's
    number, and the rest those of the element's indices.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        self.names = ["", *sorted(tensors)]
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.axes = max((tensor.ndim for tensor in tensors.values()), default=0)
        self.name_digits = _digits(len(self.names))
        self.passes = 1 + self.name_digits + max((len(self.places(name)) for name in tensors), default=0)

    def shape(self, name: str) -> Ints:
        return tuple(self.tensors[name].shape)

    def places(self, name: str) -> list[tuple[int, int]]:
        """The axis and the place value of each digit of an index."""
        sizes = enumerate(self.shape(name))
        return [(axis, BASE**digit) for axis, size in sizes for digit in range(_digits(size))]

    def decode(self, passes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From some elements' values in each pass: their addresses, and what was added to them.

        An address is a tensor's number and `axes` indices. The number is 0 for what is no copy of an element.
        """
        added = passes[0].double()
        digits = passes[1:] - added
        valid = ((digits == digits.round()) & (digits >= 0) & (digits < BASE)).all(0)
        digits = digits.where(valid, 0).long()
        addresses = digits.new_zeros(1 + self.axes, len(added))
        for place in range(self.name_digits):
            addresses[0] += digits[place] * BASE**place
        addresses[0].masked_fill_(addresses[0] >= len(self.names), 0)
        for number in set(addresses[0].unique().tolist()) - {0}:
            chosen = addresses[0] == number
            for digit, (axis, value) in enumerate(self.places(self.names[number]), self.name_digits):
                addresses[1 + axis] += digits[digit] * chosen * value
        return addresses, added


class _Generated(Mapping[str, torch.Tensor]):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @abc.abstractmethod
    def view(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """The tensor, in next to no memory."""

    def __getitem__(self, name: str) -> torch.Tensor:
        meta = self._catalog.tensors[name]
        if meta.dtype not in PLAIN_FLOATS:
            return torch.zeros_like(meta, device=self._catalog.device)
        view = self.view(name, meta.dtype)
        if view.ndim > 2 and view.numel() > _LARGEST_STACK:
            return view
        return view.clone(memory_format=torch.contiguous_format)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.tensors)

    def __len__(self) -> int:
        return len(self._catalog.tensors)


class Digits(_Generated):
    """One of the catalog's passes."""

    def __init__(self, catalog: Catalog, number: int) -> None:
        super().__init__(catalog)
        self._digit = number - 1

    def view(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        catalog, shape, constant = self._catalog, self._catalog.shape(name), 0
        if 0 <= self._digit < catalog.name_digits:
            constant = catalog.numbers[name] // BASE**self._digit % BASE
        elif 0 <= (digit := self._digit - catalog.name_digits) < len(places := catalog.places(name)):
            axis, value = places[digit]
            line = (torch.arange(shape[axis], device=catalog.device) // value % BASE).to(dtype)
            return line.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
        return torch.full((), constant, dtype=dtype, device=catalog.device).expand(shape)


class Noise(_Generated):
    """Random values of many magnitudes, alike on every rank, that every float type holds exactly."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        length = max(map(self._reach, catalog.tensors), default=0)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(length, generator=generator, dtype=torch.float32, device="cpu") ** 3
        self._noise = noise.bfloat16().half().to(catalog.device)

    def _reach(self, name: str) -> int:
        sizes = reversed(self._catalog.shape(name))
        return self._catalog.numbers[name] + sum(map(math.prod, zip(sizes, _STRIDES, strict=False))) + 1

    def view(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        shape = self._catalog.shape(name)
        noise = self._noise[self._catalog.numbers[name] : self._reach(name)].to(dtype, copy=True)
        return noise.as_strided(shape, _STRIDES[: len(shape)][::-1])
