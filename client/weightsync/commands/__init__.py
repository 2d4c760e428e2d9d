"""The subcommands of `weightsync`."""
