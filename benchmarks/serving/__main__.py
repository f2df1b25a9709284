"""Measures `oakum serve` and connect, alone and behind gunicorn, and says whether each target holds."""

import argparse
import json
import logging
import os
import statistics
import sys
from pathlib import Path

from benchmarks.service.targets import list_figures
from benchmarks.serving import calls, web

ROWS = {
    "calls": lambda seconds: calls.measure(workers=1),
    "calls-2": lambda seconds: calls.measure(workers=2),
    "kills": lambda seconds: web.measure_kills(seconds, standby=1),
    "kills-alone": lambda seconds: web.measure_kills(seconds, standby=0),
    "restart": lambda seconds: web.measure_restart(min(seconds, 5)),
}


def judge(figures):
    """Yields what was measured, its value, and the most that it may be."""
    for unit, title in (("noop_us", "No-op"), ("frame_ms", "25 MB frame")):
        if f"connect.{unit}" in figures:
            through, direct = (statistics.median(figures[f"{way}.{unit}"]) for way in ("connect", "service"))
            yield f"{title}, times a direct call", through / direct, 2
    if counts := [value for name, value in figures.items() if name.endswith("unexcused")]:
        yield "Other requests that failed", sum(counts), 0


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}. By default all")
    parser.add_argument("--seconds", type=int, default=30, help="how long each load lasts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    options = parser.parse_args()
    rows = [name.strip().lower() for name in options.rows] or list(ROWS)
    if unknown := [name for name in rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    if not 1 <= options.seconds <= 3600:
        parser.error("--seconds must be from 1 to 3600.")
    logging.getLogger("oakum").setLevel(logging.ERROR)  # The faults are on purpose.

    record = {"cores": len(os.sched_getaffinity(0)), "rows": {}}
    lines = ["| Row | Benchmark | Measured | Target | Verdict |", "|---|---|---|---|---|"]
    for row in rows:
        figures = record["rows"][row] = ROWS[row](options.seconds)
        print(row, *list_figures(figures), sep="\n  ", flush=True)
        for title, value, most in judge(figures):
            verdict = "holds" if value <= most else "MISSED"
            lines.append(f"| {row} | {title} | {value:.3g} | at most {most} | {verdict} |")
        if options.json:
            options.json.write_text(json.dumps(record, indent=1) + "\n")
    print(f"\n{record['cores']} cores\n", *lines, sep="\n")


if __name__ == "__main__":
    sys.exit(main())
