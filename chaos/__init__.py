"""Long runs of real processes: under faults with `python -m chaos`, and for leaks with `chaos.soak`."""
