import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightsync
from testbed.sandbox import Sandbox
from weightsync._proto import control_pb2

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    output = subprocess.run(
        [sys.executable, "-c", example], capture_output=True, text=True, check=True
    ).stdout
    rows = [line.split() for line in output.splitlines()]
    assert [(version, mode, verified) for version, mode, _, verified in rows] == [
        ("1", "full", "memory"),
        ("2", "delta", "memory"),
        ("3", "delta", "memory"),
    ]
    assert int(rows[1][2]) < int(rows[0][2]) / 10


def test_getting_started_without_kubernetes(tmp_path):
    section = page("getting-started").split("\n## Without Kubernetes")[1].split("\n### ")[0]
    for text, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", section, re.DOTALL):
        (tmp_path / name).write_text(text)
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    sandbox = Sandbox()
    try:  # on a loopback address of its own, in place of the page's
        command = ["bash", "-ec", script.replace("127.0.0.1", sandbox.address())]
        shell = sandbox.spawn(
            command, tmp_path / "log", {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}, tmp_path
        )
        code = shell.wait(120)
    finally:
        sandbox.close()
    output = (tmp_path / "log").read_text()
    assert code == 0, output
    updates = re.findall(r"^version \d+: (\w+), (\d+) bytes, verified in memory", output, re.MULTILINE)
    assert [mode for mode, _ in updates][:3] == ["full", "delta", "delta"]
    assert int(updates[1][1]) < int(updates[0][1]) / 10
    for said in (
        "first created",
        "1/1 current",
        "as version 4: delta",
        "1 of 1 replica updated",
        "rollout-0 to rollout-1",
    ):
        assert said in output, output


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (each.parent / file if file else each, anchor)
        for each in pages
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", each.read_text())
    ]
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []
    assert set(pages[1:]) <= {path for path, _ in links[: pages[0].read_text().count("](")]}


@pytest.mark.parametrize("name", ["status", "push", "plan"])
def test_each_commands_table_has_its_flags(name, command):
    section = page("commands").split(f"\n## {name}\n")[1].split("\n## ")[0]
    rows = "".join(re.findall(r"^\| `-.*?\|", section, re.MULTILINE))
    usage = command(name, "--help")[1].split("\n\n")[0].replace("[-w]", "[--watch]")
    assert set(re.findall(r"`(-[\w-]+)`", rows)) == set(re.findall(r"\[(-[\w-]+)", usage)) - {"-h", "--json"}


def test_the_states_of_a_replica_are_in_the_manual_and_on_the_dashboard():
    states = {name.lower() for name in control_pb2.ReplicaState.Activity.keys()} - {"unknown"} | {"lost"}  # noqa: SIM118
    assert set(re.findall(r"^\| `([a-z]+)` \|", page("commands"), re.MULTILINE)) == states
    dashboard = (ROOT / "charts/weightsync/files/dashboard.json").read_text()
    assert set(re.findall(r'"(\w+)": \{"text"', dashboard)) == states


def test_the_reference_has_the_real_signatures_fields_and_errors():
    reference = page("reference")
    owners = {
        "weightsync": weightsync,
        "publisher": weightsync.Publisher,
        "subscriber": weightsync.Subscriber,
        "driver": weightsync.Driver,
    }
    calls = re.findall(rf"\b({'|'.join(owners)})\.(\w+)\(([^()]*=[^()]*)\)", reference.split("```")[1])
    assert len(calls) > 10
    for owner, name, arguments in calls:
        real = inspect.signature(getattr(owners[owner], name)).parameters.values()
        defaults = {each.name: each.default for each in real if each.default is not each.empty}
        assert {
            key: ast.literal_eval(value) for key, value in re.findall(r"(\w+)=([^,]+)", arguments)
        } == defaults

    def first_column(heading):
        rows = re.findall(
            r"^\| (`.*?) \|", reference.split(f"### {heading}")[1].split("\n#")[0], re.MULTILINE
        )
        return set(re.findall(r"\w+", " ".join(rows)))

    assert first_column("Reports") == {field.name for field in dataclasses.fields(weightsync.Report)}
    assert first_column("Errors") == {
        error.__name__
        for error in weightsync.Error.__subclasses__()
        if error.__module__ == "weightsync.errors"
    }
    assert all(hasattr(weightsync, name) for name in weightsync.__all__)


def test_each_folder_includes_only_those_above_it_in_the_architecture():
    order = re.findall(
        r"^\| `(common|agent/\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    assert set(order) == {
        "common",
        *(f"agent/{path.name}" for path in (ROOT / "agent").iterdir() if path.is_dir()),
    }
    for place, folder in enumerate(order):
        for source in [*(ROOT / folder).rglob("*.h"), *(ROOT / folder).rglob("*.cc")]:
            included = re.findall(r'#include "(common|agent/\w+)/', source.read_text())
            assert set(included) <= set(order[: place + 1]), source


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("agent", "operator/"),
        ("common", "operator/"),
        ("operator", "agent/"),
        ("operator/reconcile", "operator/loop/"),
    ],
)
def test_the_operator_and_the_agent_stay_apart(folder, banned):
    sources = [*(ROOT / folder).rglob("*.h"), *(ROOT / folder).rglob("*.cc")]
    assert sources
    assert [source for source in sources if f'#include "{banned}' in source.read_text()] == []
