"""Casts between floats with torch, to the bits of agent/executor/cast.h."""

import torch

from weightsync._rank.executors.lists import as_bits

# torch's own differ from one of its code paths to another.
_NANS = {
    torch.float16: 0x7E00,
    torch.bfloat16: 0x7FC0,
    torch.float32: 0x7FC << 20,
    torch.float64: 0x7FF8 << 48,
}
# See RoundToOdd there. Older versions of torch round a float64 twice on its way to 16 bits.
_CUT = (1 << 37) - 1


def cast(floats: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`floats` itself if it has that dtype."""
    if floats.dtype == dtype:
        return floats
    if floats.dtype == torch.float64 and dtype.itemsize == 2:
        bits = floats.view(torch.int64)
        floats = ((bits | (bits & _CUT) + _CUT) & ~_CUT).view(torch.float64)
    return with_one_nan(floats.to(dtype))


def with_one_nan(floats: torch.Tensor) -> torch.Tensor:
    """Makes every NaN the dtype's canonical one, in place."""
    as_bits(floats).masked_fill_(floats.isnan(), _NANS[floats.dtype])
    return floats
