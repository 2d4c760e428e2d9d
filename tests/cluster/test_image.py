"""What can be checked about the Dockerfile without a container runtime. `make test-node` runs the image."""

import re
import shlex
from pathlib import Path

from testbed.sandbox import run
from testbed.tools import ROOT

INSTRUCTIONS = [
    shlex.split(line, comments=True)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
]


def arguments(*start):
    return [words[len(start) :] for words in INSTRUCTIONS if tuple(words[: len(start)]) == start]


def test_the_dockerfile_packs_what_make_image_does():
    layers = re.findall(r"\d-\w+", re.search(r"rm -rf .*", (ROOT / "scripts/image-layers").read_text())[0])
    ((folder,),) = arguments("RUN", "scripts/image-layers")
    assert arguments("COPY", "--from=servers") == [[f"{folder}/{layer}", "/"] for layer in layers]
    made = run(["make", "--dry-run", "-C", ROOT, "image"]) + (ROOT / "scripts/image-pack").read_text()
    (variable,), (user,), command = (arguments(word)[-1] for word in ("ENV", "USER", "CMD"))
    assert re.findall(r"--config\.\w+ (\S+)", made) == [
        user,
        *(word.strip("[,]") for word in command),
        variable,
    ]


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
