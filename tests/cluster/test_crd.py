"""The CRD on a real API server, and that it and the agent judge every spec alike."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from spec_cases import (
    CRD,
    ROOT,
    SCHEMA,
    SMALLEST,
    SPEC_FIELDS,
    TABLE,
    fields,
    generated_combination,
    generated_text,
    spec_with,
)

from testbed.api import path_of
from testbed.errors import ApiError
from testbed.waiting import until
from weightsync.cluster import Agent, agent_binary
from weightsync.commands.resource_files.resources import read_resources

PAGE = (ROOT / "docs/resource.md").read_text()


def resource(spec, name="judged"):
    return {
        "apiVersion": "weightsync.io/v1alpha1",
        "kind": "WeightSync",
        "metadata": {"name": name},
        "spec": spec,
    }


class Judges:
    """Each gives its reason for refusing a spec, or None."""

    def __init__(self, plane, agent):
        self._plane, self._agent = plane, agent

    def stored(self, spec):
        path = f"{path_of('WeightSync')}?dryRun=All&fieldValidation=Strict"
        return self._plane.api.request("POST", path, resource(spec))["spec"]

    def server(self, spec):
        try:
            self.stored(spec)
        except ApiError as error:
            if error.code not in (400, 422):
                raise
            return str(error)
        return None

    def agent(self, spec):
        command = [agent_binary(), "configure", "--agents", self._agent.address]
        result = subprocess.run(command, input=json.dumps({"judged": spec}), capture_output=True, text=True)
        assert result.returncode in (0, 2), result.stderr
        return result.stderr if result.returncode else None

    def both(self, specs):
        with ThreadPoolExecutor(1) as pool:
            return list(zip(pool.map(self.server, specs), map(self.agent, specs), strict=True))


@pytest.fixture(scope="module")
def judges(plane):
    plane.kubectl("apply", "--server-side", "--warnings-as-errors", "-f", CRD)
    plane.kubectl("wait", "--for=condition=Established", "-f", CRD)
    # This also refreshes kubectl's cache, which a short name does not.
    until(lambda: "weightsyncs" in plane.kubectl("api-resources"), "the resource to be listed")
    with Agent() as agent:
        yield Judges(plane, agent)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row["at"])
def test_both_follow_the_table(judges, row):
    assert row.keys() <= {"at", "with", "valid", "invalid", "says"}
    cases = [(value, kind == "valid") for kind in ("valid", "invalid") for value in row.get(kind, [])]
    specs = [spec_with({**row.get("with", {}), row["at"]: value}) for value, _ in cases]
    needed = [row["at"].rpartition(".")[2], row.get("says", "")]

    def right(reason, valid):
        return reason is None if valid else reason is not None and all(part in reason for part in needed)

    assert not [
        (judge, repr(value)[:100], reason and reason[:500])
        for (value, valid), reasons in zip(cases, judges.both(specs), strict=True)
        for judge, reason in zip(("server", "agent"), reasons, strict=True)
        if not right(reason, valid)
    ]


@pytest.mark.parametrize(("generate", "count"), [(generated_combination, 60), (generated_text, 100)])
def test_both_agree_on_generated_specs(judges, generate, count):
    specs = [generate(random.Random(seed)) for seed in range(count)]
    verdicts = judges.both(specs)
    assert not [
        (spec, server, agent)
        for spec, (server, agent) in zip(specs, verdicts, strict=True)
        if (server is None) != (agent is None)
    ]
    assert count / 5 < sum(server is None for server, _ in verdicts) < count * 4 / 5


def test_both_know_the_same_fields_and_choices(judges):
    beside = {"trainer.selector.matchExpressions": [{"key": "a", "operator": "Exists"}]}
    for path, field in SPEC_FIELDS.items():
        if path.startswith("rollouts.0.selector."):
            continue
        if "enum" in field:
            assert f"one of {', '.join(field['enum'])}, not" in judges.agent(spec_with({**beside, path: "?"}))
        if names := field.get("items", field).get("properties"):
            unknown = f"{path}.0.unknown" if "items" in field else f"{path}.unknown"
            assert f"fields are {', '.join(names)}." in judges.agent(spec_with({**beside, unknown: 1}))
    names = SCHEMA["properties"]["spec"]["properties"]
    assert f"fields are {', '.join(names)}." in judges.agent(spec_with({"unknown": 1}))


@pytest.mark.parametrize("path", ["trainer", "trainer.selector", "rollouts", "rollouts.0.selector"])
def test_only_kubernetes_needs_selectors(judges, path):
    spec = spec_with({path: None})
    assert f"spec.{path.replace('.0', '[0]')}: Required value" in judges.server(spec)
    assert judges.agent(spec) is None


def test_the_longest_lists_fit_the_cost_limit_of_the_rules(judges):
    keys = [f"app.kubernetes.io/label-{index}" for index in range(64)]
    selector = {
        "matchLabels": dict.fromkeys(keys, "a"),
        "matchExpressions": [{"key": key, "operator": "Exists"} for key in keys],
    }
    globs = [f"model.layers.{index}.self_attn.rotary_emb.*" for index in range(4096)]
    groups = [{"name": f"g{index}", "selector": selector} for index in range(64)]
    spec = spec_with({"rollouts": groups, "transfer.exclude": globs, "checker.skip": globs})
    assert judges.both([spec]) == [(None, None)]


def test_the_defaults_are_the_agents(judges):
    """tests/common/spec_test.cc compares the agent's with the same file."""
    assert judges.stored(SMALLEST) == json.loads((ROOT / "tests/spec/defaults.json").read_text())


