"""CuPy code on Oakum's pool and on CuPy's own, in turns within one process, so that drift hits both alike."""

import runpy
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.records import Job, Row

EMPTY_CASE = "4 KiB"
PHOTO_CASES = "scoring alone", "whole ranking"
EXAMPLE = Path(__file__).parents[1] / "examples/photos.py"
CALLS = 10_000
LEAST_ROUNDS = 6


def _in_turns(case: str, measure: Callable[[], float], seconds: float) -> Iterator[Row]:
    import cupy

    import oakum

    own_pool = cupy.get_default_memory_pool()
    oakum.set_default(oakum.gpu(0))
    oakum.install(pool="paged")
    hooks = {"oakum": cupy.cuda.get_allocator(), "cupy": own_pool.malloc}
    samples: dict[str, list[float]] = {name: [] for name in hooks}

    # The first turns compile kernels and fill the pools.
    for hook in 2 * list(hooks.values()):
        cupy.cuda.set_allocator(hook)
        measure()
    if not (oakum.gpu(0).memory().peak and own_pool.total_bytes()):
        raise RuntimeError("one of the two pools was never used, so the switch between them does not work")

    order, deadline = list(hooks), time.monotonic() + seconds
    while len(samples["oakum"]) < LEAST_ROUNDS or time.monotonic() < deadline:
        for name in order:
            cupy.cuda.set_allocator(hooks[name])
            samples[name].append(measure())
        order.reverse()
    for name in hooks:
        yield Row(name, case, samples[name])


def empty(job: Job) -> Iterator[Row]:
    timer = timeit.Timer("empty(1024, float32)", "from cupy import empty, float32")
    yield from _in_turns(EMPTY_CASE, lambda: 1e9 * timer.timeit(CALLS) / CALLS, seconds=0.5)


def photos(job: Job) -> Iterator[Row]:
    example = runpy.run_path(str(EXAMPLE))
    paths, _ = example["find_photos"](None)
    images = [example["read_grey"](path) for path in paths]

    def score() -> None:
        for image in images:
            example["sharpness"](image)

    def rank() -> None:
        if errors := [result.error for result in example["rank"](paths) if result.error]:
            raise RuntimeError(errors[0])

    # Decoding takes most of the whole example's time, and would hide a slow pool.
    for case, work in zip(PHOTO_CASES, (score, rank), strict=True):
        yield from _in_turns(case, lambda work=work: 1e3 * timeit.timeit(work, number=1), seconds=1.5)
