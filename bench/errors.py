"""The benchmark's own failure."""

import weightsync


class BenchError(weightsync.Error):
    """The benchmark cannot run here, or one of its results is wrong."""


class PeerError(BenchError):
    """A peer would not run on this machine. The results say so, and leave it out."""