def test_a_label_without_a_value_still_narrows_the_selector(judges):
    stored = judges.stored(spec_with({"trainer.selector.matchLabels": {"role": None}}))
    assert stored["trainer"]["selector"] == {"matchLabels": {"role": ""}}


def written(default):
    return str(default).lower() if isinstance(default, bool) else str(default)


def test_the_page_lists_the_fields_with_their_defaults_and_choices():
    rows = {row[0]: row[1:] for row in re.findall(r"^\| `([\w.\[\]]+)` \| (.*?) \| (.*?) \|", PAGE, re.M)}
    leaves = {
        path.replace(".0", "[]"): field
        for path, field in SPEC_FIELDS.items()
        if path.endswith("selector") or ("." in path and "selector" not in path)
    }
    assert list(rows) == list(leaves)
    for path, field in leaves.items():
        default, values = rows[path]
        assert re.findall("`(.*)`", default) == ([written(field["default"])] if "default" in field else []), (
            path
        )
        if "enum" in field:
            assert re.findall("`(.*?)`", values) == field["enum"]


def test_the_pages_example_is_valid(judges):
    (example,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert judges.both([yaml.safe_load(example)["spec"]]) == [(None, None)]


def test_every_field_is_described_and_bounded():
    bounds = {"string": "maxLength", None: "maxLength", "array": "maxItems"}
    for path, field in fields(SCHEMA):
        if path in ("apiVersion", "kind", "metadata"):
            continue
        assert field.get("description", "").endswith("."), path
        assert "additionalProperties" not in field or "maxProperties" in field, path
        for part in filter(None, (field, field.get("items"), field.get("additionalProperties"))):
            assert "enum" in part or bounds.get(part.get("type"), "type") in part, path
        # kubectl explain does not show defaults.
        if field.get("default") not in (None, [], {}):
            assert re.search(f'The default is "?{written(field["default"])}"?\\.$', field["description"]), (
                path
            )


@pytest.mark.usefixtures("judges")
def test_kubectl_explains_a_field(plane):
    text = " ".join(plane.kubectl("explain", "ws.spec.rollouts.staleAfter").split())
    assert SPEC_FIELDS["rollouts.0.staleAfter"]["description"] in text


@pytest.mark.usefixtures("judges")
def test_kubectl_shows_the_status(plane):
    plane.api.create(resource(SMALLEST, "shown"))
    since = {"message": "Fine.", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    status = {
        "version": 1 << 40,
        "replicas": "0/2",
        "readyReplicas": "1/2",
        "coordinator": {"node": "node-1"},
        "lastUpdate": {"mode": "Delta", "step": 7, "time": since["lastTransitionTime"]},
        "conditions": [
            {"type": "Verified", "status": "True", "reason": "Passed", **since},
            {"type": "Ready", "status": "False", "reason": "Behind", **since},
        ],
    }
    assert plane.api.patch("WeightSync", "shown/status", {"status": status})["metadata"]["generation"] == 1

    def row(*flags):
        header, values = plane.kubectl("get", "ws", "shown", *flags).splitlines()
        return dict(zip(header.split(), values.split(), strict=True))

    narrow, wide = row(), row("-o", "wide")
    assert list(narrow) == ["NAME", "READY", "VERSION", "REPLICAS", "VERIFIED", "REASON", "AGE"]
    assert list(narrow.values())[:-1] == ["shown", "False", str(1 << 40), "1/2", "True", "Behind"]
    assert [wide[name] for name in ("CURRENT", "MODE", "STEP", "COORDINATOR", "MESSAGE")] == [
        "0/2",
        "Delta",
        "7",
        "node-1",
        "Fine.",
    ]


@pytest.mark.usefixtures("judges")
def test_apply_reads_what_kubectl_prints(plane, tmp_path):
    spec = spec_with({"trainer.selector.matchLabels": {"a": "1e3", "b": "no"}, "transfer.exclude": ["*.é"]})
    plane.create_namespace("printed")
    plane.kubectl("apply", "-n", "printed", "-f", "-", input=json.dumps(resource(spec, "grpo")))
    stored = plane.api.patch("WeightSync", "grpo/status", {"status": {"version": 3}}, "printed")
    for arguments in (["-o", "yaml", "--show-managed-fields"], ["grpo", "-o", "json"]):
        (tmp_path / "file").write_text(plane.kubectl("get", "ws", "-n", "printed", *arguments))
        assert read_resources([str(tmp_path / "file")]).specs == {"grpo": stored["spec"]}


def test_apply_reads_yaml_as_kubectl_does(plane, tmp_path):
    plain = (
        "2026-01-02 2026-01-02T03:04:05Z 1:30 y n Yes oFF ON ~ Null None 010 08 0o17 0x1F 0b11 -0 +1 "
        "1_000 _1 1e3 1E+3 1.0 1. .5 -.5 ._5 1e999 1.2.3 64Gi 5m 0x = << inf nan 1e 12e6 9223372036854775807"
    )
    scalars = [*plain.split(), "'1'", '"no"', "!!str 1", '!!int "1"', "|\n    1", ">-\n    1"]
    file = tmp_path / "file"
    file.write_text(
        "apiVersion: weightsync.io/v1alpha1\nkind: WeightSync\nmetadata: {name: a}\nspec:\n"
        "  keys: &a {1: a, on: a, 1.5: a, 0x10: a, shared: a, own: a}\n"
        "  merged: {<<: [{shared: b}, *a], own: c}\n"
        + "".join(f"  k{index}: {text}\n" for index, text in enumerate(scalars))
    )
    theirs = json.loads(
        plane.kubectl("patch", "--local", "--type=merge", "-p", "{}", "-o", "json", "-f", file)
    )
    assert read_resources([str(file)]).specs["a"] == theirs["spec"]
