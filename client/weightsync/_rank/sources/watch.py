"""Reads attributes of objects, and later sees without a loop in Python whether all are as they were."""

import copy
import weakref
from typing import Any

import torch

from weightsync._rank.sources.pattern import ATTRIBUTE, ITEMS, KEEP, Draft, Pattern


class AttributeWatch:
    """It keeps neither the objects nor their tensors alive."""

    def __init__(self) -> None:
        self._roots: list[weakref.ref[Any]] = []
        self._draft = Draft()
        self._pattern: Pattern | None = None

    def read(self, root: object, path: str) -> Any:
        """The value at a dotted path, or None if there is none. It must be a tensor or plain data."""
        steps: list[tuple[object, str]] = []
        value = root
        for name in path.split("."):
            if value is None:
                break
            if not hasattr(value, name):
                return None
            steps.append((value, name))
            value = getattr(value, name)
        self._roots.append(weakref.ref(root))
        draft = self._draft
        for holder, name in steps:
            draft.instance(holder, 1)
            draft.field(name, ATTRIBUTE)
        if isinstance(value, torch.Tensor):
            draft.instance(value, 2)
            draft.words.append(KEEP)
            draft.memory(value)
        else:
            draft.equal(copy.copy(value))
        return value

    def finish(self) -> None:
        """Ends the reading."""
        whole = Draft()
        whole.instance([], 1)
        whole.words += ITEMS, len(self._roots), *self._draft.words
        whole.constants += self._draft.constants
        self._draft = Draft()
        self._pattern = Pattern.record(whole, self._subjects()) if self._roots else None

    def match(self) -> list[torch.Tensor] | None:
        """If nothing has changed, the tensors that were read, in that order."""
        if not self._roots:
            return []
        return self._pattern.match(self._subjects()) if self._pattern else None

    def _subjects(self) -> list[object]:
        return list(map(weakref.ref.__call__, self._roots))
