"""Benchmarks of ``oakum serve`` and ``connect``."""
