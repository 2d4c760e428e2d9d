"""The release, as pyproject.toml gives it."""

from importlib import metadata

__version__ = metadata.version("weightsync")

PROTOCOL = 7
"""Of the messages and lists between a rank and its agent."""
