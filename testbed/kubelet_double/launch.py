"""Turns a container's spec into a command line and an environment for this machine."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from testbed.api import Object
from testbed.errors import Unsupported
from testbed.kubelet_double.features import only
from testbed.kubelet_double.site import Site, inside
from testbed.tools import ROOT

# The command of a container that counts as running, and has no process.
PAUSE = "pause"

_PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"
_ABSOLUTE_PATH = re.compile(r"(?<![\w./)\]-])(?:/+[\w.@+-]+)+")
_MACHINE_FOLDERS = ("run", "var", "etc")
_CLIENT_DEFAULTS = {
    "WEIGHTSYNC_SOCKET": "/run/weightsync/agent.sock",
    "WEIGHTSYNC_TOKEN_FILE": "/var/run/secrets/weightsync.io/token",
}
# The defaults of these flags are paths that cannot be rewritten.
_SERVERS = {
    "weightsync-agent": ("--socket", "--service-account-dir"),
    "weightsync-operator": ("--service-account-dir",),
}
# The operator only writes this path in volumes.
_NODE_PATH_FLAG = "--socket-dir="
_SOCKET_PATH_BYTES = 107


class Launch:
    """`cluster_env` is what a kubelet adds to every container."""

    def __init__(
        self, pod: Object, spec: Object, site: Site, volumes: Mapping[str, Path], cluster_env: dict[str, str]
    ) -> None:
        self.home = site.folder / spec["name"]
        self._mounts = {Path(m["mountPath"]): volumes[m["name"]] for m in spec.get("volumeMounts", [])}
        own = dict(cluster_env)
        for variable in spec.get("env", []):
            source = variable.get("valueFrom", {})
            if "resourceFieldRef" in source:
                # Limits are not enforced, so every container may have the whole machine.
                own[variable["name"]] = str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))
            elif source:
                only(source, {"fieldRef"}, "a variable")
                own[variable["name"]] = site.field(pod, source["fieldRef"]["fieldPath"])
            else:
                own[variable["name"]] = expand(variable.get("value", ""), own)
        program, *arguments = (expand(word, own) for word in spec["command"] + spec.get("args", []))
        self.command = [_find(program, arguments), *map(self._rewrite, arguments)]
        self.env = {
            "PATH": _PATH,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "HOSTNAME": pod["metadata"]["name"],
            **{name: str(self.path(path)) for name, path in _CLIENT_DEFAULTS.items()},
            **{name: self._rewrite(value) for name, value in own.items()},
        }

    def path(self, path: str) -> Path:
        """Where a path in the container is on this machine. Outside the mounts, that is a private folder."""
        mount = self._mount_of(path)
        if mount is None:
            return inside(self.home, path)
        found = inside(self._mounts[mount], str(Path(path).relative_to(mount)))
        if found.suffix == ".sock" and len(bytes(found)) > _SOCKET_PATH_BYTES:
            raise Unsupported(f"{found} is too long for a socket; set TMPDIR to a shorter path")
        return found

    def _mount_of(self, path: str) -> Path | None:
        return max((m for m in self._mounts if Path(path).is_relative_to(m)), default=None)

    def _rewrite(self, text: str) -> str:
        def moved(match: re.Match[str]) -> str:
            if self._mount_of(match[0]):
                return str(self.path(match[0]))
            if os.path.normpath(match[0]).lstrip("/").split("/")[0] in _MACHINE_FOLDERS:
                raise Unsupported(f"{match[0]} is under no volume mount, and would be this machine's own")
            return match[0]

        return text if text.startswith(_NODE_PATH_FLAG) else _ABSOLUTE_PATH.sub(moved, text)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As Kubernetes does: `$$` is `$`, and a reference to an unknown variable stays as it is."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def _find(program: str, arguments: list[str]) -> str:
    if program == PAUSE:
        return program
    if program == "python":
        return sys.executable
    for flag in _SERVERS.get(program, ()):
        if flag not in (argument.partition("=")[0] for argument in arguments):
            raise Unsupported(f"{program} needs {flag}, or it would use this machine's own path")
    if program in _SERVERS:
        program = os.environ.get(program.upper().replace("-", "_")) or str(ROOT / "build" / "bin" / program)
    if found := shutil.which(program, path=_PATH):
        return os.path.abspath(found)
    raise Unsupported(f"there is no program {program}; run `make build` if it is one of WeightSync's")
