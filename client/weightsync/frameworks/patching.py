"""Patches a framework's classes. A missing attribute raises an error that names the release."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from weightsync.frameworks import releases


def need(package: str, owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise releases.unfit(package, f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
    return getattr(owner, name)


def wrap(package: str, owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has `hook` called in place of a method, with the method as its first argument. It is idempotent."""
    original = need(package, owner, name)
    if getattr(original, "_weightsync_hook", None) is hook:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    vars(wrapper)["_weightsync_hook"] = hook
    setattr(owner, name, wrapper)


def after_import(name: str, attach: Callable[[ModuleType], None]) -> None:
    """What `attach` raises comes out of the import."""
    if name in sys.modules:
        attach(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, attach))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, attach: Callable[[ModuleType], None]) -> None:
        self._name, self._attach = name, attach

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._attach(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
