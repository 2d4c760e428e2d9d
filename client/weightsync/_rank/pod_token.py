"""The token with which a rank proves its pod."""

import os

from weightsync.errors import SpecError

DEFAULT_FILE = "/var/run/secrets/weightsync.io/token"
MAX_BYTES = 32 << 10


class PodToken:
    def __init__(self) -> None:
        self._chosen = os.environ.get("WEIGHTSYNC_TOKEN_FILE")

    @property
    def mounted(self) -> bool:
        return os.path.exists(self._chosen or DEFAULT_FILE)

    def read(self) -> bytes:
        """Empty outside Kubernetes. It is read for each connection, because the kubelet rotates it."""
        path = self._chosen or DEFAULT_FILE
        try:
            with open(path, "rb") as file:
                token = file.read(MAX_BYTES + 1)
        except OSError as error:
            if not self._chosen and not os.path.exists(path):
                return b""
            raise SpecError(
                f"cannot read the pod's token from {path}: {error.strerror}. Mount a projected "
                "service-account token of audience weightsync there."
            ) from None
        if len(token) > MAX_BYTES:
            raise SpecError(f"{path} is not a token: it has more than {MAX_BYTES} bytes.")
        return token.strip()
