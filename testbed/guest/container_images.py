"""The images that guests' nodes are given, since they can pull none."""

import shutil
import sys
from pathlib import Path

from testbed.errors import Error
from testbed.guest import image
from testbed.guest.machine import HOST_VIEW, shared_folders
from testbed.guest.node import PAUSE_IMAGE
from testbed.sandbox import run
from testbed.tools import ROOT
from weightsync import __version__

PRODUCT = ROOT / "build" / "image" / "weightsync.tar"
EXAMPLES_IMAGE = f"weightsync-examples:{__version__}"


def archives(folder: Path) -> list[Path]:
    """Writes them in `folder`, uncompressed, as an emulated CPU is slow to inflate."""
    if not PRODUCT.exists():
        raise Error(f"{PRODUCT} is missing. Run `make image`.")
    packed = {
        f"weightsync:{__version__}": PRODUCT,
        PAUSE_IMAGE: _pause(folder / "pause"),
        EXAMPLES_IMAGE: _examples_double(folder / "examples"),
    }
    converted = [folder / f"image-{number}.tar" for number in range(len(packed))]
    for (name, source), target in zip(packed.items(), converted, strict=True):
        copy = ["copy", f"oci-archive:{source}", f"docker-archive:{target}:{name}"]
        run(["skopeo", "--insecure-policy", "--tmpdir", folder, *copy])
    return converted


def _pause(root: Path) -> Path:
    root.mkdir()
    shutil.copy(image.build().busybox, root)
    return _pack(root, PAUSE_IMAGE, *(f"--config.entrypoint={word}" for word in ("/busybox", "sleep", "inf")))


def _examples_double(root: Path) -> Path:
    """Links to this machine's Python, torch and checkout. A guest is too slow to unpack copies."""
    for folder in shared_folders().values():
        link = root / folder.relative_to("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"{HOST_VIEW}{folder}")
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "etc" / "passwd").write_text("root:x:0:0::/tmp:\nweightsync:x:65532:65532::/tmp:\n")
    path = f"--config.env=PATH={Path(sys.executable).parent}:/usr/bin"
    return _pack(root, EXAMPLES_IMAGE, path, "--config.user=65532")


def _pack(root: Path, name: str, *options: str) -> Path:
    archive = root.with_suffix(".tar")
    run([ROOT / "scripts" / "image-pack", archive, name, root, "--", *options])
    return archive
