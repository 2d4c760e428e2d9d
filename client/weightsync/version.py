"""The release, as pyproject.toml gives it."""

from importlib import metadata

__version__ = metadata.version("weightsync")
