"""Tables that old checkpoints hold, and that models now compute from their configuration."""

import re

_TABLE = re.compile(r"(?:^|\.)(?:inv_freq|cos_cached|sin_cached|masked_bias|position_ids|causal_mask)$")
# A bias with fewer axes is a real one.
_MASK = re.compile(r"(?:attn|attention)\.bias$")


def is_table(name: str, axes: int) -> bool:
    return bool(_TABLE.search(name) or (axes == 4 and _MASK.search(name)))
