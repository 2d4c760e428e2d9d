"""Canonical tensors that are a function of the trainer's memory, evaluated box by box as they are read."""
