"""verl's entry point. verl only imports it."""

from weightsync.frameworks.verl import attach

attach()
