"""The names of an engine's regions of memory."""

import difflib
import re
from collections.abc import Iterable

from weightsync import errors
from weightsync._rank import arguments

WEIGHTS = "weights"
_MEANS_WEIGHTS = re.compile(r"weight|param|^(all|model|\*)$", re.IGNORECASE)


def offload_tags(tags: str | Iterable[str] | None) -> list[str]:
    if tags is None:
        return [WEIGHTS]
    if not isinstance(tags, Iterable):
        raise errors.SpecError(f"tags must be a name or a list of names, not {tags!r}.")
    names = [arguments.text("a tag", tag) for tag in ([tags] if isinstance(tags, str) else tags)]
    # Any other tag is the engine's own affair, so a misspelt one would leave the weights unsaved.
    for name in names:
        close = difflib.get_close_matches(name.lower(), [WEIGHTS], cutoff=0.8)
        if name != WEIGHTS and (close or _MEANS_WEIGHTS.search(name)):
            raise errors.SpecError(f"there is no tag {name!r}. Did you mean {WEIGHTS!r}?")
    # To SGLang an empty list means everything, so that is the safe reading.
    return names or [WEIGHTS]
