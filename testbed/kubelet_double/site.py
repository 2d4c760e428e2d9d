import re
from dataclasses import dataclass
from pathlib import Path

from testbed.api import Object
from testbed.errors import Unsupported


@dataclass(frozen=True)
class Site:
    """Where a pod runs."""

    folder: Path
    ip: str
    node_folder: Path
    node_ip: str

    def field(self, pod: Object, path: str) -> str:
        """A value of the downward API."""
        if entry := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
            return str(pod["metadata"].get(entry[1], {}).get(entry[2], ""))
        fields = {
            **{f"metadata.{name}": pod["metadata"][name] for name in ("name", "namespace", "uid")},
            **{f"spec.{name}": pod["spec"][name] for name in ("nodeName", "serviceAccountName")},
            "status.podIP": self.ip,
            "status.hostIP": self.node_ip,
        }
        if path not in fields:
            raise Unsupported(f"the kubelet double does not imitate the field reference {path}")
        return str(fields[path])


def inside(root: Path, path: str) -> Path:
    """Where an absolute path lies if `root` stands for /."""
    if ".." in Path(path).parts:
        raise Unsupported(f"the path {path} could leave the pod's folders; write it without '..'")
    return root / path.lstrip("/")
