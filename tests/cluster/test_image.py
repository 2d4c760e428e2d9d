"""What can be checked about the Dockerfile without a container runtime."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from testbed.sandbox import run
from testbed.tools import ROOT

INSTRUCTIONS = [
    shlex.split(line, comments=True)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
]
IN_THE_BASE_IMAGE = {"libc6", "libgcc-s1", "libstdc++6"}


def arguments(*start):
    return [words[len(start) :] for words in INSTRUCTIONS if tuple(words[: len(start)]) == start]


def package_of(library):
    # dpkg may know it by its name from before /lib became a link.
    path = Path(library).resolve()
    return run(["dpkg-query", "--search", f"*/{path.parent.name}/{path.name}"]).partition(":")[0]


@pytest.mark.parametrize("server", ["weightsync-agent", "weightsync-operator"])
def test_the_runtime_packages_hold_the_servers_libraries(server):
    ((assignment,),) = arguments("ARG")
    binary = ROOT / "build" / "bin" / server
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", run(["readelf", "--dynamic", binary])))
    found = dict(re.findall(r"(\S+) => (\S+)", run(["ldd", binary])))
    packages = {package_of(found[name]) for name in needed if not name.startswith("ld-linux")}
    assert "libprotobuf32" in packages, "the image is Debian 12, and this test needs the same"
    assert packages <= IN_THE_BASE_IMAGE | set(assignment.removeprefix("LIBRARIES=").split())


def test_the_copied_files_are_enough_to_plan_the_build(tmp_path):
    leave_out = shutil.ignore_patterns("bin", "__pycache__")
    for *sources, target in arguments("COPY"):
        if sources[0].startswith("--from") or target.startswith("/"):
            continue
        (tmp_path / target).mkdir(exist_ok=True)
        for source in map(ROOT.joinpath, sources):
            if source.is_dir():
                shutil.copytree(source, tmp_path / target, ignore=leave_out, dirs_exist_ok=True)
            else:
                shutil.copy(source, tmp_path / target)
    configure, build = arguments("RUN", "cmake")
    in_the_copy = ["env", "--chdir", tmp_path, "cmake"]
    run([*in_the_copy, *configure])
    plan = run([*in_the_copy, *build, "--", "-n"])
    ((*binaries, _),) = arguments("COPY", "--from=servers")
    assert {f"/src/build/{name}" for name in re.findall(r"Linking CXX executable (\S+)", plan)} == set(
        binaries
    )
