"""Traces on a nearly full card: the least memory in which each completes, and its time with headroom."""

import time
from collections.abc import Callable, Iterator

from benchmarks.card import PAGE, Ballast
from benchmarks.lanes import ExhaustedError, open_pool
from benchmarks.records import OUT_OF_MEMORY, Job, Row
from benchmarks.traces import Trace

PRECISION = 0.001
HEADROOM = 1.25
REPEATS = 5
REPEAT_SECONDS = 0.6  # A trace that has taken this long is not repeated again.
FIRST, SECOND = ", first pass", ", second pass"


class Replayer:
    def __init__(self, job: Job) -> None:
        self._pool = open_pool(job.allocators[0], job.adapters)
        self._lane = self._pool.lane(max(trace.slots for trace in job.traces))
        self.ballast = Ballast(self._pool.card)

    def run(self, trace: Trace, passes: int) -> list[float]:
        """The seconds of each pass that completed. The pool starts and ends with no memory."""
        seconds, free = [], self._pool.card.free_bytes()
        try:
            start = time.perf_counter()
            self._pool.reserve(free)
            setup = time.perf_counter() - start
            for index in range(passes):
                seconds.append(self._lane.run(trace.steps).seconds + (0 if index else setup))
                self._lane.drain()
        except ExhaustedError:
            self._lane.drain()
        self._pool.release()
        return seconds


def least_memory(peak: int, capacity: int, attempt: Callable[[int], int | None]) -> int | None:
    """Bisects. ``attempt(size)`` gives the bytes that it really had if it completed, else None."""
    low, high, least = peak, min(2 * peak + PAGE, capacity), None
    while low < capacity:
        while high - low > max(PAGE, low * PRECISION):
            middle = (low + high) // 2
            if had := attempt(middle):
                high, least = middle, had
            else:
                low = middle
        # The upper end is tried only if nothing below it was enough.
        if least := least or attempt(high):
            return least
        low, high = high, min(2 * high, capacity)
    return None


def share(job: Job) -> Iterator[Row]:
    name, replayer = job.allocators[0], Replayer(job)
    for trace in job.traces:

        def attempt(size: int, trace: Trace = trace) -> int | None:
            had = replayer.ballast.leave(size)
            return had if replayer.run(trace, passes=1) else None

        if least := least_memory(trace.peak, replayer.ballast.capacity, attempt):
            yield Row(name, trace.name, [100 * trace.peak / least])
        else:
            yield Row(name, trace.name, note=OUT_OF_MEMORY)


def replay(job: Job) -> Iterator[Row]:
    name, replayer = job.allocators[0], Replayer(job)
    for trace in job.traces:
        size, start = int(trace.peak * HEADROOM), time.monotonic()
        if size > replayer.ballast.capacity:
            yield from (Row(name, trace.name + end, note="card too small") for end in (FIRST, SECOND))
            continue
        replayer.ballast.leave(size)
        runs = [replayer.run(trace, passes=2)]
        while len(runs) < REPEATS and len(runs[-1]) == 2 and time.monotonic() - start < REPEAT_SECONDS:
            runs.append(replayer.run(trace, passes=2))
        for index, end in enumerate((FIRST, SECOND)):
            if all(len(run) > index for run in runs):
                yield Row(name, trace.name + end, [1e3 * run[index] for run in runs])
            else:
                yield Row(name, trace.name + end, note=OUT_OF_MEMORY)
