"""A short soak, and proof that each of its checks can fail."""

import json
import os
import pathlib
import textwrap

import pytest

from support import run_python

ROOT = pathlib.Path(__file__).parents[2]
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # Oakum may be on it.
MACHINE = {"gpus": 2, "memory": "256MiB", "env": {"PYTHONPATH": PATH}, "check": False, "timeout": 280}

IN_A_SERVICE = """
    exception unpicklable_argument unpicklable_error unpicklable_result too_large out_of_memory
    failed_driver_call bad_store bad_index segfault abort exit stall hang poisoned_stream cancel
    kill_active kill_standby kill_loading kill_template kill_supervisor volley restart lull sleep
"""
FAULTS = {
    "service": IN_A_SERVICE,
    "served": IN_A_SERVICE,
    "batches": "exception unpicklable_result bad_store segfault abort exit stall hang cancel restart",
    "guards": "exception out_of_memory too_large busy",
    "pool": "out_of_memory too_large lower_limit failed_driver_call sleep",
}


def soak(tmp_path, *flags, sabotage="", real=False):
    flags = [*flags, "--output", str(tmp_path / "record.json")]
    start = f"import sys\nfrom benchmarks.soak.__main__ import main\nsys.argv[1:] = {flags}\nsys.exit(main())"
    done = run_python(textwrap.dedent(sabotage) + start, **MACHINE, real=real)
    output = done.stdout + done.stderr
    assert "Seed" in done.stdout, output
    return done.returncode, json.loads((tmp_path / "record.json").read_text()), output


@pytest.mark.parametrize(
    "on", ["simulator", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.whole_card])]
)
def test_everything_together_survives_every_kind_of_fault(on, tmp_path):
    status, record, output = soak(tmp_path, "--duration", " 3 S", "--seed", "1", real=on == "gpu")
    assert (status, record["passed"]) == (0, True), output
    wanted = {f"{part}.{kind}" for part, kinds in FAULTS.items() for kind in kinds.split()}
    missed = {name.partition(".")[2] for name in wanted - record["faults"].keys()}
    assert missed == ({"failed_driver_call"} if on == "gpu" else set())
    assert {"split.out_of_memory", "fallback.out_of_memory", "fallback.busy"} <= record["events"].keys()
    assert "isolate.worker_died" in record["events"]
    assert {name.partition(".")[0] for name in record["requests"]} == {*FAULTS, "steady", "handles"}


def test_a_wrong_a_lost_a_repeated_and_a_failed_request_are_each_reported(tmp_path):
    sabotage = """
        from concurrent import futures

        import oakum
        from benchmarks.soak.traffic import Traffic

        def burst(self, chance):
            entry, request = self._request("repeated", chance)
            self._service(request)
            self._audit.watch(entry, self._service, request)

            entry, (ticket, rows, _) = self._request("altered", chance)
            self._audit.watch(entry, self._service, (ticket, rows ^ 1, None))

            entry, _ = self._request("dropped", chance)
            self._patience, patience = 0, self._patience
            self._collect([(entry, futures.Future())])
            self._patience = patience

            entry, (ticket, rows, _) = self._request("killed", chance)
            self._audit.watch(entry, self._service, (ticket, rows, "segfault"))

        Traffic.burst = burst
    """
    status, record, output = soak(tmp_path, "--only", "steady", "--duration", "1ms", sabotage=sabotage)
    assert (status, record["passed"]) == (1, False)
    found = {
        (line.partition(":")[0], line.partition("(steady.")[2].partition(")")[0])
        for line in record["details"]
    }
    kinds = {"duplicated": "repeated", "wrong": "altered", "lost": "dropped", "unexplained": "killed"}
    assert set(kinds.items()) <= found, output


def test_a_fault_that_another_has_forestalled_is_injected_again(tmp_path):
    sabotage = """
        from benchmarks.soak.handles import Handles
        from benchmarks.soak.rounds import Soak

        def lanes(self):
            errors = iter([KeyError()] * 100)

            def poison(chance):
                entry = self._audit.begin("poison", raises=ValueError, excuse=lambda error: "a blow")
                self._audit.failed(entry, next(errors, ValueError()))

            return {"only": ([poison], 0.002)}

        Handles.lanes = lanes
        Soak._is_over = lambda self: len(self._readings) == 1
    """
    _, record, output = soak(tmp_path, "--only", "handles", "--duration", "1ms", sabotage=sabotage)
    assert (record["excused"], list(record["faults"])) == ({"a blow": 100}, ["poison"]), output


def test_a_leak_shows_on_every_gauge(tmp_path):
    sabotage = """
        import os, subprocess, threading

        import oakum
        from benchmarks.soak import rounds
        from benchmarks.soak.handles import Handles
        from oakum.core import memfd

        kept, children = [], []

        def leak(self):
            kept.extend([oakum.allocate("4MiB"), b"x" * (16 << 20)])
            os.posix_fallocate(memfd.create("leak"), 0, 64 << 20)
            children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            for _ in range(4):
                threading.Thread(target=threading.Event().wait, daemon=True).start()

        Handles.come_to_rest = leak
        Handles.close = lambda self: [child.communicate() for child in children]
        rounds._LONGEST_SETTLING = 0
    """
    status, record, output = soak(tmp_path, "--only", "Handles", "--duration", "1ms", sabotage=sabotage)
    assert (status, record["problems"]) == (1, {"leak": 7}), output
    assert output.count("GREW") == len(record["gauges"]) == 7


@pytest.mark.parametrize(
    ("flags", "machine", "words"),
    [(["--duration", "soon"], MACHINE, "must be a time"), ([], MACHINE | {"gpus": 0}, "needs a GPU")],
)
def test_a_soak_that_cannot_run_says_why(flags, machine, words):
    done = run_python(["-m", "benchmarks.soak", *flags], **machine)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
