"""Oakum's benchmarks, each beside its peers. README.md has the commands and the methods."""
