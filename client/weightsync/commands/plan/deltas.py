"""How large a delta is, by what its tensors hold."""

import math
from typing import NamedTuple

from weightsync._rank.quantized.recipe import KINDS

# An encoding is one of these, or the kind of format whose codes a tensor holds.
FLOATS, SCALES, UNKNOWN = "floats", "scales", "unknown"
DETECTORS = "SNAPSHOT", "ADAMW"
_FRAME_BYTES = 48
_POSITION_BYTES = 4


class Rate(NamedTuple):
    """For each weight whose bf16 value changes."""

    changes: float
    """The elements that a delta lists."""
    bytes: float
    """Less the frames' headers."""


# For each detector, as measured on the benchmark's AdamW steps, which change 1.45% of the bf16 values.
# Scales' bytes are counted with their codes. A scale's rate is that of the largest float in its block.
_RATES = {
    FLOATS: (Rate(1, 1.2), Rate(1, 2.6)),
    SCALES: (Rate(0.06, 0), Rate(0.06, 0)),
    "fp8": (Rate(0.093, 0.143), Rate(1.1, 2.05)),
    "mxfp8": (Rate(0.087, 0.137), Rate(1, 1.95)),
    "int4": (Rate(0.007, 0.02), Rate(0.96, 4.05)),
    "mxfp4": (Rate(0.004, 0.008), Rate(1, 1.7)),
    "nvfp4": (Rate(0.006, 0.012), Rate(1, 1.75)),
}


def estimate(
    encoding: str, detector: str, changed: float, size: int, elements: int, pieces: int
) -> tuple[int, int]:
    """The bytes of one version of these pieces, as sent and as decoded. `changed` is of bf16 values."""
    if encoding == UNKNOWN or not elements:
        return size, 0
    rate = _RATES[encoding][DETECTORS.index(detector)]
    weights = changed * elements * (KINDS[encoding].code.packing if encoding in KINDS else 1)
    changes = min(elements, weights * rate.changes)
    # Past 16 bits, the low bits of a float's change are noise, and do not compress.
    noise = max(0, size - 2 * elements) * changed if encoding == FLOATS else 0
    frames = pieces * -math.expm1(-changes / pieces)  # A piece with no change has none.
    sent = weights * rate.bytes + noise + frames * _FRAME_BYTES
    return min(size, round(sent)), round(changes * (_POSITION_BYTES + size / elements))
