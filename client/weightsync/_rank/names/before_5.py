"""Follows transformers before release 5, whose models only rename.

Each lists patterns for the start of a file's names, with the start of the live ones.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightsync._rank.names.conversions import Converted
from weightsync._rank.sources.parts import Held


def save(model: Any, live: Sequence[Converted]) -> list[Converted]:
    starts = [(new, re.sub(r"^\^|\(.*\)|\\", "", pattern)) for pattern, new in _patterns(model).items()]

    def saved(name: str) -> str:
        return next((old + name[len(new) :] for new, old in starts if name.startswith(new)), name)

    return [each.named(saved(each.held.name)) for each in live]


def load(model: Any, files: Mapping[str, Held]) -> Iterator[Converted]:
    known = model.state_dict()
    for name, held in files.items():
        renamed = (re.sub(pattern, new, name) for pattern, new in _patterns(model).items())
        candidates = name, *renamed, f"{model.base_model_prefix}.{name}"
        if target := next((each for each in candidates if each in known), None):
            yield Converted.unchanged(name, held).named(target)


def _patterns(model: Any) -> dict[str, str]:
    return getattr(model, "_checkpoint_conversion_mapping", {})
