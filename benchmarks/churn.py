"""Blocks replaced at random, from C++: speed on 1 and 8 threads, and growth with the number that are live."""

import ctypes
import math
import resource
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from benchmarks.lanes import NativePool, Pass, make_steps
from benchmarks.records import Job, Row

SEED = 1
LIVE = 1_000
STEPS = 200_000
PASSES = 4  # The first only warms the allocator.
PASS_SECONDS = 0.25
THREADS = {"1 thread": 1, "8 threads": 8}

POPULATIONS = (1_000, 10_000, 100_000, 1_000_000)
GROWTH_PASS_SECONDS = 0.04
FILL_SECONDS = 2.0
HOST_BYTES = "host bytes a block"


def growth_case(live: int, recent: bool = False) -> str:
    return f"{live:,} live" + (f", {LIVE:,} in play" if recent else "")


def _sizes(random: np.random.Generator, count: int, largest: int) -> np.ndarray:
    return np.exp(random.uniform(math.log(256), math.log(largest), count)).astype(np.int64)


def _nanoseconds(*passes: Pass) -> float:
    return 1e9 * sum(each.seconds for each in passes) / sum(each.steps for each in passes)


def _open(job: Job) -> NativePool:
    pool = NativePool(job.adapters / f"{job.allocators[0]}.so")
    # Streams made later need a little memory of their own.
    pool.reserve(pool.card.free_bytes() // 2)
    return pool


def _replace_at_random(pool: NativePool, thread: int, threads: int) -> list[Pass]:
    random = np.random.default_rng([SEED, thread])
    fill = make_steps(np.arange(LIVE), _sizes(random, LIVE, 4 << 20))
    steps = make_steps(random.integers(LIVE, size=STEPS), _sizes(random, STEPS, 4 << 20))
    lane = pool.lane(LIVE)
    lane.run(fill, threads=threads)
    passes = [lane.run(steps, PASS_SECONDS, threads) for _ in range(PASSES)]
    lane.run(make_steps(np.arange(LIVE), 0), threads=threads)
    return passes[1:]


def speed(job: Job) -> Iterator[Row]:
    pool = _open(job)
    for case, threads in THREADS.items():
        # No `with`: if one thread fails, the others wait for it for ever, and cannot be joined.
        executor = ThreadPoolExecutor(threads)
        futures = [executor.submit(_replace_at_random, pool, thread, threads) for thread in range(threads)]
        results = [future.result() for future in wait(futures, return_when=FIRST_EXCEPTION).done]
        executor.shutdown()
        yield Row(job.allocators[0], case, [_nanoseconds(*each) for each in zip(*results, strict=True)])
        pool.release()
        pool.reserve(pool.card.free_bytes() // 2)


def _resident_bytes() -> int:
    # Otherwise the allocator could grow unseen, into heap that NumPy has freed.
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def growth(job: Job) -> Iterator[Row]:
    name, largest = job.allocators[0], 16 << 10  # A million blocks then take about 4 GiB.
    random = np.random.default_rng(SEED)
    pool = _open(job)
    lane = pool.lane(POPULATIONS[-1])
    fill = make_steps(np.arange(POPULATIONS[-1]), _sizes(random, POPULATIONS[-1], largest))

    def measure(among: int) -> list[float]:
        # New numbers for each pass: the same slots again would be in the processor's cache.
        passes = (
            make_steps(random.integers(among, size=STEPS), _sizes(random, STEPS, largest))
            for _ in range(PASSES)
        )
        return [_nanoseconds(lane.run(steps, GROWTH_PASS_SECONDS)) for steps in passes][1:]

    live, resident = 0, {}
    for population in POPULATIONS:
        live += lane.run(fill[live:population], FILL_SECONDS).steps
        if live < population:
            yield Row(name, growth_case(population), note=f"over {FILL_SECONDS:g} s to fill")
            break
        yield Row(name, growth_case(live), measure(live))
        if live == POPULATIONS[-1]:
            yield Row(name, growth_case(live, recent=True), measure(LIVE))
        resident[live] = _resident_bytes()
    if len(resident) > 1:
        first, last = min(resident), max(resident)
        note = "" if last == POPULATIONS[-1] else f"up to {last:,} blocks"
        yield Row(name, HOST_BYTES, [(resident[last] - resident[first]) / (last - first)], note)
