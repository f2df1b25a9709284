"""Runs test code in a fresh process: with no GPU, on the simulator, or on a real GPU."""

from support.isolation import isolated
from support.processes import has_real_gpu, run_python

__all__ = ["has_real_gpu", "isolated", "run_python"]
