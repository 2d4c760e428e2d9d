"""YAML as plain values, built from the parser's events so that every limit holds before memory is spent."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from weightsync.commands.resource_files import scalars
from weightsync.errors import SpecError

_MAX_DEPTH = 100
# A file's size with its aliases written out, where a value counts for its text and a fixed part.
_MAX_SIZE = 16 << 20
_VALUE_SIZE = 32
_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = {"!", _CORE + "str"}
_TAGS = {None, *_TEXT_TAGS, *(_CORE + name for name in ("int", "float", "bool", "null", "map", "seq"))}
_UNSEEN = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the non-breaking space on this line or the one above.",
}


class _Anchored(NamedTuple):
    value: Any
    size: int


def read_yaml(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Yields each document, with the place where it begins."""
    try:
        yield from _Reader(text, source).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = ""
        if error.context and error.context_mark:
            context = f" ({error.context} on line {error.context_mark.line + 1})"
        # The parser may notice only on the line after the cause.
        near = "".join(text.split("\n", line)[max(line - 2, 0) : line])
        hint = next((f" {hint}" for unseen, hint in _UNSEEN.items() if unseen in near), "")
        raise SpecError(f"{source}:{line}: this is not valid YAML: {error.problem}{context}.{hint}") from None


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._source = source
        self._anchors: dict[str, _Anchored] = {}
        self._size = 0

    def documents(self) -> Iterator[tuple[str, Any]]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors.clear()
                yield self._place(event), self._value(event, 0)

    def _place(self, event: Any) -> str:
        return f"{self._source}:{event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str) -> SpecError:
        return SpecError(f"{self._place(event)}: {problem}.")

    def _count(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise self._error(event, "the file holds too many values, counting what its aliases repeat")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            anchored = self._anchors.get(str(event.anchor))
            if anchored is None:
                raise self._error(
                    event, f"*{event.anchor} names no anchor that ends before it. If it is a glob, quote it"
                )
            self._count(event, anchored.size)
            return anchored.value
        if depth > _MAX_DEPTH:
            raise self._error(event, f"this is nested more than {_MAX_DEPTH} levels deep")
        if event.tag not in _TAGS:
            raise self._error(event, f"the tag {event.tag!r} is not supported. If it is text, quote it")
        before = self._size
        self._count(event, _VALUE_SIZE)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _scalar(self, event: yaml.ScalarEvent) -> scalars.Scalar:
        self._count(event, len(event.value))
        if event.tag in _TEXT_TAGS or (event.style and event.tag is None):
            return str(event.value)
        try:
            return scalars.resolve(event.value)
        except ValueError as error:
            raise self._error(event, f"{error}. If it is text, quote it") from None

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        written: set[str] = set()
        for event in self._children():
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if key is None or isinstance(key, dict | list):
                raise self._error(event, "a key must be text")
            key = scalars.as_key(key)
            if key in written:
                raise self._error(event, f"the key {key[:80]!r} is repeated. Is a line with --- missing?")
            written.add(key)
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style:
                self._merge(event, value, mapping)
            else:
                mapping[key] = value
        return mapping

    def _merge(self, event: Any, value: Any, mapping: dict[str, Any]) -> None:
        merged: dict[str, Any] = {}
        for part in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(part, dict):
                raise self._error(event, "<< takes a mapping, or a list of mappings")
            merged |= part
        # kubectl lets the merged value win here, and the YAML standard the written one.
        if shared := sorted(merged.keys() & mapping.keys()):
            raise self._error(
                event, f"<< also sets {shared[0][:80]!r}. Move it above the keys that override it"
            )
        mapping |= merged
