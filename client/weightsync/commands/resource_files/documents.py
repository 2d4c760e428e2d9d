"""The documents in what `-f` names: a YAML or JSON file, a folder of them, or standard input."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yaml.reader import Reader

from weightsync.commands.resource_files.yaml_loader import read_yaml
from weightsync.errors import SpecError

_MAX_BYTES = 16 << 20
_SUFFIXES = (".yaml", ".yml", ".json")
_SPACE = re.compile(r"[ \t\r\n]*")


def read_documents(path: str) -> Iterator[tuple[str, Any]]:
    """Yields each document that is not empty, with its place as `file:line`."""
    for source, data in _files(path):
        text = _decode(data, source)
        try:
            documents = list(_read_json(text, source))
        except (ValueError, RecursionError):
            # YAML takes in JSON, so it also finds what is wrong with a JSON file, and on which line.
            documents = list(read_yaml(text, source))
        yield from ((place, document) for place, document in documents if document is not None)


def _files(path: str) -> Iterator[tuple[str, bytes]]:
    try:
        if path == "-":
            yield "standard input", sys.stdin.buffer.read(_MAX_BYTES + 1)
            return
        names = [path]
        if path and Path(path).is_dir():
            names = sorted(
                str(each) for each in Path(path).iterdir() if each.suffix in _SUFFIXES and not each.is_dir()
            )
        for name in names:
            with open(name, "rb") as file:
                yield name, file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read {error.filename or path!r}: {error.strerror}.") from None


def _decode(data: bytes, source: str) -> str:
    if len(data) > _MAX_BYTES:
        raise SpecError(f"{source} is larger than the limit, {_MAX_BYTES >> 20} MiB.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise SpecError(
            f"{source}:{line}: this is not {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if found := Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise SpecError(f"{source}:{line}: {found[0]!r} is not text. Remove it, or save the file as UTF-8.")
    # Files that were joined with `cat` each keep their byte-order mark.
    return text.replace("\n\ufeff", "\n")


def _read_json(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, as `jq` writes them. YAML takes neither that nor surrogate escapes."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    line, counted, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        if not text.startswith("{", start) or text.startswith("{}", start):
            raise ValueError("not a resource in JSON")
        line, counted = line + text.count("\n", counted, start), start
        document, end = decoder.raw_decode(text, start)
        yield f"{source}:{line}", document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key is repeated")
    return mapping
