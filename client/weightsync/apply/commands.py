"""The two commands. The agent's binary checks the specs and makes the calls."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from weightsync.apply.resources import read_resources
from weightsync.cluster import agent_binary
from weightsync.errors import SpecError, Unavailable

_BAD_INPUT = 2  # the agent's exit code


def apply(paths: Sequence[str], agents: Sequence[str], tls_dir: str | None, prune: bool) -> None:
    resources = read_resources(paths)
    for note in resources.skipped:
        print(f"weightsync: {note}", file=sys.stderr)
    specs = [f'"{name}":{_as_json(spec, resources.places[name])}' for name, spec in resources.specs.items()]
    try:
        _configure(agents, tls_dir, [] if prune else ["--merge"], "{" + ",".join(specs) + "}")
    except SpecError as error:
        raise SpecError(_with_place(str(error), resources.places)) from None


def delete(names: Sequence[str], agents: Sequence[str], tls_dir: str | None) -> None:
    _configure(agents, tls_dir, [f"--delete={name}" for name in dict.fromkeys(names)], "")


def _as_json(spec: object, place: str) -> str:
    try:
        return json.dumps(spec, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise SpecError(f"{place}: the spec is nested too deeply.") from None
    except ValueError:
        raise SpecError(f"{place}: the spec holds a number that is not finite.") from None


def _with_place(message: str, places: Mapping[str, str]) -> str:
    named = re.match(r'sync "([^"]+)"', message)
    return f"{places[named[1]]}: {message}" if named and named[1] in places else message


def _configure(agents: Sequence[str], tls_dir: str | None, flags: Sequence[str], specs: str) -> None:
    command = [agent_binary(), "configure", "--agents", ",".join(agents), *flags]
    if tls_dir is not None:
        command += ["--tls-dir", tls_dir]
    try:
        result = subprocess.run(
            command, input=specs, capture_output=True, encoding="utf-8", errors="replace", check=False
        )
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}.") from None
    print(result.stdout, end="")
    if result.returncode != 0:
        cause = result.stderr.strip() or f"{command[0]} ended with code {result.returncode}."
        raise (SpecError if result.returncode == _BAD_INPUT else Unavailable)(cause)
    print(result.stderr, end="", file=sys.stderr)
