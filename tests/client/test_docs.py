import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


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
