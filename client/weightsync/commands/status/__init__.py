"""`weightsync status`."""
