"""Patterns of Python objects and tensors, which the rank library matches. pattern.h defines the tests."""

import ctypes
import functools
import logging
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from weightsync._rank import native
from weightsync._rank.sources import abi

ANY, EQUAL, OBJECT, AT, KEEP, FIELD, ATTRIBUTE, ITEMS, ENTRIES, PREFETCH, GRAD, MEMORY = range(12)
_MEMORY_BLANKS = 7


class _Matcher(NamedTuple):
    match: Callable[..., int]
    python: "array[int]"
    torch: "array[int]"


class Draft:
    """A pattern while it is written."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.constants: list[object] = []
        """Whatever the words point at, and the library may follow."""

    def equal(self, value: object) -> None:
        self.constants.append(value)
        self.words += EQUAL, id(value)

    def instance(self, of: object, tests: int) -> None:
        """Tests that an object has the type of `of`. The caller must write `tests` more tests of it."""
        self.constants.append(type(of))
        self.words += OBJECT, id(type(of)), tests

    def field(self, name: str, code: int = FIELD) -> None:
        """The attribute's test must follow."""
        self.constants.append(name)
        self.words += code, id(name)

    def prefetch_fields(self, lines: int) -> None:
        """A test that any object with a `__dict__` passes. It makes the tests of its fields faster."""
        self.field("__dict__")
        self.words += OBJECT, id(dict), 1, PREFETCH, lines

    def key(self, key: object) -> None:
        self.constants.append(key)
        self.words.append(id(key))

    def items(self, values: Iterable[object]) -> None:
        listed = list(values)
        self.words += ITEMS, len(listed)
        for value in listed:
            self.equal(value)

    def collection(self, values: Iterable[object]) -> None:
        """Equal values, in a container that may be changed in place."""
        if type(values) in (tuple, torch.Size):
            self.equal(values)
        else:
            self.instance(values, 1)
            self.items(values)

    def memory(self, tensor: torch.Tensor) -> None:
        axes = torch.Tensor.dim(tensor)
        self.words += MEMORY, axes
        self.words += (0,) * (_MEMORY_BLANKS + 2 * axes)


class Pattern:
    """It keeps the draft's constants alive, and nothing that it has matched."""

    def __init__(self, draft: Draft, matcher: _Matcher) -> None:
        self._matcher = matcher
        self._constants = list(dict(zip(map(id, draft.constants), draft.constants, strict=True)).values())
        self._words = array("q", draft.words)
        # A shorter trail than a match needs only leaves its end without prefetching.
        self._trail = array("Q", [0]) * (len(self._words) // 2)
        parts = matcher.python, matcher.torch, self._words, self._trail
        self._header = array("Q", [*(part.buffer_info()[0] for part in parts), len(self._trail)])

    @staticmethod
    def record(draft: Draft, subject: object) -> "Pattern | None":
        """Fills the blanks in from `subject`. None if it does not match, or if this torch is unknown."""
        if (matcher := _matcher()) is None:
            return None
        pattern = Pattern(draft, matcher)
        return None if pattern.match(subject, record=True) is None else pattern

    def match(self, subject: object, *, record: bool = False) -> list[Any] | None:
        """The objects that the pattern captures, in its order, or None if it does not match."""
        captured: list[Any] = []
        try:
            matched = self._matcher.match(self._header.buffer_info()[0], id(subject), id(captured), record)
        except Exception:  # An attribute is gone, or a comparison has failed. Either is a change.
            return None
        return captured if matched else None


def available() -> bool:
    return _matcher() is not None


@functools.cache
def _matcher() -> _Matcher | None:
    # Unlike the library's other functions, this one is called with the GIL.
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int)
    match = signature(("ws_match", native.library()))
    try:
        with torch.inference_mode(False):
            matcher = _Matcher(match, array("Q", abi.python_table()), array("Q", abi.torch_table()))
            _test(matcher)
    except (AttributeError, LookupError, OSError) as error:
        logging.getLogger("weightsync").warning(
            "With torch %s, each sync looks at every tensor from Python, which is slower: %s",
            torch.__version__,
            error,
        )
        return None
    return matcher


def _test(matcher: _Matcher) -> None:
    """Requires that what is read outside torch's stable interface means what it is taken to mean."""
    changes: dict[str, Callable[[torch.Tensor], object]] = {
        "requires_grad": lambda tensor: tensor.requires_grad_(),
        "negation": lambda tensor: torch._C._set_neg(tensor, True),
        "storage": lambda tensor: tensor.set_(torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()),
    }
    memory = bytearray(8)
    for name, change in changes.items():
        tensor, draft = torch.frombuffer(memory, dtype=torch.float32), Draft()
        draft.instance(tensor, 2)
        draft.words += GRAD, 0
        draft.memory(tensor)
        pattern = Pattern(draft, matcher)
        pattern.match(tensor, record=True)
        before = pattern.match(tensor)
        change(tensor)
        if before is None or pattern.match(tensor) is not None:
            raise LookupError(f"the rank library cannot read a tensor's {name}")
