"""Quantised formats: an engine declares one, and a trainer produces it as its floats are read."""
