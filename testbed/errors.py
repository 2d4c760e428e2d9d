class Error(Exception):
    """The testbed could not do what it was asked."""


class CommandError(Error):
    """kubectl, Helm or OpenSSL failed. The message ends with what it printed."""


class ApiError(Error):
    """The API server refused a request."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(Error):
    """The API server did not answer."""


class Unsupported(Error):
    """A pod asks for something that the kubelet double cannot imitate."""
