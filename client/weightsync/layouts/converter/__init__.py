"""Learns where a trainer holds a checkpoint's tensors, by running the function that loads them."""
