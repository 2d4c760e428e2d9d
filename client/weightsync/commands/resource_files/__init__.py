"""Reads resource files as kubectl would."""
