"""Installs programs from conda-forge: `python -m testbed.tools [FOLDER PACKAGE...]`.

The default is etcd, Kubernetes and Helm, into build/kubernetes/.
"""

import asyncio
import fcntl
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from testbed.errors import Error

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / "build" / "kubernetes"
KUBERNETES = "1.34"
PACKAGES = (
    *("etcd 3.*", f"kubernetes-server {KUBERNETES}.*", f"kubernetes-client {KUBERNETES}.*"),
    "kubernetes-helm 4.*",
)


def tool(name: str) -> Path:
    install()
    return PREFIX / "bin" / name


def install(prefix: Path = PREFIX, packages: Sequence[str] = PACKAGES) -> None:
    """Does nothing if `prefix` is complete, and otherwise starts it afresh."""
    receipt, wanted = prefix / "installed", "\n".join(packages)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if receipt.exists() and receipt.read_text() == wanted:
            return
        print(f"Installing {', '.join(packages)} from conda-forge", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            asyncio.run(_download(prefix, packages))
        except Exception as error:
            raise Error(f"Could not install into {prefix}: {error}. Check the network and retry.") from error
        receipt.write_text(wanted)


async def _download(prefix: Path, packages: Sequence[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    # The server's package depends on the kubelet's, which may run only in a guest.
    records = [record for record in records if record.name.normalized != "kubernetes-node"]
    await rattler.install(records, prefix, show_progress=False)


def _leave(status: int) -> NoReturn:
    """rattler's threads may still be releasing Python objects, which crashes the interpreter's shutdown."""
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            install(Path(sys.argv[1]).resolve(), sys.argv[2:])
        else:
            install()
    except Error as failure:
        print(failure, file=sys.stderr)
        _leave(1)
    _leave(0)
