"""A timeline file stays readable: by a later release, and after its disk has filled."""

import pathlib

import pytest

from support import run_python
from timeline.common import endings, records

SAMPLE = pathlib.Path(__file__).parents[1] / "data" / "timeline-0.1.json"


def test_a_file_of_the_first_release_opens_whole(tmp_path):
    from oakum.timeline.parsing import read_timeline

    timeline = read_timeline(SAMPLE)
    assert (timeline.is_whole, list(timeline.memory)) == (True, ["cuda:0"])
    assert sum(map(len, timeline.calls.values())) == len(endings(SAMPLE)) == 4
    run_python(["-m", "oakum", "plot", SAMPLE, "--output", tmp_path / "picture.png"])
    assert (tmp_path / "picture.png").stat().st_size


@pytest.mark.parametrize("limit", [20_000, 20_033, 20_066])
def test_a_file_whose_disk_fills_ends_in_a_whole_record(limit, tmp_path):
    code = f"""
        import resource, sys, oakum
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)
        with oakum.record({str(tmp_path / "trace.json")!r}):
            list(map(oakum.guard(abs), range(1000)))
    """
    run_python(code)
    text = (tmp_path / "trace.json").read_text()
    assert len(records(tmp_path / "trace.json", whole=text.endswith("]\n"))) > 100
    assert len(text) > limit - 1000
