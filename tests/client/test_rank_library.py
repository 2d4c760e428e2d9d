"""The rank library as a file: what it offers a process, and what it asks of one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from bundle import RUN_TIMES
from weightsync._rank import native

SOURCES = Path(__file__).parents[2] / "agent/executor"
FILES = sorted(native.PATH.parent.glob("libweightsync_*.so"))
# Those of RHEL 8, which has glibc 2.28 and GCC 8.
NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def output(*command):
    return subprocess.check_output(command, text=True)


def test_it_exports_its_interface_and_nothing_else():
    exported = output("nm", "--dynamic", "--defined-only", "--just-symbols", native.PATH).split()
    headers = "".join(path.read_text() for path in SOURCES.glob("*.h"))
    assert set(exported) == set(re.findall(r"^WS_EXPORT .*?(\w+)\(", headers, re.MULTILINE))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_it_needs_only_the_run_times_and_its_own_files(path):
    needed = re.findall(r"\(NEEDED\).*\[(lib.*)\]", output("readelf", "--dynamic", path))
    assert "libc.so.6" in needed
    assert [name for name in needed if not RUN_TIMES.match(name) and path.with_name(name) not in FILES] == []


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_it_needs_nothing_newer_than_glibc_2_28(path):
    symbols = re.findall(rf"(\S+)@({'|'.join(NEWEST)})_([\d.]+)", output("nm", "--dynamic", path))
    assert symbols
    assert [each for each in symbols if tuple(map(int, each[2].split("."))) > NEWEST[each[1]]] == []
    # glibc 2.36 was the first to read packed relocations.
    assert "RELR" not in output("readelf", "--dynamic", path)


def test_it_does_not_take_the_name_of_another_packages_highway():
    program = f"import ctypes; ctypes.CDLL({str(native.PATH)!r}); print(open('/proc/self/maps').read())"
    mapped = output(sys.executable, "-I", "-c", program)
    assert native.PATH.name in mapped
    assert "libhwy" not in mapped
