"""The floats that bitsandbytes' 4- and 8-bit weights stand for, with the bits that its own code gives."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch

from weightsync._rank.computed.computation import Tensors
from weightsync._rank.sources.parts import Ints

# Up to this many times a box's own size, decoding all that it spans is faster than indexing.
_DENSE = 4
_ONE_IN_127 = 7.874015718698502e-3


class Format(NamedTuple):
    shape: Ints
    dtype: torch.dtype
    bits: int
    block: int  # the elements that share a scale
    nested_block: int = 0  # the scales that share a scale of their own, under double quantisation
    nested_offset: float = 0.0  # unless that is a tensor
    for_cpu: bool = False  # a forward pass in eval mode has rearranged it for AVX-512


class Quantization(NamedTuple):
    """Of one of `Found.tensors`."""

    format: Format
    held: range  # this rank's elements, in the flattened floats
    scales: Mapping[str, int]  # their indices in `Found`, by what a state dict calls them


class Memory(NamedTuple):
    """A contiguous tensor, of which a shard is a view."""

    shard: int
    start: int  # of the shard, in the tensor
    size: int

    def flat(self, tensors: Tensors) -> torch.Tensor:
        view = tensors[self.shard]
        return view.as_strided((self.size,), (1,), int(view.storage_offset()) - self.start)


class Dequantized(NamedTuple):
    """A strided view of the floats. `start` counts from the first that this rank holds."""

    quantization: Quantization
    packed: Memory
    scales: Mapping[str, Memory]
    start: int
    strides: Ints

    def read(self, tensors: Tensors, offset: Ints, extent: Ints) -> torch.Tensor:
        form, held, _ = self.quantization
        packed = self.packed.flat(tensors).view(torch.uint8)
        scales = {role: memory.flat(tensors) for role, memory in self.scales.items()}
        first = held.start + self.start + sum(map(operator.mul, offset, self.strides))
        span = 1 + sum((size - 1) * stride for size, stride in zip(extent, self.strides, strict=True))
        if span <= _DENSE * math.prod(extent) and not form.for_cpu:
            return self._run(packed, scales, first, span).as_strided(extent, self.strides)
        index = torch.full((), first, device=packed.device)
        for size, stride in zip(extent, self.strides, strict=True):
            index = index[..., None] + torch.arange(size, device=packed.device) * stride
        return self._scattered(packed, scales, index)

    def _run(
        self, packed: torch.Tensor, scales: Mapping[str, torch.Tensor], first: int, span: int
    ) -> torch.Tensor:
        form, held, _ = self.quantization
        at = first - held.start
        if form.bits == 8:
            codes = packed[at : at + span].view(torch.int8)
        else:
            pairs = packed[at // 2 : (at + span + 1) // 2]
            codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[at % 2 : at % 2 + span]
        blocks = torch.arange(first // form.block, (first + span - 1) // form.block + 1, device=packed.device)
        by_element = self._scales(scales, blocks).repeat_interleave(form.block)
        return self._values(codes, by_element.narrow(0, first % form.block, span), scales)

    def _scattered(
        self, packed: torch.Tensor, scales: Mapping[str, torch.Tensor], index: torch.Tensor
    ) -> torch.Tensor:
        form, held, _ = self.quantization
        at, blocks = index - held.start, index // form.block
        if form.for_cpu:
            # Each 32 bytes have two columns of 32 rows, and the scales are transposed.
            rows, columns = form.shape
            row, column = index // columns, index % columns
            place = row % 32 * 2 + column % 2
            at = (row // 32 * (columns // 2) + column // 2) * 64 + place % 32 * 2 + (place < 32)
            blocks = column // form.block * rows + row
        if form.bits == 8:
            codes = packed[at].view(torch.int8)
        else:
            pairs = packed[at // 2]
            codes = torch.where(at % 2 == 0, pairs >> 4, pairs & 15)
        return self._values(codes, self._scales(scales, blocks), scales)

    def _scales(self, scales: Mapping[str, torch.Tensor], blocks: torch.Tensor) -> torch.Tensor:
        form = self.quantization.format
        if not form.nested_block:
            return _take(scales["SCB" if form.bits == 8 else "absmax"], blocks).float()
        codes = _take(scales["nested_quant_map"], _take(scales["absmax"], blocks))
        nested = codes.float() * _take(scales["nested_absmax"], blocks // form.nested_block).float()
        offset = scales.get("nested_offset")
        return nested + (form.nested_offset if offset is None else offset.to(nested))

    def _values(
        self, codes: torch.Tensor, by_element: torch.Tensor, scales: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        form = self.quantization.format
        if form.bits == 8:
            return (codes * by_element * _ONE_IN_127).to(form.dtype)
        return (_take(scales["quant_map"].to(codes.device), codes).float() * by_element).to(form.dtype)


def _take(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """On the device of `index`. Offloading moves a weight and leaves its scales."""
    taken = table.index_select(0, index.flatten().to(table.device, torch.int32))
    return taken.view(index.shape).to(index.device)
