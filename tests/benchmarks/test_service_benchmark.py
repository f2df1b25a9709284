import importlib.util
import json
import pathlib
import runpy

import pytest

from support import run_python

ROOT = pathlib.Path(__file__).parents[2]


def test_a_target_holds_is_missed_or_stays_open():
    table = runpy.run_path(str(ROOT / "benchmarks/service/targets.py"))["table"]
    figures = {"standby.recovery_ms": [4, 5, 900], "new_process.best_ms": 2000}
    verdicts = [line.split(" | ")[1::2] for line in table(["standby", "restart"], figures).splitlines()[3:6]]
    assert verdicts == [["5", "holds |"], ["400", "MISSED |"], ["", "open: no restart.recovery_ms |"]]


def test_a_job_that_fails_loses_no_other(tmp_path):
    code = f"""
        import sys
        from benchmarks.service import __main__ as command
        command.ROWS["calls"] = ["calls.absent", "calls.service"]
        sys.argv[1:] = [" Calls", "--json", {str(tmp_path / "figures.json")!r}]
        sys.exit(command.main())
    """
    done = run_python(code, check=False, env={"PYTHONPATH": ROOT})
    record = json.loads((tmp_path / "figures.json").read_text())
    assert done.returncode == 1
    assert list(record["failures"]) == ["calls.absent"]
    assert sorted(record["figures"]) == ["service.first_frames_ms", "service.frame_ms", "service.noop_us"]


def test_a_server_that_cannot_load_fails_its_job():
    code = """
        from benchmarks.service import http
        http.ROUTES = {"oakum": "/call"}
        list(http.compare("http", "absent", "cpu"))
    """
    done = run_python(code, check=False, env={"PYTHONPATH": ROOT})
    assert "oakum answered (503" in done.stderr


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
def test_the_encoder_loads_and_answers():
    code = """
        from benchmarks.service.batched_models import load_encoder
        assert load_encoder("cpu")([1, 2, 3]).shape == (384,)
    """
    run_python(code, env={"PYTHONPATH": ROOT})
