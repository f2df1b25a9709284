"""One interface to every allocator: a pool has lanes, and a lane runs steps on one stream.

Steps are an array of ``(slot, size)`` rows. Each frees the slot's block if it has one, then allocates
``size`` bytes there unless that is 0. Traces, filling, replacing at random and draining are all written so.
"""

import ctypes
import math
import time
from ctypes import byref, c_char_p, c_double, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.card import Card


class ExhaustedError(Exception):
    """The allocator ran out of memory."""


class Pass(NamedTuple):
    steps: int
    seconds: float


def make_steps(slots: Any, sizes: Any) -> np.ndarray:
    return np.ascontiguousarray(np.column_stack(np.broadcast_arrays(slots, sizes)), dtype=np.uint64)


class NativePool:
    def __init__(self, library: Path) -> None:
        self.library = ctypes.CDLL(str(library))
        self.library.bench_error.restype = c_char_p
        self.card = Card()
        self.call("bench_start")

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self.library, name)(*arguments)
        if status == 1:
            raise ExhaustedError("out of memory")
        if status:
            raise RuntimeError(self.library.bench_error().decode(errors="replace"))

    def reserve(self, free_bytes: int) -> None:
        self.call("bench_reserve", c_size_t(free_bytes))

    def release(self) -> None:
        self.card.synchronize()
        self.call("bench_release")

    def lane(self, slots: int) -> "NativeLane":
        return NativeLane(self, slots)


class NativeLane:
    def __init__(self, pool: NativePool, slots: int) -> None:
        self._pool, self._slots, self._lane = pool, slots, c_void_p()
        pool.card.bind_thread()
        pool.call("bench_open", byref(self._lane), pool.card.new_stream(), c_size_t(slots))

    def run(self, steps: np.ndarray, budget: float = math.inf, threads: int = 1) -> Pass:
        """Starts when ``threads`` lanes have called this, and stops early after ``budget`` seconds."""
        done, seconds = c_size_t(), c_double()
        arguments = c_void_p(steps.ctypes.data), c_size_t(len(steps)), c_double(budget), threads
        self._pool.call("bench_run", self._lane, *arguments, byref(done), byref(seconds))
        return Pass(done.value, seconds.value)

    def drain(self) -> None:
        self.run(make_steps(np.arange(self._slots), 0))


class CupyPool:
    """CuPy's pool has no C interface, so its times include the interpreter's."""

    def __init__(self) -> None:
        import cupy

        self.card = Card()
        self._pool = cupy.cuda.MemoryPool()

    def reserve(self, free_bytes: int) -> None:
        """CuPy takes nothing in advance."""

    def release(self) -> None:
        self._pool.free_all_blocks()

    def lane(self, slots: int) -> "CupyLane":
        return CupyLane(self._pool, slots)


class CupyLane:
    def __init__(self, pool: Any, slots: int) -> None:
        self._pool = pool
        self._blocks: list[object] = [None] * slots

    def run(self, steps: np.ndarray) -> Pass:
        """For traces only, which never allocate into a full slot."""
        slots, sizes = steps.T.tolist()
        blocks, malloc = self._blocks, self._pool.malloc
        start = time.perf_counter()
        try:
            for slot, size in zip(slots, sizes, strict=True):
                blocks[slot] = malloc(size) if size else None
        except MemoryError:
            raise ExhaustedError("out of memory") from None
        return Pass(len(steps), time.perf_counter() - start)

    def drain(self) -> None:
        self._blocks[:] = [None] * len(self._blocks)


def open_pool(name: str, folder: Path) -> NativePool | CupyPool:
    return CupyPool() if name == "cupy" else NativePool(folder / f"{name}.so")
