"""The release, as pyproject.toml gives it."""

from importlib import metadata

__version__ = metadata.version("weightsync")

PROTOCOL = 8
"""Of the messages and lists between a rank and its agent."""
