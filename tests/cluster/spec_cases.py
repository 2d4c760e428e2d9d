"""Specs to judge: those of the shared table, and generated ones."""

import copy
import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CRD = ROOT / "charts/weightsync/crds/weightsyncs.weightsync.io.yaml"
SCHEMA = yaml.safe_load(CRD.read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
SMALLEST = {"trainer": {"selector": {}}, "rollouts": [{"selector": {}}]}


class _TableLoader(yaml.SafeLoader):
    def text(self, node):
        return re.sub(r"<(.)\*(\d+)>", lambda found: found[1] * int(found[2]), node.value)

    def long_list(self, node):
        count, item = self.construct_sequence(node, deep=True)
        return [json.loads(json.dumps(item).replace("#", str(index))) for index in range(count)]

    def long_map(self, node):
        count, value = self.construct_sequence(node, deep=True)
        return {f"k{index}": value for index in range(count)}


_TableLoader.add_constructor("tag:yaml.org,2002:str", _TableLoader.text)
_TableLoader.add_constructor("!list", _TableLoader.long_list)
_TableLoader.add_constructor("!map", _TableLoader.long_map)
TABLE = yaml.load((ROOT / "tests/spec/cases.yaml").read_text(encoding="utf-8"), _TableLoader)


def spec_with(values):
    """The smallest valid spec, with each value at its path, such as `rollouts.0.name`."""
    spec = copy.deepcopy(SMALLEST)
    for path, value in values.items():
        *parents, last = path.split(".")
        place = spec
        for key in parents:
            place = place[int(key)] if key.isdigit() else place.setdefault(key, {})
        place[last] = copy.deepcopy(value)
    return spec


def fields(schema, path=""):
    """Yields the path and schema of every field under `schema`."""
    if "items" in schema:
        schema, path = schema["items"], f"{path}0."
    for name, field in schema.get("properties", {}).items():
        yield path + name, field
        yield from fields(field, f"{path}{name}.")


SPEC_FIELDS = dict(fields(SCHEMA["properties"]["spec"]))


def generated_combination(random):
    """Every value is valid alone, so only a rule can refuse it."""
    choices = {
        path: field.get("enum") or [field["minimum"], 1, 2]
        for path, field in SPEC_FIELDS.items()
        if ("enum" in field or "minimum" in field) and "selector" not in path
    }
    return spec_with({path: random.choice(each) for path, each in choices.items() if random.random() < 0.6})


def generated_text(random):
    """A valid duration, quantity or label, after an edit or two."""
    kind, text, parts = random.choice(
        [
            ("duration", random.choice(["1m30s", "719.5h", "100ms"]), [*"0019.hms-+ un", "ms", "1h"]),
            ("quantity", random.choice(["1.5Gi", "4Ei", "12e6", "40k"]), [*"0019.eEikKmM-+ ", "18"]),
            ("key", random.choice(["a.b/c-d", "a" * 63]), "aZ0-_./ é"),
            ("value", random.choice(["a-b", "a" * 63]), "aZ0-_./ é"),
        ]
    )
    for _ in range(random.randint(1, 2)):
        place = random.randint(0, len(text))
        text = text[:place] + random.choice([*parts, "", ""]) + text[place + random.randint(0, 1) :]
    places = {
        "duration": [("transfer.timeout", text), ("rollouts.0.staleAfter", text)],
        "quantity": [("hostMemory.limit", text)],
        "key": [
            ("trainer.selector.matchLabels", {text: "a"}),
            ("trainer.selector.matchExpressions", [{"key": text, "operator": "Exists"}]),
        ],
        "value": [("rollouts.0.selector.matchLabels", {"a": text})],
    }
    return spec_with(dict([random.choice(places[kind])]))
