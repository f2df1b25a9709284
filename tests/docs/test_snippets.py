"""The manual's blocks run as a reader would paste them. docs/testing.md explains the marks."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from docs import manual
from support.processes import describe, environment

MACHINES = {"cpu": {}, "simulator": {"gpus": 1}, "gpu": {"real": True}, "ray": {}}
MARKS = {
    "gpu": [pytest.mark.gpu],
    "ray": [
        pytest.mark.skipif(
            "TEST_RAY" not in os.environ, reason="needs Ray and a network namespace: run `make test-ray`"
        ),
        pytest.mark.filterwarnings("ignore"),  # Ray's own are many.
    ],
}
BLOCKS = list(manual.blocks())
PROGRAMS = [block for block in BLOCKS if block.is_program and not block.tested_by]


@pytest.fixture
def folder():
    """Not ``tmp_path``, which can be too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="oakum-docs-") as name:
        Path(name, "examples").symlink_to(manual.ROOT / "examples")
        Path(name, "bin").mkdir()
        for command, words in (("python", ""), ("oakum", "-m oakum")):
            script = Path(name, "bin", command)
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
            script.chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def ray_cluster():
    from benchmarks.ray_serve.cluster import local_cluster

    with local_cluster([2]) as cluster:
        yield {"RAY_ADDRESS": cluster.address}


def run(block, machine, folder):
    for file in block.files:
        (folder / file.file_name).write_text(file.code)
    (folder / "snippet").write_text(block.code)
    command = ["sh", "-e", "snippet"] if block.language == "sh" else [sys.executable, "snippet"]
    with contextlib.ExitStack() as stack:
        variables = stack.enter_context(ray_cluster()) if machine == "ray" else {}
        variables["PATH"] = f"{folder / 'bin'}:{os.environ['PATH']}"
        values = stack.enter_context(environment(**MACHINES[machine], env=variables))
        # The block runs in another folder.
        values["PYTHONPATH"] = ":".join(map(os.path.abspath, values["PYTHONPATH"].split(":")))
        # Files, since a job that a failed block leaves in the background would hold a pipe open.
        out, err = (stack.enter_context(open(folder / name, "w")) for name in ("stdout", "stderr"))
        child = subprocess.Popen(
            command, cwd=folder, env=values, stdin=subprocess.DEVNULL, stdout=out, stderr=err, process_group=0
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(180)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    printed = [(folder / name).read_text(errors="replace") for name in ("stdout", "stderr")]
    done = subprocess.CompletedProcess(command, child.returncode, *printed)
    assert done.returncode == 0, describe(done)
    lines = iter(done.stdout.splitlines())
    for promised in block.promised_lines:
        assert promised in lines, f"It did not print {promised!r} in its turn. {describe(done)}"


@pytest.mark.parametrize(
    ("block", "machine"),
    [
        pytest.param(block, machine, id=f"{block}-{machine}", marks=MARKS.get(machine, []))
        for block in PROGRAMS
        for machine in block.machines
    ],
)
def test_a_block_runs_and_prints_what_it_says(block, machine, folder):
    run(block, machine, folder)


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [("python", "print(1 + 1)  # 3\n", "did not print"), ("sh", "false\ntrue\n", "status 1")],
)
def test_a_wrong_block_is_caught(language, code, complaint, folder):
    with pytest.raises(AssertionError, match=complaint):
        run(manual.Block("README.md", 0, language, code, ("cpu",), None), "cpu", folder)


def test_no_block_escapes_its_test():
    for page in manual.PAGES:
        own = [block for block in BLOCKS if block.page == page]
        fences = re.findall(r"^\s*(?:```|~~~)", manual.text(page), re.MULTILINE)
        assert len(fences) == 2 * len(own), f"{page} has a block that is indented or not closed."
    used = {file for block in BLOCKS if block.is_program for file in block.files}
    for block in BLOCKS:
        assert block.language not in ("", "py", "pycon", "bash", "shell", "console"), (
            f"Mark {block} as python or sh, or as text if it is no program."
        )
        assert set(block.machines) <= set(MACHINES), str(block)
        assert not block.file_name or block in used, f"Nothing runs the file at {block}."
        if block.tested_by:
            assert block.language == "sh", f"{block} is Python, and must run."
            assert (manual.ROOT / block.tested_by).exists(), str(block)
