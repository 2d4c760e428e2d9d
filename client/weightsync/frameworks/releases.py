"""The releases that `make test-frameworks` runs."""

import importlib.metadata
import warnings

from weightsync import errors
from weightsync.version import __version__

TESTED = {
    "vllm": ("0.32.0", "0.35.0"),
    "sglang": ("0.5.23",),
    "trl": ("1.20.0",),
    "verl": ("0.9.1",),
    "megatron-core": ("0.21.0",),
    "megatron-bridge": ("0.8.0",),
}


class UntestedRelease(UserWarning):
    """A framework's release is not one that this WeightSync was tested with."""


def installed(package: str) -> str:
    for name in package, f"{package}-cpu":
        try:
            return importlib.metadata.version(name).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            continue
    return "of an unknown release"


def describe(package: str) -> str:
    tested = " and ".join(TESTED.get(package, ())) or "none"
    return f"This is {package} {installed(package)}, and WeightSync {__version__} was tested with {tested}."


def check(package: str) -> None:
    if installed(package) not in TESTED.get(package, ()):
        warnings.warn(describe(package), UntestedRelease, stacklevel=2)


def unfit(package: str, what: str) -> errors.Error:
    return errors.SpecError(f"cannot attach to {package}: {what}. {describe(package)}")
