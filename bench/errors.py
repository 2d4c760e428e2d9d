"""The benchmark's own failure."""

import weightsync


class BenchError(weightsync.Error):
    """The benchmark cannot run here, or one of its results is wrong."""
