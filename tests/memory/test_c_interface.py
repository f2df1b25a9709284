"""Programs built against the installed ``oakum.h`` and ``liboakum.so``."""

import ctypes
import json
import os
import pathlib
import shutil
import subprocess

import pytest

import oakum
from support import isolated
from support.processes import environment

HERE = pathlib.Path(__file__).parent


def run(*command, **machine):
    with environment(**machine) as variables:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("machine", "place", "handle"),
    [
        ({}, "CPU", "needs a GPU"),
        ({"gpus": 1}, "GPU", "Borrowed"),
        pytest.param({"real": True}, "GPU", "cu", marks=pytest.mark.gpu),
    ],
)
def test_the_c_example_compiles_and_runs(tmp_path, machine, place, handle):
    program, library = tmp_path / "scratch", oakum.get_library()
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{oakum.get_include()}"]
    source = HERE.parents[1] / "examples" / "c" / "scratch.c"
    run("cc", *flags, source, library, f"-Wl,-rpath,{os.path.dirname(library)}", "-o", program)
    used, refusal, borrowed, released = run(program, **machine).splitlines()
    assert used == f"48 MiB in use on the {place}"
    assert "under a limit of 64.0 MiB" in refusal
    assert handle in borrowed
    assert int(released.split()[0]) >= 48


@isolated(gpus=2)
def test_c_and_python_share_one_pool_and_one_choice_of_device():
    library = ctypes.CDLL(oakum.get_library())
    block = (ctypes.c_uint64 * 3)()
    with oakum.gpu(1):
        address = oakum.allocate(4096).ptr
        assert library.oakum_allocate(block, ctypes.c_size_t(4096), None) == 0
    assert block[0] == address
    assert oakum.gpu(1).memory().used == 4096
    assert library.oakum_free(block) == 0
    assert oakum.gpu(1).memory().used == 0


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc to compile its kernels")
    program, folder = tmp_path_factory.mktemp("patterns") / "patterns", os.path.dirname(oakum.get_library())
    flags = ["-std=c++20", "-O1", "-arch=native", f"-I{oakum.get_include()}", f"-L{folder}", "-loakum"]
    run("nvcc", HERE / "patterns.cu", *flags, f"-Xlinker=-rpath={folder}", "-o", program, real=True)
    return program


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_million_operations_on_eight_streams_give_no_wrong_byte(patterns):
    assert json.loads(run(patterns, "40000", "careless", real=True))["wrong"] > 0
    result = json.loads(run(patterns, "1000000", real=True))
    print(result)
    assert (result["wrong"], result["held"]) == (0, 0)
    assert result["operations"] >= 1_000_000
    assert result["handovers"] > 100_000
    assert result["refusals"] > 0


@pytest.mark.gpu
def test_a_short_run_is_clean_under_compute_sanitizer(patterns):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    output = run("compute-sanitizer", "--error-exitcode=1", patterns, "5000", real=True)
    print(output)
    assert '"wrong": 0,' in output
    assert "ERROR SUMMARY: 0 errors" in output
