"""Unchanged programs leave a real GPU and come back, and share one that is too small for both."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

import oakum
from leaving.common import MIB, PROGRAMS, RUN, Program, filled, on_the_card
from service.common import kinds, quietly
from support import isolated
from support.conformance import expect, run_checks

STEPS = [sys.executable, PROGRAMS / "steps.py"]
QUIET = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1", "OAKUM_WAIT": "1s"}


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def each(programs, action):
    """Side by side, and with the failures of all."""
    from concurrent.futures import ThreadPoolExecutor

    def attempt(program):
        try:
            return action(program)
        except Exception as error:
            return repr(error)

    with ThreadPoolExecutor(len(programs)) as threads:
        return dict(zip(programs, threads.map(attempt, programs.values()), strict=True))


@needs("torch", "cupy", "jax", "numba")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.whole_card
@isolated(on="gpu", env=QUIET, timeout=200)
def test_they_give_the_same_results_survive_a_full_card_and_exit_without_room(tmp_path):
    subprocess.run(["nvcc", "-arch=native", PROGRAMS / "steps.cu", "-o", tmp_path / "steps"], check=True)
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    cases = {name: ([], [*STEPS, name], {}) for name in ("pytorch", "cupy", "jax", "numba")}
    cases["c++"] = [], [tmp_path / "steps"], {}
    cases["expandable"] = [], [*STEPS, "pytorch"], expandable
    cases["adopted"] = ["--adopt"], [*STEPS, "pytorch"], {}

    def check_all():
        with contextlib.ExitStack() as stack:
            plain, idle = {}, {}
            for name, (flags, command, variables) in cases.items():
                plain[name] = Program(stack, *command, env=os.environ | variables)
                idle[name] = Program(
                    stack, *RUN, "--idle=0.5", *flags, "--", *command, env=os.environ | variables
                )
            first = each(idle, Program.ask)
            wanted = [each(plain, Program.ask) for _ in range(3)]
            each(plain, Program.finish)
            assert all(isinstance(result, list) for result in wanted[0].values()), wanted[0]

            def expect_results(found, step):
                for name in cases:
                    expect((name, found[name]), (name, pytest.approx(wanted[step][name], rel=1e-5)))

            def await_leaving():
                expect(each(idle, lambda program: program.await_state("away")), dict.fromkeys(cases))
                expect([name for name in cases if idle[name].pid in on_the_card()], [])

            expect_results(first, 0)
            await_leaving()
            expect_results(each(idle, Program.ask), 1)
            await_leaving()
            with filled():
                for name, error in each(idle, Program.ask).items():
                    is_known = "out of memory" in str(error).lower().replace("_", " ")
                    expect((name, is_known or error), (name, True))
            expect_results(each(idle, Program.ask), 2)
            await_leaving()
            with filled():
                expect(each(idle, Program.finish), dict.fromkeys(cases, 0))

    run_checks({"check_all": check_all})


@needs("torch", "cupy")
@pytest.mark.whole_card
@isolated(on="gpu", timeout=200)
def test_pytorch_and_cupy_take_turns_in_a_room_that_fits_only_one():
    room = 4096 * MIB
    size = room * 7 // 10 - 600 * MIB  # A context takes the rest.
    with filled(leave=room):
        for prefix in ([], [*RUN, "--idle", "needed", "--"]):
            with contextlib.ExitStack() as stack:
                programs = [
                    Program(stack, *prefix, *STEPS, name, size) for name in ("large_pytorch", "large_cupy")
                ]
                results = [program.ask() for _ in range(3 if prefix else 1) for program in programs]
                assert [program.finish() for program in programs] == [0, 0]
            if prefix:
                assert results == [[1], [1], [2], [2], [3], [3]]
            else:
                assert results[0] == [1]
                assert "OutOfMemoryError" in results[1]


IN_A_KERNEL = """
import os, sys
from jupyter_client import KernelManager

os.chdir(sys.argv[1])  # The sockets' paths must be short.
manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
manager.start_kernel(stdout=sys.stderr)
try:
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(60)
    for cell in sys.stdin:
        reply = client.execute_interactive(cell, timeout=100, output_hook=lambda message: None)
        print(manager.provisioner.pid if reply["content"]["status"] == "ok" else 0, flush=True)
finally:
    manager.shutdown_kernel(now=True)
"""

CELLS = {
    "gpu": (
        "import torch; x = torch.arange(1 << 20).cuda(); torch.cuda.utilization()",
        "torch.cuda.utilization(); assert x.sum().item() == sum(range(1 << 20))",
    ),
    "simulator": (
        "from support import driver; driver.use(); x = driver.allocate(1 << 22); driver.write(x, b'kept')",
        "assert driver.read(x, 4) == b'kept'",
    ),
}


@needs("ipykernel")
@isolated(on=("simulator", "gpu"))
def test_a_jupyter_kernel_leaves_between_two_cells(tmp_path, machine):
    from support.driver import wait_until

    places = dict.fromkeys(("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
    with contextlib.ExitStack() as stack:
        command = [*RUN, "--idle", "300ms", "--", sys.executable, "-c", IN_A_KERNEL, tmp_path]
        notebook = Program(stack, *command, env=os.environ | places)
        notebook.pid = notebook.ask(CELLS[machine][0])
        notebook.await_state("away")
        wait_until(lambda: notebook.pid not in on_the_card())
        assert notebook.ask(CELLS[machine][1]) == notebook.pid
        assert notebook.finish() == 0


@needs("torch")
@pytest.mark.whole_card
@isolated(on="gpu", timeout=120)
def test_two_models_with_cuda_graphs_swap_only_their_weights_and_give_the_same_answers():
    def load(device):
        import torch

        def build():
            torch.manual_seed(0)
            return torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, False, str(device)) for _ in range(8)))

        model, given = oakum.shared_weights(build), torch.zeros(1, 8192, device=str(device))
        with torch.no_grad():
            model(given)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = model(given)

        def run(value):
            given.fill_(value), graph.replay()
            return os.getpid(), result.tolist()

        return run

    events = quietly()
    with filled(leave=4600 * MIB), oakum.Service(load, idle="needed") as one:
        expected = [one(value)[1] for value in range(4)]
        with oakum.Service(load, idle="needed") as other:
            pids = [each(0)[0] for each in (other, one)]
            events.clear()
            for value in range(1, 4):
                assert [each(value) for each in (other, one)] == [(pid, expected[value]) for pid in pids]
    assert expected[1] != expected[2]
    assert kinds(events).count(("sleep", "neighbour")) == 6
    assert ("leave", "neighbour") not in kinds(events)
