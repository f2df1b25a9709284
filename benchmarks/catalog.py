"""Every benchmark, in the order in which they run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import calls, churn, replay, under_cupy
from benchmarks.allocators import ALLOCATORS
from benchmarks.records import Job, Row


@dataclass(frozen=True)
class Benchmark:
    title: str
    measure: Callable[[Job], Iterator[Row]]
    groups: list[tuple[str, ...]]  # The allocators of each job.
    compiled: bool = False


def _each(*, without: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    return [(name,) for name in ALLOCATORS if name not in without]


BENCHMARKS = {
    "speed": Benchmark(
        "Allocate and free from C++, ns a pair per thread",
        churn.speed,
        _each(without=("cupy",)),
        compiled=True,
    ),
    "python": Benchmark(
        "Allocate and drop from Python, ns", calls.allocate_and_drop, [(name,) for name in calls.CODE]
    ),
    "cupy-empty": Benchmark("cupy.empty on each pool, ns", under_cupy.empty, [("oakum", "cupy")]),
    "photos": Benchmark("The photo example on each pool, ms", under_cupy.photos, [("oakum", "cupy")]),
    "growth": Benchmark(
        "Growth, ns a pair and host memory",
        churn.growth,
        _each(without=("cupy", "pytorch-expandable")),
        compiled=True,
    ),
    "replay": Benchmark("Replay with 25% headroom, ms", replay.replay, _each(), compiled=True),
    # Both of Oakum's calls lead to one pool, so they place blocks alike.
    "share": Benchmark(
        "Usable share of memory, %", replay.share, _each(without=("oakum-opened",)), compiled=True
    ),
}
