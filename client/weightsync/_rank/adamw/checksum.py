"""A one-pass checksum that notices writes which no optimizer step accounts for."""

import torch

from weightsync._rank.adamw.memory import chunk_elements

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Odd, or negating or doubling a whole tensor would add a multiple of the modulus to each block's sum.
_BLOCK = 509


def checksum(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of the flat `values` cast to `dtype`: the blocks' wrapping sums, weighted by position.

    It is the same on every device, and stays there as an int64 scalar.
    """
    integer, device = _INTEGERS[dtype.itemsize], values.device
    blocks = len(values) // _BLOCK
    sums = torch.empty(blocks + 1, dtype=integer, device=device)
    stride = max(1, blocks if values.dtype == dtype else chunk_elements(device) // _BLOCK)
    for first in range(0, blocks, stride):
        last = min(first + stride, blocks)
        bits = values[first * _BLOCK : last * _BLOCK].to(dtype).view(integer)
        torch.sum(bits.view(-1, _BLOCK), 1, dtype=integer, out=sums[first:last])
    sums[blocks] = values[blocks * _BLOCK :].to(dtype).view(integer).sum(dtype=integer)
    return torch.arange(1, 2 * len(sums), 2, device=device).mul_(sums).sum()
