"""Builds a guest's kernel, initrd and disk into build/guest/, from this machine's own Debian sources."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from testbed.errors import Error
from testbed.sandbox import run
from testbed.tools import KUBERNETES, ROOT

FOLDER = ROOT / "build" / "guest"
PACKAGES = (
    *("busybox-static", "ibverbs-providers", "iproute2", "kmod", "mount", "nftables"),
    *("conntrack", "iptables", "libseccomp2"),
)
# These and the kernel are only unpacked. Installing them would run their scripts on this machine.
RUNTIME = ("containerd", "containernetworking-plugins", "runc")

_HERE = Path(__file__).parent
_RECIPE = (Path(__file__), _HERE / "init", _HERE / "early-init")
_DISK_MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4")
_DISK_SIZE = "8G"  # The file is sparse.


@dataclass(frozen=True)
class Image:
    kernel: Path
    initrd: Path
    disk: Path
    busybox: Path


def build(folder: Path = FOLDER) -> Image:
    """Does nothing if `folder` was built from the present recipe, and otherwise starts it afresh."""
    release = _require_host()
    image = Image(folder / "kernel", folder / "initrd", folder / "disk", folder / "busybox")
    receipt = folder / "built"
    wanted = hashlib.sha256(
        b"".join([f"{release} {KUBERNETES}".encode(), *map(Path.read_bytes, _RECIPE)])
    ).hexdigest()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if receipt.exists() and receipt.read_text() == wanted:
            return image
        print(f"Building the test guest in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        work = folder / "work"
        work.mkdir(parents=True)
        root = work / "root"
        _install_debian(release, root, work)
        for package in work.glob("*.deb"):
            _unpack(package, root)
        _add_kubelet(root, work / "conda")
        (version,) = (folder.name for folder in (root / "lib" / "modules").iterdir())
        run(["depmod", "--basedir", root, version])
        shutil.move(root / "boot" / f"vmlinuz-{version}", image.kernel)
        _write_initrd(root, version, work / "initrd", image.initrd)
        shutil.copy(root / "bin" / "busybox", image.busybox)
        shutil.copy(_HERE / "init", root / "sbin" / "init")
        run(["mke2fs", "-q", "-t", "ext4", "-d", root, image.disk, _DISK_SIZE])
        shutil.rmtree(work)
        receipt.write_text(wanted)
    return image


def _require_host() -> str:
    """Gives the name of this machine's release, which the guest shares."""
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian" or platform.machine() != "x86_64":
        raise Error("The test guest needs Debian on x86-64, since it runs this machine's own programs.")
    if os.geteuid() != 0:
        raise Error("The test guest needs root, for its disk's files and its network. Run as root.")
    for tool in ("mmdebstrap", "depmod", "cpio", "mke2fs", "ip", "qemu-system-x86_64"):
        if shutil.which(tool) is None:
            raise Error(f"{tool} is missing. Run scripts/install-system-packages guest.")
    return system["VERSION_CODENAME"]


def _install_debian(release: str, root: Path, downloads: Path) -> None:
    apt = Path("/etc/apt")
    sources = [
        path
        for pattern in ("sources.list", "sources.list.d/*.list", "sources.list.d/*.sources")
        for path in apt.glob(pattern)
    ]
    # Proxies and the like. They may hold a password, so the last hook takes them off the disk again.
    settings = downloads / "apt.conf"
    settings.touch(0o600)
    groups = ("http", "https", "Check-Date", "Check-Valid-Until")
    settings.write_text(run(["apt-config", "dump", *(f"Acquire::{group}" for group in groups)]))
    download = (
        f"cd {shlex.quote(str(downloads))} && export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG && "
        f"apt-get download {' '.join(RUNTIME)} "
        "$(apt-cache depends linux-image-amd64 | sed -n 's/^ *Depends: //p')"
    )
    run(
        [
            "mmdebstrap",
            "--mode=root",
            "--variant=essential",
            "--skip=chroot/mount",
            f"--include={','.join(PACKAGES)}",
            f"--aptopt={settings}",
            f"--customize-hook={download}",
            '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
            release,
            root,
            *sources,
        ]
    )


def _unpack(package: Path, root: Path) -> None:
    unpack = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
    run(["bash", "-o", "pipefail", "-c", unpack, "-", package, root])


def _add_kubelet(root: Path, downloads: Path) -> None:
    run([sys.executable, ROOT / "scripts" / "conda-unpack", downloads, f"kubernetes-node={KUBERNETES}"])
    for program in ("kubelet", "kube-proxy"):
        shutil.copy(downloads / "bin" / program, root / "usr" / "bin")


def _write_initrd(root: Path, version: str, tree: Path, initrd: Path) -> None:
    for name in ("bin", "dev", "disk", "modules", "proc"):
        (tree / name).mkdir(parents=True)
    shutil.copy(root / "bin" / "busybox", tree / "bin")
    shutil.copy(_HERE / "early-init", tree / "init")
    for number, module in enumerate(_in_load_order(root / "lib" / "modules" / version)):
        shutil.copy(module, tree / "modules" / f"{number:02}-{module.name}")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    run(["cpio", "--create", "--format=newc", "--directory", tree, "-O", initrd], input=names)


def _in_load_order(modules: Path) -> list[Path]:
    """The disk's modules, each after those that it needs. One that is built in has no line."""
    order: list[Path] = []
    for line in (modules / "modules.dep").read_text().splitlines():
        files = line.replace(":", "").split()
        if Path(files[0]).name.partition(".")[0] in _DISK_MODULES:
            order += [modules / file for file in reversed(files)]
    return list(dict.fromkeys(order))


if __name__ == "__main__":
    try:
        build()
    except Error as failure:
        sys.exit(str(failure))
