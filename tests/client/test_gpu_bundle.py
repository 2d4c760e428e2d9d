"""The bundle, unpacked on what stands for a host with no GPU, and with a Python that has only torch."""

import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKER = ROOT / "scripts/gpu-bundle"
DOUBLES = {
    "WEIGHTSYNC_CUDA_LIBRARY": ROOT / "build/doubles/libcuda_double.so",
    "WEIGHTSYNC_NCCL_LIBRARY": ROOT / "build/doubles/libnccl_double.so",
    "CUDA_DOUBLE_DEVICES": "0",
}
# What every host with torch has.
BASIC = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cuda|nccl)\.so")


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.bundle = folder / "weightsync-gpu"
        self.python = folder / "python/bin/python"

    def run(self, *command, tools=None, **variables):
        """`tools` are shell scripts, by name, that hide the host's own."""
        path = [self.python.parent, "/usr/bin", "/bin"]
        if tools:
            path.insert(0, self.folder / "-".join(tools))
            path[0].mkdir(exist_ok=True)
            for name, script in tools.items():
                (path[0] / name).write_text(f"#!/bin/sh\n{script}\n")
                (path[0] / name).chmod(0o755)
        environment = {"PATH": ":".join(map(str, path)), "CUDA_VISIBLE_DEVICES": "", **variables}
        return subprocess.run(command, cwd=self.bundle, env=environment, capture_output=True, text=True)

    def libraries(self, *command, **settings):
        """The output, and the shared libraries that the last program to run had loaded."""
        run = self.run(*command, LD_DEBUG="libs", **settings)
        pid = re.match(r" *(\d+):", run.stderr)[1]
        own = "\n".join(re.findall(rf"^ *{pid}:.*", run.stderr, re.MULTILINE))
        after_the_launcher = own.split("transferring control", 1)[1]
        return run.stdout, {Path(path) for path in re.findall(r"calling init: (\S+)", after_the_launcher)}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("host"))
    archive = host.folder / "bundle.tar.gz"
    subprocess.run([sys.executable, PACKER, archive], check=True)
    assert archive.stat().st_size < 50 << 20
    subprocess.run(["tar", "xf", archive], cwd=host.folder, check=True)

    venv.create(host.folder / "python", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": host.folder / "python"}))
    for distribution in runpy.run_path(PACKER)["with_requirements"](["torch"]):
        for name in {line.partition("/")[0] for line in distribution.read_text("RECORD").splitlines()}:
            name = name.partition(",")[0]
            if not name.endswith(".pth") and not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return host


def test_the_host_has_only_torch_and_the_bundle_leads_nowhere_else(host):
    names = ["torch", "weightsync", "google", "pytest", "yaml", "transformers", "numpy"]
    found = host.run(host.python, "-c", f"from importlib.util import *; print(*filter(find_spec, {names}))")
    assert found.stdout == "torch\n"
    links = [path.resolve() for path in host.bundle.rglob("*") if path.is_symlink()]
    assert set(links) == {host.bundle / "scripts/gpu-launch"}


def test_the_check_reports_that_there_is_no_gpu(host):
    run = host.run("scripts/gpu-check")
    assert run.returncode == 2, run.stdout
    assert "there is no GPU on this machine" in run.stderr
    assert "== suites" not in run.stdout
    assert host.run("scripts/gpu-check", "suites").returncode == 2


def test_the_check_goes_on_after_a_failed_stage(host):
    """The agent finds the driver's double, and torch finds nothing."""
    run = host.run("scripts/gpu-check", "racecheck", "pytest", "full", CUDA_HOME=host.folder, **DOUBLES)
    assert run.returncode == 1
    assert re.findall(r"^([\w-]+) +\d+ s  ([^.\n]+)", run.stdout, re.MULTILINE) == [
        ("self-test", "passed"),
        ("racecheck", "FAILED: compute-sanitizer is missing"),
        ("pytest", "FAILED: exit code 1"),
        ("full", "FAILED: exit code 2"),
    ], run.stdout
    assert re.search(r"\d+ passed", run.stdout), "those from CPU to CPU need no GPU"
    assert "torch sees no GPU" in run.stdout
    assert "not measured: there is no GPU" in run.stdout
    with tarfile.open(host.bundle / "build/gpu-check/gpu-check.tar.gz") as logs:
        names = {"summary.log", "self-test.log", "self-test.json", "racecheck.log", "pytest.log", "full.log"}
        assert set(logs.getnames()) == names
        assert json.load(logs.extractfile("self-test.json"))["gpus"][0]["checks"]["nccl"] == "ok"


def test_the_rank_library_loads_from_the_bundle(host):
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    library = host.bundle / "client/weightsync/lib/libweightsync_rank.so"
    loaded = re.findall(
        r"/\S*(?:weightsync_|hwy)\S*\.so\S*", host.run(host.python, "-c", script, library).stdout
    )
    assert {Path(path).parent for path in loaded} == {library.parent}


def test_the_programs_take_only_the_basic_libraries_from_the_host(host):
    # As on a host with no libfabric. Where there is one, doctor loads it, as it does the driver.
    absent = {"WEIGHTSYNC_FABRIC_LIBRARY": "/no/libfabric.so"}
    output, loaded = host.libraries("build/bin/weightsync-agent", "doctor", **absent)
    assert "There is no GPU" in output
    bundled = {path for path in loaded if path.is_relative_to(host.bundle)}
    assert {"libgrpc++", "libprotobuf"} <= {path.name.partition(".")[0] for path in bundled}
    assert [path for path in loaded - bundled if not BASIC.match(path.name)] == []
    assert [path for path in bundled if BASIC.match(path.name)] == []


def test_on_an_older_glibc_they_bring_their_own(host):
    old = {"getconf": "echo glibc 2.17"}
    programs = host.run("scripts/gpu-check", "--programs").stdout.split()
    assert "build/tests/agent/kernels/kernels_test" in programs
    assert [program for program in programs if program.startswith("build/tests/agent/executor/")]
    for program in programs:
        _, loaded = host.libraries(program, "--help", tools=old)
        assert host.bundle / "lib/system/libc.so.6" in loaded
        assert [path for path in loaded if not path.is_relative_to(host.bundle)] == []


@pytest.mark.parametrize("glibc", ["2.17", os.confstr("CS_GNU_LIBC_VERSION").split()[1]])
def test_the_agent_can_start_its_self_test(host, glibc):
    """The doubles stand for the host's driver and NCCL."""
    run = host.run(
        host.bundle / "build/bin/weightsync-agent",
        "doctor",
        tools={"getconf": f"echo glibc {glibc}"},
        **DOUBLES,
    )
    assert "device windows and the NCCL transport" in run.stdout, run.stdout + run.stderr
