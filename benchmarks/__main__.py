"""Compiles the adapters, runs each job in turn, and reports."""

import argparse
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import card, traces
from benchmarks.allocators import ALLOCATORS, OURS, BuildError, build
from benchmarks.catalog import BENCHMARKS
from benchmarks.records import Job, Measurement, Results
from benchmarks.report import render
from benchmarks.worker import run_job

_PACKAGES = re.compile(r"oakum|torch|cupy(-cuda\w+)?|rmm(-cu\d+)?")


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.lower().replace("_", "-").split(",")]
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(known)}")
        return names

    return parse


def _trace(text: str) -> traces.Trace:
    bundled = {traces.name_of(path): path for path in traces.BUNDLED}
    try:
        return traces.load(bundled.get(text.strip().lower(), Path(text)))
    except (OSError, EOFError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measures Oakum beside its peers, on GPU 0."
    )
    add = parser.add_argument
    add("names", nargs="*", type=_names(BENCHMARKS), help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    add("--output", type=Path, required=True, help="the folder for results.json and results.md")
    add("--only", type=_names(ALLOCATORS), help=f"any of {','.join(ALLOCATORS)}; oakum covers oakum-opened")
    add("--traces", nargs="+", type=_trace, help="files, or names of recorded traces (default: all of those)")
    add("--timeout", type=float, default=60, help="seconds for one allocator in one benchmark (default: 60)")
    return parser


def _machine() -> dict[str, str]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    names = {each.name for each in importlib.metadata.distributions() if _PACKAGES.fullmatch(each.name or "")}
    return {
        **card.describe(),
        "cpu": f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in sorted(names)},
        **{name: value for name, value in os.environ.items() if name.startswith("OAKUM_")},
        "date": time.strftime("%Y-%m-%d"),
    }


def _compile(names: set[str], folder: Path) -> dict[str, str]:
    """Returns the errors. Nothing is measured meanwhile, since compiling would disturb it."""

    def attempt(name: str) -> str:
        try:
            build(name, folder)
        except (BuildError, OSError) as error:
            return f"cannot build: {error}"
        return ""

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        return dict(zip(names, executor.map(attempt, names), strict=True))


def _run(jobs: list[Job], results: Results, output: Path, timeout: float) -> None:
    start = time.monotonic()
    compiled = {job.allocators[0] for job in jobs if BENCHMARKS[job.benchmark].compiled}
    errors = _compile({name for name in compiled if ALLOCATORS[name].source}, jobs[0].adapters)
    print(f"{time.monotonic() - start:5.1f} s  compiling", file=sys.stderr)
    for job in jobs:
        if BENCHMARKS[job.benchmark].compiled and (error := errors.get(job.allocators[0])):
            done = Measurement(job.benchmark, list(job.allocators), [], 0, error)
        else:
            done = run_job(job, timeout)
        results.measurements.append(done)
        results.save(
            output / "results.json"
        )  # After every job, so that an interrupted run keeps its figures.
        ending = " FAILED" if done.error else ""
        print(f"{done.seconds:5.1f} s  {job.benchmark} {' '.join(job.allocators)}{ending}", file=sys.stderr)
    print(f"{time.monotonic() - start:5.1f} s  in all\n", file=sys.stderr)


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    names = dict.fromkeys(name for group in options.names for name in group) or BENCHMARKS
    chosen = set(options.only or ALLOCATORS)
    chosen |= set(OURS) if "oakum" in chosen else set()
    plan = [(name, group) for name in names for group in BENCHMARKS[name].groups if group[0] in chosen]
    if not plan:
        parser.error(f"{', '.join(names)} cannot be measured for {', '.join(sorted(chosen))} alone")
    if not 0 < options.timeout < 1e6:
        parser.error("--timeout must be a positive number of seconds")
    loaded = options.traces or [traces.load(path) for path in traces.BUNDLED]
    if len({trace.name for trace in loaded}) < len(loaded):
        parser.error("two traces have the same name")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {error}")
    try:
        results = Results(_machine())
    except (OSError, RuntimeError) as error:
        parser.error(f"the benchmarks need an NVIDIA GPU: {error}")

    with tempfile.TemporaryDirectory(prefix="oakum-benchmarks-") as folder:
        jobs = [Job(name, group, Path(folder), loaded) for name, group in plan]
        _run(jobs, results, options.output, options.timeout)
    report = render(results)
    (options.output / "results.md").write_text(report)
    print(report, end="")
    return int(any(measurement.error for measurement in results.measurements))


if __name__ == "__main__":
    sys.exit(main())
