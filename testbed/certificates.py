"""Short-lived certificates, made with the openssl command."""

import shutil
from pathlib import Path

from testbed.sandbox import run

_NEW = ("openssl", "req", "-x509", "-config", "/dev/null", "-days", "30", "-nodes")
_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.certificate, self._key = folder / "ca.crt", folder / "ca.key"
        _create(
            "testbed-ca",
            ["-keyout", self._key, "-out", self.certificate],
            ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"],
        )

    def issue(self, folder: Path, *names: str, usages: str = "serverAuth,clientAuth") -> Path:
        """Writes tls.crt, tls.key and ca.crt in `folder`. A name is `DNS:host` or `IP:address`."""
        folder.mkdir(parents=True, exist_ok=True)
        signer: list[str | Path] = ["-CA", self.certificate, "-CAkey", self._key]
        _create(
            names[0].partition(":")[2],
            [*signer, "-keyout", folder / "tls.key", "-out", folder / "tls.crt"],
            [f"subjectAltName={','.join(names)}", f"extendedKeyUsage={usages}"],
        )
        shutil.copy(self.certificate, folder / "ca.crt")
        return folder


def _create(name: str, options: list[str | Path], extensions: list[str]) -> None:
    run([*_NEW, *_KEY, "-subj", f"/CN={name}", *options, *(w for e in extensions for w in ("-addext", e))])
