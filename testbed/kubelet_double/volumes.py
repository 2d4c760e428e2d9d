"""A pod's volumes, as folders."""

import base64
import shutil
import tempfile
import threading
import time
from pathlib import Path

from testbed.api import Api, Object
from testbed.errors import ApiError, Unsupported
from testbed.kubelet_double.features import only
from testbed.kubelet_double.site import Site, inside


class Volumes:
    def __init__(self, api: Api, pod: Object, site: Site) -> None:
        self._api, self._pod, self._site = api, pod, site
        self._namespace = pod["metadata"]["namespace"]
        self._lock = threading.Lock()
        self._written: dict[str, dict[str, bytes]] = {}
        self._tokens: dict[str, tuple[float, bytes]] = {}
        self.folders: dict[str, Path] = {}

    def refresh(self, *, rotate: bool = False) -> None:
        """Makes or updates each folder. Raises `ApiError` while something that one needs is missing."""
        with self._lock:
            if rotate:
                self._tokens.clear()
            for volume in self._pod["spec"].get("volumes", []):
                name = volume["name"]
                ((kind, source),) = (item for item in volume.items() if item[0] != "name")
                if name not in self.folders:
                    self.folders[name] = self._make(name, kind, source)
                if kind in ("emptyDir", "hostPath", "persistentVolumeClaim"):
                    continue
                files: dict[str, bytes] = {}
                for part in source["sources"] if kind == "projected" else [{kind: source}]:
                    files |= self._files(name, *next(iter(part.items())))
                if self._written.get(name) != files:
                    _swap(self.folders[name], files)
                    self._written[name] = files

    def _make(self, name: str, kind: str, source: Object) -> Path:
        if kind == "persistentVolumeClaim":
            claim = self._api.get("PersistentVolumeClaim", source["claimName"], self._namespace)
            if claim["status"]["phase"] != "Bound":
                raise ApiError(409, f"the claim {source['claimName']} is not bound")
            spec = self._api.get("PersistentVolume", claim["spec"]["volumeName"])["spec"]
            if "hostPath" not in spec:
                raise Unsupported("the kubelet double imitates only hostPath persistent volumes")
            kind, source = "hostPath", spec["hostPath"]
        folder = self._site.folder / "volumes" / name
        if kind == "hostPath":
            folder = inside(self._site.node_folder, source["path"])
            if source.get("type") not in ("Directory", "DirectoryOrCreate"):
                raise Unsupported("the kubelet double's host paths are Directory or DirectoryOrCreate")
            if source["type"] == "Directory" and not folder.is_dir():
                raise ApiError(404, f"the node has no folder {source['path']}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _files(self, volume: str, kind: str, source: Object) -> dict[str, bytes]:
        if kind == "serviceAccountToken":
            return {source["path"]: self._token(f"{volume}/{source['path']}", source)}
        if kind == "downwardAPI":
            for item in source["items"]:
                only(item, {"path", "fieldRef"}, "a downwardAPI volume")
            paths = {item["path"]: item["fieldRef"]["fieldPath"] for item in source["items"]}
            return {file: self._site.field(self._pod, path).encode() for file, path in paths.items()}
        if kind not in ("secret", "configMap"):
            raise Unsupported(f"the kubelet double does not imitate {kind} volumes")
        only(source, {"name", "secretName", "items", "defaultMode"}, f"a {kind} volume")
        name = source.get("name") or source["secretName"]
        body = self._api.get("Secret" if kind == "secret" else "ConfigMap", name, self._namespace)
        encoded = body.get("data" if kind == "secret" else "binaryData", {})
        data = {key: value.encode() for key, value in body.get("data", {}).items()}
        data |= {key: base64.b64decode(value) for key, value in encoded.items()}
        items = source.get("items") or [{"key": key, "path": key} for key in data]
        if missing := [item["key"] for item in items if item["key"] not in data]:
            raise ApiError(404, f"the {kind} {name} lacks {', '.join(missing)}")
        return {item["path"]: data[item["key"]] for item in items}

    def _token(self, key: str, source: Object) -> bytes:
        if key not in self._tokens or self._tokens[key][0] < time.monotonic():
            seconds = source["expirationSeconds"]
            token = self._api.token(self._pod, source.get("audience"), seconds)
            self._tokens[key] = time.monotonic() + 0.8 * seconds, token.encode()
        return self._tokens[key][1]


def _swap(folder: Path, files: dict[str, bytes]) -> None:
    """Replaces all the files at once, as a kubelet does: each is a link through the link `..data`."""
    fresh, data = Path(tempfile.mkdtemp(prefix="..", dir=folder)), folder / "..data"
    for name, content in files.items():
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh / name).write_bytes(content)
    old = data.resolve() if data.is_symlink() else None
    (folder / "..data_tmp").symlink_to(fresh.name)
    (folder / "..data_tmp").replace(data)
    wanted = {entry.name for entry in fresh.iterdir()}
    present = {entry.name for entry in folder.iterdir() if not entry.name.startswith("..")}
    for name in wanted - present:
        (folder / name).symlink_to(f"..data/{name}")
    for name in present - wanted:
        (folder / name).unlink()
    if old:
        shutil.rmtree(old)
