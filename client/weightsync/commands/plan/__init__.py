"""`weightsync plan`."""
