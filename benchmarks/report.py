"""Prints results as Markdown: a table for each benchmark, what failed, and the targets.

python -m benchmarks.report RESULTS [LATER_RESULTS ...]
"""

import argparse
import re
import textwrap
from dataclasses import astuple
from pathlib import Path

from benchmarks.allocators import ALLOCATORS
from benchmarks.catalog import BENCHMARKS
from benchmarks.records import Results, Row, load_results
from benchmarks.targets import judge


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _escape(text: str) -> str:
    """A trace is named by its file, which may hold anything."""
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return re.sub(r"[|\\`*\[]|<(?!=)", r"\\\g<0>", printable)


def _table(rows: list[list[str]]) -> str:
    rows = [[_escape(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _cell(row: Row | None) -> str:
    if row is None:
        return "-"
    if row.value is None:
        return row.note
    return figure(row.value) + (f" ({row.note})" if row.note else "")


def _benchmark(cases: dict[str, dict[str, Row]]) -> str:
    names = [name for name in ALLOCATORS if any(name in cells for cells in cases.values())]
    header = ["Case", *(ALLOCATORS[name].label for name in names)]
    return _table([header, *([case, *(_cell(cells.get(n)) for n in names)] for case, cells in cases.items())])


def render(results: Results) -> str:
    parts = ["; ".join(f"{key}: {value}" for key, value in results.machine.items())]
    for name, benchmark in BENCHMARKS.items():
        if cases := results.table(name):
            parts += [f"## {benchmark.title}", _benchmark(cases)]

    # One missing library fails many jobs in the same words.
    failures: dict[str, list[str]] = {}
    for each in results.measurements:
        if each.error:
            failures.setdefault(each.error, []).append(f"{each.benchmark} of {' and '.join(each.allocators)}")
    if failures:
        parts.append("## Failed")
    for error, jobs in failures.items():
        parts += [", ".join(jobs) + ":", textwrap.indent(error, "    ")]

    verdicts = [list(astuple(verdict)) for verdict in judge(results)]
    parts += ["## Targets", _table([["Of Oakum", "Measured", "Target", "Status"], *verdicts])]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description="Prints saved results.")
    parser.add_argument("results", nargs="+", type=Path, help="later ones replace the jobs that they reran")
    try:
        print(render(load_results(parser.parse_args().results)), end="")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
