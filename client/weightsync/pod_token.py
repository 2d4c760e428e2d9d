"""The token with which a rank proves its pod."""

import os

from weightsync.errors import SpecError

DEFAULT_FILE = "/var/run/secrets/weightsync.io/token"
MAX_BYTES = 32 << 10


def pod_token() -> bytes:
    """Empty outside Kubernetes. It is read for each connection, because the kubelet rotates it."""
    chosen = os.environ.get("WEIGHTSYNC_TOKEN_FILE")
    path = chosen or DEFAULT_FILE
    try:
        with open(path, "rb") as file:
            token = file.read(MAX_BYTES + 1)
    except OSError as error:
        if not chosen and not os.path.exists(path):
            return b""
        raise SpecError(
            f"cannot read the pod's token from {path}: {error.strerror}. Mount a projected service-account "
            "token of audience weightsync there."
        ) from None
    if len(token) > MAX_BYTES:
        raise SpecError(f"{path} is not a token: it has more than {MAX_BYTES} bytes.")
    return token.strip()
