import json
import pathlib
import runpy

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
