"""Draws speed and usable share, side by side.

python -m benchmarks.chart RESULTS [LATER_RESULTS ...] --output docs/performance.svg
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.allocators import ALLOCATORS, OURS
from benchmarks.records import Results, Row, load_results
from benchmarks.report import figure

_COLOURS = {
    "oakum": "#c2410c",
    "oakum-opened": "#fb923c",
    "pytorch": "#1e3a8a",
    "pytorch-expandable": "#60a5fa",
    "cupy": "#0f766e",
    "malloc-async": "#86c5a0",
    "rmm-pool": "#52525b",
    "rmm-arena": "#b4b4bc",
}
# The fixed salt makes equal results give equal files.
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "oakum", "text.parse_math": False}
_GAP = 1.2  # Between cases, in bars.


def _bars(axes: Axes, cases: dict[str, dict[str, Row]], title: str) -> None:
    position, centres = 0.0, []
    for cells in cases.values():
        rows = [cells[name] for name in ALLOCATORS if name in cells]
        centres.append(position + (len(rows) - 1) / 2)
        for row in rows:
            style = {"va": "center", "fontsize": 8, "weight": "bold" if row.allocator in OURS else "normal"}
            if row.value is None:
                axes.text(0.01, position, row.note, transform=axes.get_yaxis_transform(), **style)
            else:
                axes.barh(position, row.value, 0.88, color=_COLOURS[row.allocator])
                place = {"xytext": (3, 0), "textcoords": "offset points"}
                axes.annotate(figure(row.value), (row.value, position), **place, **style)
            position += 1
        position += _GAP
    axes.set_yticks(centres, list(cases))
    axes.set_ylim(position - _GAP, -1)
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    speeds, shares = results.table("speed"), results.table("share")
    if not (speeds and shares):
        raise ValueError("the chart needs results of both `speed` and `share`")
    with matplotlib.rc_context(_STYLE):
        chart = Figure(figsize=(10, max(4, 1.4 + 1.1 * len(shares))), layout="constrained")
        left, right = chart.subplots(1, 2)
        left.set_xscale("log")
        _bars(left, speeds, "Allocate and free from C++, ns a pair (log scale, lower is better)")
        left.set_xlim(1, 5 * left.get_xlim()[1])
        left.xaxis.set_major_formatter("{x:,.0f}")
        _bars(right, shares, "Usable share of memory, % (higher is better)")
        right.set_xlim(0, 109)
        shown = {name for cells in (*speeds.values(), *shares.values()) for name in cells}
        keys = [Patch(color=_COLOURS[n], label=each.label) for n, each in ALLOCATORS.items() if n in shown]
        chart.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=8)
        chart.suptitle(results.machine["gpu"])
        chart.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description="Draws saved results.")
    parser.add_argument("results", nargs="+", type=Path, help="later ones replace the jobs that they reran")
    parser.add_argument("--output", type=Path, required=True, help="an .svg or .png file")
    options = parser.parse_args()
    try:
        draw(load_results(options.results), options.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
