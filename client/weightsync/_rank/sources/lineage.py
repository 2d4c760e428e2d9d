"""Recognises other packages' classes without importing those packages."""

import functools
from collections.abc import Callable


def _lineage(cls: type) -> frozenset[str]:
    """`cls` and its bases as "package.Class". The module in between differs from release to release."""
    return frozenset(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)


lineage: Callable[[type], frozenset[str]] = functools.lru_cache(maxsize=4096)(_lineage)


def is_dtensor(cls: type) -> bool:
    return "torch.DTensor" in lineage(cls)
