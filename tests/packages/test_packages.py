"""What `make dist` has left, and an install from git, each in a clean environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from bundle import outside_libraries
from weightsync import __version__

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(1800)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.variables = {
            key: value for key, value in os.environ.items() if not key.startswith(("WEIGHTSYNC", "PYTHON"))
        }
        self.variables["PATH"] = f"{folder}/venv/bin:/usr/bin:/bin"

    def run(self, *command):
        return subprocess.run(
            command, cwd=self.folder, env=self.variables, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def check_demo(self):
        assert self.run("weightsync", "--version").split() == ["weightsync", __version__]
        assert self.run("weightsync-agent", "--version").strip() == __version__
        (agent,) = self.folder.glob("venv/lib/*/site-packages/weightsync/bin/weightsync-agent")
        assert outside_libraries(agent) == []
        assert (
            len(re.findall(r"\bdelta\b.*\bmemory\b", self.run("weightsync", "demo", "--model", "tiny"))) >= 4
        )


def test_all_three_have_the_one_version():
    names = sorted(re.sub(r"-py3-.*\.whl", ".whl", path.name) for path in (ROOT / "dist").iterdir())
    assert names == [f"weightsync-{__version__}.{ending}" for ending in ("tar.gz", "tgz", "whl")]
    with tarfile.open(ROOT / f"dist/weightsync-{__version__}.tgz") as chart:
        assert {"weightsync/files/dashboard.json", "weightsync/files/alerts.yaml"} < set(chart.getnames())
    with tarfile.open(ROOT / f"dist/weightsync-{__version__}.tar.gz") as source:
        assert [name for name in source.getnames() if re.search(r"/(build|\.venv|\.cuda|bin)/", name)] == []


def test_the_wheel_syncs_with_little_and_runs_the_demo_with_its_extra(tmp_path):
    (wheel,) = (ROOT / "dist").glob("*.whl")
    environment = Environment(tmp_path)
    environment.run("pip", "install", "--no-compile", wheel)
    installed = {each["name"].lower() for each in json.loads(environment.run("pip", "list", "--format=json"))}
    assert installed.isdisjoint({"transformers", "peft", "numpy", "grpcio", "safetensors"})
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert environment.run("python", "-c", example).split()[-3::2] == ["delta", "memory"]
    environment.run("pip", "install", "--no-compile", f"{wheel}[demo]")
    environment.check_demo()


def test_pip_builds_it_from_git(tmp_path):
    environment = Environment(tmp_path)
    environment.run("pip", "install", "--no-compile", f"weightsync[demo] @ git+file://localhost{ROOT}")
    environment.check_demo()
