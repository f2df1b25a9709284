"""What a user does first, in a new environment. `make test-wheel` and `make test-installs` run these."""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(1800)  # The first test of each install waits for it to compile.
on_each_machine = pytest.mark.parametrize("machine", ["none", "simulator"])
DEVICES = {"none": "cpu", "simulator": "cuda:0"}


def test_the_user_is_not_root_and_can_write_neither_at_home_nor_in_the_package(installed):
    code = "import oakum, os; print(os.geteuid(), *oakum.__path__, os.path.expanduser('~'), sep='\\n')"
    user, package, home = installed.run("none", "python", "-c", code).stdout.splitlines()
    assert int(user) != 0
    assert Path(package).is_relative_to(installed.prefix)
    for folder in (package, home, "."):
        assert "Permission denied" in installed.run("none", "touch", f"{folder}/new", check=False).stderr


@on_each_machine
def test_the_main_job_scores_every_photo(installed, machine):
    done = installed.run(machine, "python", "photos.py", "--json")
    report = json.loads(done.stdout)
    scores = {photo["name"]: photo["score"] for photo in report["photos"]}
    assert None not in scores.values()
    assert scores["grass.png"] > scores["camera.png"] > scores["clock_motion.png"]
    assert report["stats"]["cpu_calls"] == len(scores)
    # There is no CuPy here, which matters only if there is a GPU.
    assert ("need CuPy" in done.stderr) == (machine == "simulator")


@on_each_machine
def test_the_doctor_finds_the_device(installed, machine):
    findings = json.loads(installed.run(machine, "oakum", "doctor", "--json").stdout)
    assert findings["default_device"] == DEVICES[machine]
    assert [card["free"] for card in findings["gpus"]] == ([256 << 20] if machine == "simulator" else [])
    assert findings["oakum"] in installed.run(machine, "oakum", "doctor").stdout


@pytest.mark.parametrize(("command", "mention"), [([], "doctor"), (["serve"], "--standby")])
def test_the_command_explains_itself(installed, command, mention):
    assert mention in installed.run("none", "oakum", *command, "--help", TERM="dumb").stdout


def test_a_missing_option_is_named(installed):
    done = installed.run("none", "oakum", "status", check=False, TERM="dumb")
    assert (done.returncode, "Missing option '--socket'" in done.stderr) == (2, True), done.stderr


@on_each_machine
def test_a_service_outlives_its_worker(installed, machine):
    before, error, after = json.loads(installed.run(machine, "python", "programs/serve.py").stdout)
    assert before == after == [DEVICES[machine], sum(range(1_000_000))]
    assert error == {"none": "WorkerDied", "simulator": "ContextLost"}[machine]


def test_run_holds_a_program_to_its_limit(installed):
    program = ["python", "programs/allocate.py"]
    assert installed.run("simulator", *program).stdout.split() == ["0", "0"]
    limited = installed.run("simulator", "oakum", "run", "--limit", "16MiB", "--report", "--", *program)
    assert limited.stdout.split() == ["0", "2"]
    assert "8.0 MiB" in limited.stderr


@on_each_machine
def test_run_records_a_program_and_ends_as_it_does(installed, machine):
    trace = installed.scratch / f"{machine}.json"
    command = ["oakum", "run", "--limit", "16MiB", "--record", trace, "--", "sh", "-c", "echo ran; exit 3"]
    done = installed.run(machine, *command, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, "ran\n", "")
    assert json.loads(trace.read_text())


@on_each_machine
def test_the_c_example_builds_and_runs(installed, machine):
    code = "import oakum; print(oakum.get_include(), oakum.get_library(), sep='\\n')"
    include, library = installed.run("none", "python", "-c", code).stdout.splitlines()
    program, rpath = installed.scratch / "scratch", f"-Wl,-rpath,{os.path.dirname(library)}"
    installed.run("none", "cc", "scratch.c", f"-I{include}", library, rpath, "-o", program)
    used, refusal, borrowed, _ = installed.run(machine, program).stdout.splitlines()
    assert used == f"48 MiB in use on the {'GPU' if machine == 'simulator' else 'CPU'}"
    assert "under a limit of 64.0 MiB" in refusal
    assert borrowed.startswith("Borrowed") == (machine == "simulator")
