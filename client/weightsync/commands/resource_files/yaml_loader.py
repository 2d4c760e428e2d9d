"""PyYAML's safe loader, with limits, a refusal of repeated keys, and kubectl's reading of unquoted values."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import yaml
from yaml.composer import Composer

from weightsync.commands.resource_files import scalars
from weightsync.errors import SpecError

if TYPE_CHECKING:
    _SafeLoader = yaml.SafeLoader
else:
    _SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_MAX_DEPTH = 100
# A file's size with its aliases written out, where a value counts for its text and a fixed part.
_MAX_SIZE = 16 << 20
_VALUE_SIZE = 32
_CORE = "tag:yaml.org,2002:"
_TEXT, _MERGE, _UNQUOTED = _CORE + "str", _CORE + "merge", "!unquoted"
_TAGS = {None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the non-breaking space on this line or the one above.",
}


def read_yaml(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Yields each document, with the place where it begins."""
    loader = _Loader(text, source)
    try:
        while loader.check_node():
            node: Any = loader.get_node()
            yield loader.place(node), loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = ""
        if error.context and error.context_mark:
            context = f" ({error.context} on line {error.context_mark.line + 1})"
        # The parser may notice only on the line after the cause.
        near = "".join(text.split("\n", line)[max(line - 2, 0) : line])
        hint = next((f" {hint}" for character, hint in _HINTS.items() if character in near), "")
        raise SpecError(f"{source}:{line}: this is not valid YAML: {error.problem}{context}.{hint}") from None


class _PythonComposer(Composer):
    """Takes precedence over CSafeLoader's composer, which cannot be extended and recurses with no limit."""


class _Loader(_PythonComposer, _SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        _SafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._source = source
        self._depth = self._size = 0
        self._anchored_sizes: dict[yaml.Node | None, int] = {}

    def place(self, item: Any) -> str:
        return f"{self._source}:{item.start_mark.line + 1}"

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Applies the limits as the file is read, before memory is spent on it."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if (size := self._anchored_sizes.get(self.anchors.get(str(event.anchor)))) is None:
                raise self._error(
                    event, f"*{event.anchor} names no anchor that ends before it. If it is a glob, quote it"
                )
            self._count(event, size)
            return super().compose_node(parent, index)
        if self._depth > _MAX_DEPTH:
            raise self._error(event, f"this is nested more than {_MAX_DEPTH} levels deep")
        if event.tag not in _TAGS:
            raise self._error(event, f"the tag {event.tag!r} is not supported. If it is text, quote it")
        self.anchors.pop(event.anchor, None)  # kubectl lets an anchor be defined again, and PyYAML does not.
        before = self._size
        self._count(event, _VALUE_SIZE + len(getattr(event, "value", "")))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchored_sizes[node] = self._size - before
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        tag = self.peek_event().tag
        node = super().compose_scalar_node(anchor)
        node.tag = _TEXT if tag in ("!", _TEXT) or (node.style and tag is None) else _UNQUOTED
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        written: set[str] = set()
        for position, (key, value) in enumerate(node.value):
            name = self._key_text(key)
            if name in written:
                raise self._error(key, f"the key {name[:80]!r} is repeated. Is a line with --- missing?")
            if merges := name == "<<" and key.tag == _UNQUOTED:
                self._check_merge(key, value, written)
            written.add(name)
            node.value[position] = yaml.ScalarNode(_MERGE if merges else _TEXT, name), value
        self.flatten_mapping(node)  # Now, so that a later merge of this mapping sees all its keys.
        return node

    def construct_unquoted(self, node: Any) -> scalars.Scalar:
        try:
            return scalars.resolve(node.value)
        except ValueError as error:
            raise self._error(node, f"{error}. If it is text, quote it") from None

    def _key_text(self, key: yaml.Node) -> str:
        if isinstance(key, yaml.ScalarNode) and (value := self.construct_object(key)) is not None:
            return scalars.as_key(value)
        raise self._error(key, "a key must be text")

    def _check_merge(self, key: yaml.Node, value: yaml.Node, written: set[str]) -> None:
        parts = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(part, yaml.MappingNode) for part in parts):
            raise self._error(key, "<< takes a mapping, or a list of mappings")
        # kubectl lets the merged value win here, and the YAML standard the written one.
        if shared := written & {name.value for part in parts for name, _ in part.value}:
            raise self._error(
                key, f"<< also sets {min(shared)[:80]!r}. Move it above the keys that override it"
            )

    def _count(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise self._error(event, "the file holds too many values, counting what its aliases repeat")

    def _error(self, item: Any, problem: str) -> SpecError:
        return SpecError(f"{self.place(item)}: {problem}.")


_Loader.add_constructor(_UNQUOTED, _Loader.construct_unquoted)
