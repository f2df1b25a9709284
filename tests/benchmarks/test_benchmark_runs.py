"""The benchmark command, end to end on the simulator. No test here judges a time."""

import json
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).parents[2]
MIB = 1 << 20


@pytest.fixture
def benchmark_command(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)

    def run(*arguments, gpus=1, memory="512MiB", env=None):
        command = ["-m", "benchmarks", "--output", str(tmp_path), *map(str, arguments)]
        return run_python(command, gpus=gpus, memory=memory, env=env, check=False)

    return run


def samples(folder):
    measurements = json.loads((folder / "results.json").read_text())["measurements"]
    return {(row["allocator"], row["case"]): row["samples"] for each in measurements for row in each["rows"]}


@pytest.fixture
def trace(tmp_path):
    """Ten blocks of 16.5 MiB, which the round pool takes 32 MiB each for."""
    path = tmp_path / "ten.csv"
    path.write_text("op,id,bytes\n" + "".join(f"alloc,{i},{33 * MIB // 2}\n" for i in range(10)))
    return path


def test_the_share_of_a_pool_with_known_rounding_is_found(benchmark_command, tmp_path, trace):
    done = benchmark_command("share", "--only", "oakum", "--traces", trace, env={"OAKUM_POOL": "round"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert samples(tmp_path)["oakum", "ten"] == [pytest.approx(100 * 16.5 / 32, abs=0.4)]
    assert "OAKUM_POOL: round" in done.stdout
    assert "MISSED" in done.stdout


def test_oakum_is_timed_through_both_calls_and_from_python(benchmark_command, tmp_path, trace):
    done = benchmark_command("Speed", "python,replay", "--only", " Oakum", "--traces", trace, memory="16GiB")
    assert done.returncode == 0, done.stdout + done.stderr
    cases = ["1 thread", "8 threads", "ten, first pass", "ten, second pass"]
    expected = {(name, case) for name in ("oakum", "oakum-opened") for case in cases} | {("oakum", "4 KiB")}
    assert {key for key, values in samples(tmp_path).items() if values and min(values) > 0} == expected


def test_a_peer_that_fails_costs_no_other_figure(benchmark_command, tmp_path):
    (tmp_path / "cupy.py").write_text("import os; print('about to abort', flush=True); os.abort()")
    done = benchmark_command("python", "--only", "cupy,oakum", env={"PYTHONPATH": tmp_path})
    assert done.returncode == 1
    assert "killed by SIGABRT\n    about to abort" in done.stdout
    assert list(samples(tmp_path)) == [("oakum", "4 KiB")]
    assert "| open " in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sped"], "not among speed"),
        (["speed", "--only", "cupy"], "cannot be measured"),
        (["--traces", "absent.csv"], "cannot read absent.csv"),
        (["python"], "need an NVIDIA GPU"),
    ],
)
def test_a_run_that_cannot_work_is_refused_with_its_cause(benchmark_command, arguments, message):
    done = benchmark_command(*arguments, gpus=0)
    assert done.returncode == 2
    assert message in done.stderr
