"""What `make dist` has left, and an install from git, each in a clean environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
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
            len(
                re.findall(
                    r"\bdelta\b.*\bmemory\b.*\bcpu\b", self.run("weightsync", "demo", "--model", "tiny")
                )
            )
            >= 4
        )


def readme_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return example


def test_all_three_have_the_one_version():
    names = sorted(re.sub(r"-py3-.*\.whl", ".whl", path.name) for path in (ROOT / "dist").iterdir())
    assert names == [f"weightsync-{__version__}.{ending}" for ending in ("tar.gz", "tgz", "whl")]
    with tarfile.open(ROOT / f"dist/weightsync-{__version__}.tgz") as chart:
        assert {"weightsync/files/dashboard.json", "weightsync/files/alerts.yaml"} < set(chart.getnames())
    with tarfile.open(ROOT / f"dist/weightsync-{__version__}.tar.gz") as source:
        assert [
            name for name in source.getnames() if re.search(r"/(build|\.venv|\.cuda|bin|lib)/", name)
        ] == []


def test_the_wheel_syncs_with_little_and_runs_the_demo_with_its_extra(tmp_path):
    (wheel,) = (ROOT / "dist").glob("*.whl")
    environment = Environment(tmp_path)
    environment.run("pip", "install", "--no-compile", wheel)
    installed = {each["name"].lower() for each in json.loads(environment.run("pip", "list", "--format=json"))}
    assert installed.isdisjoint({"transformers", "peft", "numpy", "grpcio", "safetensors"})
    assert environment.run("python", "-c", readme_example()).split()[-3::2] == ["delta", "memory"]
    environment.run("pip", "install", "--no-compile", f"{wheel}[demo]")
    environment.check_demo()


def test_the_wheels_rank_library_works_on_glibc_2_28(tmp_path):
    (wheel,) = (ROOT / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "wheel")
    old = tmp_path / "old"
    packages = "sysroot_linux-64==2.28", "libstdcxx-ng==8.5.0", "libgcc-ng==8.5.0"
    subprocess.run([sys.executable, ROOT / "scripts/conda-unpack", old, *packages], check=True)
    system = old / "x86_64-conda-linux-gnu/sysroot"
    caller = tmp_path / "caller"
    source = Path(__file__).with_name("caller.cc")
    build = ["gcc", "-std=c++20", f"--sysroot={system}", f"-B{system}/usr/lib64", f"-I{ROOT}"]
    subprocess.run([*build, source, "-o", caller, "-ldl"], check=True)

    loader = [
        system / "lib64/ld-linux-x86-64.so.2",
        "--inhibit-cache",
        "--library-path",
        f"{system}/lib64:{old}/lib",
    ]
    library = tmp_path / "wheel/weightsync/lib/libweightsync_rank.so"
    lines = subprocess.check_output([*loader, caller, library], text=True).splitlines()
    assert lines[:2] == ["glibc 2.28", "read 3f80 c020"]
    assert "points outside the shard" in lines[2]
    mapped = {Path(line.split()[-1]) for line in lines[3:] if ".so" in line}
    assert library in mapped
    assert [path for path in mapped if not path.is_relative_to(tmp_path)] == []


def test_pip_builds_it_from_git(tmp_path):
    environment = Environment(tmp_path)
    environment.run("pip", "install", "--no-compile", f"weightsync[demo] @ git+file://localhost{ROOT}")
    environment.check_demo()
