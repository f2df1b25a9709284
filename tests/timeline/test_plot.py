"""``oakum plot``."""

import json
import os
import random
import sys
from pathlib import Path

import numpy
import pytest
from typer.testing import CliRunner

from oakum.cli.app import app
from oakum.timeline.parsing import COLUMNS, read_timeline
from support import run_python
from timeline.common import MIB, POOL

EXAMPLE = Path(__file__).parents[2] / "examples" / "timeline.py"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("timeline") / "trace.json"
    run_python([str(EXAMPLE), str(path)], gpus=1)
    return path


def write(path, records):
    first = {"ph": "i", "cat": "oakum", "name": "recording began", "ts": 0}
    path.write_text("[\n" + ",\n".join(map(json.dumps, [first, *records])) + "\n]\n")
    return path


def memory(when, held, device="cuda:0"):
    return {"ph": "C", "cat": "memory", "name": f"{device} memory", "ts": when, "args": held}


def draw(path):
    from oakum.timeline import picture

    figure = picture.draw(read_timeline(path))
    figure.draw_without_rendering()
    return figure


def labels(panel):
    return [text.get_text() for text in panel.get_legend().get_texts()]


def plot(*arguments):
    return CliRunner().invoke(app, ["plot", *map(str, arguments)])


def test_the_picture_has_each_library_the_limit_and_the_faults(recorded):
    above, below = draw(recorded).axes
    assert {POOL, "cuda-bindings", "Limit", "Out of memory", "Context lost"} <= set(labels(above))
    lines = {line.get_label(): line for line in above.lines}
    assert (above.get_ylabel(), numpy.nanmax(lines["Limit"].get_ydata())) == ("MiB", 160)
    assert max(lines["out of memory"].get_xdata()) < min(lines["context lost"].get_xdata())
    assert [label.get_text() for label in below.get_yticklabels()] == ["Model", "Model.fault"]


def test_the_command_writes_the_format_that_the_name_says(recorded, tmp_path):
    assert plot(recorded).output.strip() == str(recorded.with_suffix(".png"))
    assert recorded.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert plot(recorded, "-o", tmp_path / "a b.SVG").exit_code == 0
    assert "<svg" in (tmp_path / "a b.SVG").read_text()


def test_a_file_that_is_cut_anywhere_still_opens(recorded, tmp_path):
    data, cut = recorded.read_bytes(), tmp_path / "cut.json"
    assert read_timeline(recorded).is_whole
    counts = []
    for size in sorted(random.Random(0).sample(range(data.index(b",\n"), data.rindex(b",\n")), 200)):
        cut.write_bytes(data[:size])
        timeline = read_timeline(cut)
        assert not timeline.is_whole
        counts.append(len(timeline.faults))
    assert counts[0] == 0 < counts[-1]
    assert "cut short" in draw(cut).axes[-1].get_xlabel()


def test_a_long_file_keeps_few_points_and_its_one_spike(tmp_path):
    samples = [memory(when, {"A": 900 * MIB if when == 23_456 else when % 7}) for when in range(40_000)]
    kept = read_timeline(write(tmp_path / "long.json", samples)).memory["cuda:0"]
    assert len(kept) <= 2 * (COLUMNS + 1)
    assert (0.023456, {"A": 900 * MIB}) in kept
    assert kept[-1][1] == samples[-1]["args"]


def test_many_libraries_odd_names_and_several_gpus_are_drawn(tmp_path):
    held = {f"library {number}": (number + 1) * MIB for number in range(20)} | {r"_$\bad{$": 99 * MIB}
    path = write(tmp_path / "odd.json", [memory(5, held, "cuda:10"), memory(9, {"A": 1}, "cuda:2")])
    first, second = draw(path).axes
    assert (first.get_title("left"), second.get_title("left")) == (
        "cuda:2: peak 1 B",
        "cuda:10: peak 309.0 MiB",
    )
    assert labels(second)[:2] == ["Other libraries", r"_\$\bad{\$"]
    assert draw(write(tmp_path / "empty.json", [])).axes[0].get_title("left") == "No GPU memory was used"


def test_wrong_input_is_refused_by_its_cause(recorded, tmp_path, monkeypatch):
    (tmp_path / "other.json").write_text('[\n{"ph": "X", "ts": 1}\n]')
    (tmp_path / "empty.json").touch()
    (tmp_path / "trace.png").write_bytes(recorded.read_bytes())
    pipe, far = os.pipe()
    for arguments, message in [
        ([f"/dev/fd/{pipe}"], "is a pipe"),
        ([tmp_path / "absent.json"], "No such file"),
        ([tmp_path / "other.json"], "is not a timeline"),
        ([tmp_path / "empty.json"], "is not a timeline"),
        ([write(tmp_path / "damaged.json", [memory(1, {"A": "much"})])], "damaged record"),
        ([recorded, "-o", tmp_path / "out.txt"], "must end in"),
        ([recorded, "-o", tmp_path / "absent" / "out.png"], "cannot write"),
        ([tmp_path / "trace.png"], "would replace the timeline"),
    ]:
        done = plot(*arguments)
        assert (done.exit_code, message in done.output) == (2, True), done.output
    list(map(os.close, [pipe, far]))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'oakum[plot]'" in plot(recorded).output
