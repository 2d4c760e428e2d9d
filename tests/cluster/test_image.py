"""What can be checked about the Dockerfile without a container runtime."""

import re
import shlex
from pathlib import Path

from testbed.sandbox import run
from testbed.tools import ROOT

INSTRUCTIONS = [
    shlex.split(line, comments=True)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
]
IN_THE_BASE_IMAGE = {"libc6", "libgcc-s1", "libstdc++6"}


def arguments(*start):
    return [words[len(start) :] for words in INSTRUCTIONS if tuple(words[: len(start)]) == start]


def test_the_runtime_packages_hold_the_servers_libraries():
    ((assignment,),) = arguments("ARG")
    ((*copied, _),) = arguments("COPY", "--from=servers")
    binaries = [ROOT / Path(path).relative_to("/src") for path in copied]
    needed = set(re.findall(r"\(NEEDED\).*\[(lib.*)\]", run(["readelf", "--dynamic", *binaries])))
    found = dict(re.findall(r"(\S+) => (\S+)", run(["ldd", *binaries])))
    # dpkg may know a library by its path from before /lib became a link.
    patterns = [f"*/{Path(found[name]).parent.name}/{name}" for name in needed]
    packages = set(re.findall(r"^[^:]+(?=:)", run(["dpkg-query", "--search", *patterns]), re.MULTILINE))
    assert "libprotobuf32" in packages, "the image is Debian 12, and this test needs the same"
    assert packages <= IN_THE_BASE_IMAGE | set(assignment.removeprefix("LIBRARIES=").split())


def test_everything_that_the_build_reads_is_copied():
    copied = [ROOT / path for *paths, _ in arguments("COPY") if "--from" not in paths[0] for path in paths]
    assert [path for path in copied if not path.exists()] == []
    (targets,) = arguments("RUN", "cmake", "--build", "build", "--target")
    inputs = run(["ninja", "-C", ROOT / "build", "-t", "inputs", "build.ninja", *targets]).splitlines()
    read = [path for path in map(Path, inputs) if path.is_relative_to(ROOT)]
    assert {ROOT / "operator/CMakeLists.txt", ROOT / "cmake/Dependencies.cmake"} <= set(read)
    # The image installs its own CUDA, and is built without tests and benchmarks.
    covered = [*copied, ROOT / ".cuda", ROOT / "build", ROOT / "tests", ROOT / "bench"]
    assert [path for path in read if not any(map(path.is_relative_to, covered))] == []
