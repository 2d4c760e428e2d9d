"""Real certificates, made with the openssl command."""

import shutil
import subprocess
from pathlib import Path


def _request(folder, name, subject, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={subject}", "-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
    subprocess.run([*command, *arguments], check=True, capture_output=True)


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        _request(self.folder, "ca", f"authority {self.folder.name}")

    def issue(self, identity, folder=None, usage="serverAuth,clientAuth", days=1):
        """A folder for --tls-dir. `identity` is weightsync-agent or weightsync-operator."""
        folder = Path(folder or self.folder / identity)
        extensions = [f"subjectAltName=DNS:{identity}", "basicConstraints=CA:FALSE", f"extendedKeyUsage={usage}"]
        signer = ["-CA", self.folder / "ca.crt", "-CAkey", self.folder / "ca.key", "-days", str(days)]
        _request(folder, "tls", identity, *signer, *(word for each in extensions for word in ("-addext", each)))
        shutil.copy(self.folder / "ca.crt", folder)
        return folder
