"""Emulated machines with a kernel of their own, for tests that load modules or need devices."""
