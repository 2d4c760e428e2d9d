"""`weightsync apply` and `weightsync delete`. The agent's binary checks the specs and makes the calls."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence

from weightsync.commands import agent
from weightsync.commands.output import print_json
from weightsync.commands.resource_files.resources import read_resources, spec_json
from weightsync.errors import SpecError


def apply(given: argparse.Namespace) -> None:
    resources = read_resources(given.filename)
    for note in resources.skipped:
        print(f"weightsync: {note}", file=sys.stderr)
    specs = [f'"{name}":{spec_json(spec, resources.places[name])}' for name, spec in resources.specs.items()]
    try:
        _configure(given, [] if given.prune else ["--merge"], "{" + ",".join(specs) + "}")
    except SpecError as error:
        raise SpecError(_with_place(str(error), resources.places)) from None


def delete(given: argparse.Namespace) -> None:
    _configure(given, [f"--delete={name}" for name in dict.fromkeys(given.names)], "")


def _with_place(message: str, places: Mapping[str, str]) -> str:
    named = re.match(r'sync "([^"]+)"', message)
    return f"{places[named[1]]}: {message}" if named and named[1] in places else message


def _configure(given: argparse.Namespace, flags: Sequence[str], specs: str) -> None:
    with agent.start(["configure", *agent.reaching(given.agents, given.tls_dir), *flags]) as process:
        stdout, stderr = process.communicate(specs.encode())
    lines = stdout.decode(errors="replace")
    if not given.json:
        print(lines, end="")
    elif lines or process.returncode == 0:
        changes = (line.rpartition(" ") for line in lines.splitlines())
        print_json([{"sync": name, "result": result} for name, _, result in changes])
    if process.returncode != 0:
        raise agent.failure(process.returncode, stderr)
    print(stderr.decode(errors="replace"), end="", file=sys.stderr)
