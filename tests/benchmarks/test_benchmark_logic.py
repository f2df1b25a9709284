"""The parts of the benchmarks that need no GPU: traces, the search, the verdicts, the report, the chart."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.card import PAGE
from benchmarks.records import OUT_OF_MEMORY, Measurement, Results, Row, load_results
from benchmarks.replay import PRECISION, least_memory
from benchmarks.report import render
from benchmarks.targets import HOLDS, MISSED, OPEN, judge

from benchmarks import chart, generate, traces

GIB = 1 << 30
SLOW_PEERS = {"pytorch": 900, "pytorch-expandable": 950, "malloc-async": 3000, "rmm-pool": 3500}


def results_of(benchmark, case, values, gpu="Some GPU"):
    """A value that is text stands for a row with that note and no sample."""
    rows = [Row(n, case, note=v) if isinstance(v, str) else Row(n, case, [v]) for n, v in values.items()]
    return Results({"gpu": gpu}, [Measurement(benchmark, [row.allocator], [row], 1) for row in rows])


def test_generated_traces_load_and_depend_on_the_seed_alone(tmp_path):
    first, again, other = (generate.write_traces(tmp_path / str(i), seed) for i, seed in enumerate((1, 1, 2)))
    for path, same, different in zip(first, again, other, strict=True):
        assert path.read_bytes() == same.read_bytes() != different.read_bytes()
        assert 100 << 20 < traces.load(path).peak < 8 * GIB


def test_a_trace_saved_by_a_spreadsheet_loads(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_bytes(b"\xef\xbb\xbfOp, ID, Bytes\r\nALLOC,a, 10\r\nalloc,b,5\r\n\r\nfree,a,\r\nalloc,c,7\r\n")
    trace = traces.load(path)
    assert (trace.name, trace.peak, trace.slots) == ("mine", 15, 2)
    assert trace.steps.tolist() == [[0, 10], [1, 5], [0, 0], [0, 7]]


@pytest.mark.parametrize("line", ["free,2,8", "alloc,1,8", "alloc,2,-8", f"alloc,2,{1 << 70}", "grow,1,8"])
def test_a_bad_trace_is_refused_by_line(tmp_path, line):
    path = tmp_path / "bad.csv"
    path.write_text(f"op,id,bytes\nalloc,1,8\n{line}\n")
    with pytest.raises(ValueError, match="line 3"):
        traces.load(path)


@pytest.mark.parametrize("factor", [1, 1.013, 1.7, 2, 5.5])
def test_bisection_finds_the_least_memory_from_above(factor):
    needed = int(4 * GIB * factor)
    found = least_memory(4 * GIB, 80 * GIB, lambda size: size if size >= needed else None)
    assert needed <= found <= needed + max(PAGE, needed * PRECISION)


def test_bisection_gives_up_at_the_size_of_the_card():
    tried = []
    assert least_memory(GIB, 3 * GIB, tried.append) is None
    assert max(tried) == 3 * GIB


@pytest.mark.parametrize(
    ("values", "status"),
    [
        ({"oakum": 60, "rmm-arena": 2000}, HOLDS),
        ({"oakum": 61, "rmm-arena": 2000}, MISSED),
        ({"oakum": 60, "rmm-arena": 800}, MISSED),
        ({"oakum": 60}, OPEN),
        ({"oakum": 61}, MISSED),
        ({"rmm-arena": 2000}, OPEN),
    ],
)
def test_a_speedup_holds_only_over_every_peer(values, status):
    assert judge(results_of("speed", "1 thread", SLOW_PEERS | values))[0].status == status


@pytest.mark.parametrize(
    ("trace", "ours", "statuses"),
    [
        ("image_filters", 96.5, [HOLDS, HOLDS]),
        ("other", 96.5, [MISSED, HOLDS]),
        ("image_filters", 96.2, [HOLDS, MISSED]),
        ("other", OUT_OF_MEMORY, [MISSED, MISSED]),
    ],
)
def test_a_share_is_judged_against_its_floor_and_the_best_peer(trace, ours, statuses):
    peers = dict.fromkeys(SLOW_PEERS, 80) | {"cupy": OUT_OF_MEMORY, "rmm-arena": 96.2}
    verdicts = judge(results_of("share", trace, peers | {"oakum": ours}))
    assert [verdict.status for verdict in verdicts] == statuses


def test_a_later_run_replaces_only_what_it_reran_and_only_on_the_same_gpu(tmp_path):
    paths = [tmp_path / f"{name}.json" for name in ("all", "again", "elsewhere")]
    results_of("python", "4 KiB", {"oakum": 300, "cupy": 600}).save(paths[0])
    results_of("python", "4 KiB", {"oakum": 100}).save(paths[1])
    results_of("python", "4 KiB", {"oakum": 100}, gpu="Another GPU").save(paths[2])
    assert judge(load_results(paths[:2]))[0].measured == "6.00x the speed of CuPy"
    with pytest.raises(ValueError, match="Another GPU"):
        load_results(paths)


def test_a_trace_name_stays_text_in_the_report_and_the_chart(tmp_path):
    name = "<b>a|$x^$"
    results = results_of("share", name, {"oakum": 99.25, "cupy": OUT_OF_MEMORY})
    results.measurements += results_of("speed", "1 thread", {"oakum": 31, "pytorch": 1234}).measurements
    assert r"| \<b>a\|$x^$ " in render(results)
    chart.draw(results, tmp_path / "chart.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()}
    assert {name, "99.2", OUT_OF_MEMORY, "31.0", "1,234", "PyTorch"} <= texts
