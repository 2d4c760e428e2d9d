"""Whether an installed agent has its libraries with it."""

import re
import subprocess
from pathlib import Path

RUN_TIMES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")


def outside_libraries(agent):
    found = re.findall(r"(\S+) => (\S+)", subprocess.check_output(["ldd", agent], text=True))
    assert any("grpc" in name for name, _ in found)
    package = agent.resolve().parents[1]
    return [
        name
        for name, path in found
        if not RUN_TIMES.match(name) and not Path(path).resolve().is_relative_to(package)
    ]
