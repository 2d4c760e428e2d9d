"""WeightSync measured beside its baselines and the machine's limits. Run it with `python -m bench`."""
