"""The WeightSync resources among a user's documents. The agent checks their specs."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightsync.commands.resource_files.documents import read_documents
from weightsync.errors import SpecError

_GROUP = "weightsync.io"
_API_VERSION = f"{_GROUP}/v1alpha1"
_KIND = "WeightSync"
_MAX_NAME = 253
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}
_METADATA = {
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *("uid", "resourceVersion", "generation", "managedFields", "selfLink"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
}


@dataclass
class Resources:
    specs: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def read_resources(paths: Sequence[str]) -> Resources:
    found = Resources()
    for path in paths:
        for start, document in read_documents(path):
            for place, item in _items(start, document):
                _add(found, place, item)
    if not found.specs:
        where = ", ".join("standard input" if path == "-" else path for path in paths)
        raise SpecError(f"there is no resource of kind {_KIND} in {where}.")
    return found


def spec_json(spec: object, place: str) -> str:
    try:
        return json.dumps(spec, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise SpecError(f"{place}: the spec is nested too deeply.") from None
    except ValueError:
        raise SpecError(f"{place}: the spec holds a number that is not finite.") from None


def _items(place: str, document: Any) -> Iterator[tuple[str, Any]]:
    kind = document.get("kind") if isinstance(document, dict) else None
    if not (isinstance(kind, str) and kind.endswith("List") and "items" in document):
        yield place, document
    elif isinstance(items := document["items"] or [], list):
        yield from ((f"{place}: items[{index}]", item) for index, item in enumerate(items))
    else:
        raise SpecError(f"{place}: the items of a {kind} must be a list.")


def _add(found: Resources, place: str, item: Any) -> None:
    kind = item.get("kind") if isinstance(item, dict) else None
    if not isinstance(kind, str) or not kind:
        if isinstance(item, dict) and any(_nearest(key, _FIELDS) == "kind" != key for key in item):
            _check_fields(place, "the resource", item, _FIELDS)
        raise SpecError(f"{place}: this is not a resource: it needs apiVersion, kind, metadata and spec.")
    version = item.get("apiVersion")
    ours = isinstance(version, str) and version.lower().partition("/")[0] == _GROUP
    if not ours and kind.lower() != _KIND.lower():
        if "items" in item:
            raise SpecError(f"{place}: items are read only from a document of kind List, and not within one.")
        found.skipped.append(f"{place}: skipped {_shown(kind)}, which is not a {_KIND}")
        return
    if kind != _KIND:
        raise SpecError(f"{place}: kind must be {_KIND}, not {_shown(kind)}.")
    _check_fields(place, "the resource", item, _FIELDS)
    if version != _API_VERSION:
        raise SpecError(f"{place}: apiVersion must be {_API_VERSION}, not {_shown(version)}.")
    name = _name(place, item.get("metadata"))
    if name in found.specs:
        raise SpecError(
            f'{place}: "{name}" is also the name of the {_KIND} at {found.places[name]}. '
            "Rename one: there are no namespaces without Kubernetes."
        )
    found.specs[name], found.places[name] = item.get("spec"), place


def _name(place: str, metadata: Any) -> str:
    if isinstance(metadata, dict):
        _check_fields(place, "metadata", metadata, _METADATA)
    if not isinstance(metadata, dict) or metadata.get("name") is None:
        raise SpecError(f"{place}: metadata.name is missing. It names the sync.")
    name = metadata["name"]
    if not isinstance(name, str):
        raise SpecError(f"{place}: metadata.name must be text, not {_shown(name)}. Quote it.")
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        raise SpecError(
            f"{place}: metadata.name must be up to {_MAX_NAME} lower-case letters and digits, "
            f"with '-' and '.' between them, not {_shown(name)}."
        )
    return name


def _check_fields(place: str, what: str, mapping: dict[str, Any], known: set[str]) -> None:
    """A spec that is misspelt or wrongly indented would otherwise apply as the defaults."""
    for key in mapping:
        if key not in known:
            nearest = _nearest(key, known)
            advice = f"Did you mean {nearest}?" if nearest else "Check its spelling and indentation."
            raise SpecError(f"{place}: {what} has no field {_shown(key)}. {advice}")


def _nearest(key: object, known: set[str]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(key)[:80].lower(), sorted(by_lower), n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "empty" if value is None else json.dumps(value)[:80]
