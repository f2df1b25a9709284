"""The targets, and whether a set of results meets each."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks import calls, churn, under_cupy
from benchmarks.allocators import ALLOCATORS, OURS
from benchmarks.catalog import BENCHMARKS
from benchmarks.records import OUT_OF_MEMORY, Results, Row
from benchmarks.replay import FIRST

HOLDS, MISSED, OPEN = "holds", "MISSED", "open"

_SPEEDUPS = {"1 thread": 15, "8 threads": 50}
_LEAST_SHARE, _LOWER_SHARES = 99, {"image_filters": 96}
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le}

Cells = dict[str, Row]


@dataclass(frozen=True)
class Verdict:
    subject: str
    measured: str
    target: str
    status: str  # OPEN: something that the target needs was not measured.


def _status(value: float, comparison: str, bound: float) -> str:
    return HOLDS if _COMPARISONS[comparison](value, bound) else MISSED


def _unmeasured(subject: str, row: Row | None, target: str) -> Verdict:
    """Running out of memory is a result. Having no figure for another reason is not."""
    note = row.note if row else "not measured"
    return Verdict(subject, note, target, MISSED if note == OUT_OF_MEMORY else OPEN)


def _bound(subject: str, row: Row | None, comparison: str, bound: float, unit: str) -> Verdict:
    target = f"{comparison} {bound:g}{unit}"
    if row is None or row.value is None:
        return _unmeasured(subject, row, target)
    return Verdict(subject, f"{row.value:.2f}{unit}", target, _status(row.value, comparison, bound))


def _versus(
    subject: str, cells: Cells, ours: str, peers: list[str], quantity: str, comparison: str, bound: float
) -> Verdict:
    """Compares with the best of ``peers``. ``quantity`` is "time", its inverse "speed", or "share"."""
    target, row = f"{comparison} {bound:g}x", cells.get(ours)
    if row is None or row.value is None:
        return _unmeasured(subject, row, target)
    values = {name: cells[name].value for name in peers if name in cells and cells[name].samples}
    beaten = [name for name in peers if name in cells and cells[name].note == OUT_OF_MEMORY]
    absent = len(peers) - len(values) - len(beaten)
    if values:
        best = (max if quantity == "share" else min)(values, key=values.__getitem__)
        ratio = values[best] / row.value if quantity == "speed" else row.value / values[best]
        digits = 4 if quantity == "share" else 2
        measured = f"{ratio:.{digits}f}x the {quantity} of {ALLOCATORS[best].label}"
        status = _status(ratio, comparison, bound)
    else:
        measured, status = "no peer finished" if beaten else "no peer measured", HOLDS
    if absent and values:
        measured += f" ({absent} not measured)"
    return Verdict(subject, measured, target, OPEN if absent and status == HOLDS else status)


def _peers(benchmark: str) -> list[str]:
    return [name for group in BENCHMARKS[benchmark].groups for name in group if name not in OURS]


def _calls(cells: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Oakum's plain call, and the one with an opened stream if that was measured, each with its suffix."""
    yield "oakum", ""
    if "oakum-opened" in cells:
        yield "oakum-opened", ", opened"


def _speed(table: dict[str, Cells]) -> Iterator[Verdict]:
    for case, speedup in _SPEEDUPS.items():
        cells = table.get(case, {})
        for ours, suffix in _calls(cells):
            yield _versus(f"C++, {case}{suffix}", cells, ours, _peers("speed"), "speed", ">=", speedup)


def _python(table: dict[str, Cells]) -> Iterator[Verdict]:
    yield _versus("Python allocate and drop", table.get(calls.CASE, {}), "oakum", ["cupy"], "speed", ">=", 3)


def _cupy_empty(table: dict[str, Cells]) -> Iterator[Verdict]:
    yield _versus("cupy.empty", table.get(under_cupy.EMPTY_CASE, {}), "oakum", ["cupy"], "time", "<=", 1.2)


def _photos(table: dict[str, Cells]) -> Iterator[Verdict]:
    for case in under_cupy.PHOTO_CASES:
        yield _versus(f"Photos, {case}", table.get(case, {}), "oakum", ["cupy"], "time", "<=", 1)


def _growth(table: dict[str, Cells]) -> Iterator[Verdict]:
    populations = [table.get(churn.growth_case(live), {}) for live in churn.POPULATIONS]
    for ours, suffix in _calls(populations[0]):
        times = [cells[ours].value for cells in populations if ours in cells and cells[ours].samples]
        spread = Row(ours, "", [max(times) / min(times)]) if len(times) == len(populations) else None
        yield _bound(f"Growth, slowest over fastest{suffix}", spread, "<=", 2, "x")
    yield _bound("Host memory a block", table.get(churn.HOST_BYTES, {}).get("oakum"), "<=", 128, " B")


def _replay(table: dict[str, Cells]) -> Iterator[Verdict]:
    for case, cells in table.items():
        if case.endswith(FIRST):
            yield _versus(case, cells, "oakum", ["pytorch-expandable"], "time", "<=", 1.5)
        else:
            yield _versus(case, cells, "oakum", _peers("replay"), "speed", ">", 1)


def _share(table: dict[str, Cells]) -> Iterator[Verdict]:
    for trace, cells in table.items():
        yield _bound(f"{trace}, share", cells.get("oakum"), ">=", _LOWER_SHARES.get(trace, _LEAST_SHARE), "%")
        yield _versus(f"{trace}, share beside peers", cells, "oakum", _peers("share"), "share", ">", 1)


_JUDGES = {
    "speed": _speed,
    "python": _python,
    "cupy-empty": _cupy_empty,
    "photos": _photos,
    "growth": _growth,
    "replay": _replay,
    "share": _share,
}


def judge(results: Results) -> list[Verdict]:
    """The targets of each benchmark that was run."""
    run = {measurement.benchmark for measurement in results.measurements}
    return [verdict for name in BENCHMARKS if name in run for verdict in _JUDGES[name](results.table(name))]
