"""Unchanged programs on a real GPU, judged by NVML's count for each process."""

import contextlib
import importlib.util
import json
import os
import pathlib
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import oakum
from oakum import _native
from oakum.cli.launching import first_environment
from oakum.core.sizes import format_size
from oakum.devices import machine, nvml
from oakum.frameworks.libraries import library_name
from recovery.common import MIB, raises, record_events
from support import isolated

GIB = 1 << 30
LIMIT = 2 * GIB
PROGRAMS = pathlib.Path(__file__).parent / "programs"
RUN = [sys.executable, "-m", "oakum", "run"]


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


NEEDS_DLIB = needs("dlib", "face_recognition_models", "skimage")
NEEDS_NVCC = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
TORCH = ({"PyTorch"}, "OutOfMemoryError")
JAX = ({"JAX"}, "RESOURCE_EXHAUSTED")
JAX_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE")

# Its command, its variables, the names that its memory may go under, and its error.
CASES = {
    "pytorch": ("with_pytorch.py train replay", {}, *TORCH),
    "pytorch-compiled": ("with_pytorch.py compiled", {}, *TORCH),
    "pytorch-expandable": (
        "with_pytorch.py train replay",
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        *TORCH,
    ),
    "pytorch-async": (
        "with_pytorch.py train",
        {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
        *TORCH,
    ),
    "cupy": ("with_cupy.py", {}, {"CuPy"}, "OutOfMemoryError"),
    "numba": ("with_numba.py", {}, {"Numba", "cuda-bindings", "ctypes"}, "CUDA_ERROR_OUT_OF_MEMORY"),
    "jax": ("with_jax.py", {}, *JAX),
    "jax-preallocating": ("with_jax.py", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, *JAX),
    "dlib": ("with_dlib.py 400", {}, {"dlib"}, "code: 2, reason: out of memory"),
    "c++": ("plain.cu", {}, {"plain"}, "cudaErrorMemoryAllocation"),
}
# With no limit these settings take the card from the other tests, so the run to compare with does without.
# For cudnn.benchmark, PyTorch's stream-ordered allocator finds out what is free by allocating all of it.
GREEDY = ("jax-preallocating", "pytorch-async")
MARKS = {"pytorch": needs("torch"), "dlib": NEEDS_DLIB, "c++": NEEDS_NVCC}
MARKS |= {name: needs(name) for name in ("cupy", "numba", "jax")}


def on_the_card(pid):
    return sum(each.size for each in nvml.processes(machine.describe().cards[0].uuid) if each.pid == pid)


class Program:
    """One of ``programs``. ``oakum run`` becomes its command, so the pid is the program's."""

    def __init__(self, stack, command, variables, folder):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
        quiet = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"),
            "OMP_NUM_THREADS": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(
            subprocess.Popen(command, env=inherited | quiet | variables, **pipes)
        )
        stack.callback(self.process.kill)

    def go_on(self):
        print(file=self.process.stdin, flush=True)

    def reading(self):
        """Waits for its next pause."""
        line = next((line for line in self.process.stdout if line.startswith("{")), None)
        assert line, f"{self.process.args} ended with status {self.process.wait()}"
        figures = json.loads(line) | {"nvml": on_the_card(self.process.pid), "counted": 0}
        figures["libraries"] = Counter()
        if ledger := first_environment(str(self.process.pid)).get("OAKUM_RUNS", "").partition("=")[2]:
            for _, holder, _, size, peak in _native.read_ledger(ledger):
                if holder == "":
                    figures |= {"counted": size, "peak": peak}
                elif holder != "oakum":
                    figures["libraries"][library_name(holder)] += size
        return figures

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(30)


def command_for(program, folder):
    name, *arguments = program.split()
    if name.endswith(".py"):
        return [sys.executable, PROGRAMS / name, *arguments]
    subprocess.run(["nvcc", "-arch=native", PROGRAMS / name, "-o", folder / "plain"], check=True)
    return [folder / "plain"]


@pytest.mark.parametrize("case", [pytest.param(name, marks=MARKS[name.split("-")[0]]) for name in CASES])
@isolated(on="gpu", timeout=150)
def test_an_unchanged_program_gives_the_same_results_and_keeps_to_the_limit(case, tmp_path):
    compare(case, *CASES[case], tmp_path)


@isolated(on=("simulator", "gpu"), memory="8GiB")
def test_a_program_on_the_bare_driver_does_too(tmp_path):
    compare("driver", "with_ctypes.py", {}, {"ctypes"}, "cuMemAlloc_v2 returned 2", tmp_path)


def compare(case, program, variables, names, error, tmp_path):
    command = command_for(program, tmp_path)
    with contextlib.ExitStack() as stack:
        alone = Program(stack, command, {} if case in GREEDY else variables, tmp_path / "alone")
        limited = {
            mode: Program(stack, [*RUN, "--limit=2GiB", *flags, "--", *command], variables, tmp_path / mode)
            for mode, flags in {"count": [], "adopt": ["--adopt"]}.items()
        }
        expected = alone.reading()
        print("alone", expected, flush=True)
        assert alone.finish() == 0
        readings = {mode: [] for mode in limited}
        for _ in range(3):
            for mode, each in limited.items():
                readings[mode].append(each.reading())
                print(mode, readings[mode][-1], flush=True)
                each.go_on()
        assert [each.finish() for each in limited.values()] == [0, 0]

    for mode, (warm, full, released) in readings.items():
        assert full["nvml"], "NVML does not know the program by its pid."
        # What the driver sees and Oakum does not, while the program holds little: its context and kernels.
        context = max(each["nvml"] - each["counted"] for each in (warm, released))
        share = full["counted"] / (full["nvml"] - context)
        print(f"{mode}: {format_size(full['nvml'])}, context {format_size(context)}; {share:.1%} counted")
        assert warm["results"] == pytest.approx(expected["results"], rel=1e-4), mode
        assert error in full["error"], mode
        assert LIMIT // 2 <= full["peak"] <= LIMIT, mode
        assert context <= expected["nvml"] + 256 * MIB, mode
        assert full["nvml"] <= LIMIT + context + 8 * MIB, mode
        assert share >= 0.95, mode
        assert sum(full["libraries"][name] for name in names) >= max(full["held"], LIMIT // 8), mode


@pytest.mark.whole_card  # With no limit, cuDNN tries out workspaces of any size.
@NEEDS_DLIB
@isolated(on="gpu", timeout=150)
def test_dlib_in_1_gib_spills_and_finds_the_same_faces_in_a_large_photo(tmp_path):
    command = command_for("with_dlib.py 4096", tmp_path)
    with contextlib.ExitStack() as stack:
        whole = Program(stack, command, {}, tmp_path)
        small = Program(stack, [*RUN, "--limit=1GiB", "--spill=24GiB", "--", *command], {}, tmp_path)
        expected = whole.reading()
        print("whole card", expected, flush=True)
        assert whole.finish() == 0
        spilled = small.reading()
        print("spilled", spilled)
        assert small.finish() == 0
    assert spilled["results"] == expected["results"]
    assert spilled["peak"] <= GIB
    assert spilled["nvml"] <= GIB + expected["nvml"]


@needs("torch")
@isolated(on="gpu", timeout=90)
def test_a_sleeping_model_leaves_only_its_context_and_its_graph_replays_after_waking():
    oakum.install(adopt=True)
    import torch

    def build(layers):
        return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(layers)))

    torch.set_grad_enabled(False)
    rows = torch.randn(8, 4096, device="cuda")
    build(1)(rows)  # Kernels and streams are part of a context.
    torch.cuda.Stream()
    oakum.empty_cache()
    context = on_the_card(os.getpid())

    model, graph = build(16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(rows)
        with raises(oakum.InUse, "captur"):
            oakum.sleep()
    graph.replay()
    expected, awake = result.cpu(), on_the_card(os.getpid())
    result.zero_()

    parked = oakum.sleep()
    asleep = on_the_card(os.getpid())
    print(parked, oakum.report(), {"context": context, "awake": awake, "asleep": asleep}, sep="\n")
    assert parked.parked >= GIB
    assert awake >= context + GIB * 0.95
    assert asleep <= context + 128 * MIB
    assert oakum.wake() == parked.parked
    graph.replay()
    assert expected.abs().sum() > 0
    assert torch.equal(result.cpu(), expected)

    oakum.sleep()
    assert oakum.guard(lambda: torch.allclose(model(rows).cpu(), expected, atol=1e-5))()


@needs("torch", "cupy")
@pytest.mark.parametrize("adopt", [False, True])
@isolated(on="gpu", timeout=90)
def test_pytorch_and_cupy_share_one_limit_and_the_report_names_the_holder(adopt):
    oakum.install(limit="1GiB", adopt=adopt, pool="paged")
    import cupy
    import torch

    events = record_events()
    tensor = torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[1] == GIB
    with raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(600 * MIB, cupy.uint8)
    print(report := oakum.report())
    holders = report.as_dict()["cuda:0"]["holders"]
    assert holders["PyTorch"]["live"] == 600 * MIB
    assert holders["Oakum's pool"]["live"] == 0

    del tensor  # It stays in PyTorch's cache, which the guard empties.
    array = oakum.guard(lambda: cupy.empty(600 * MIB, cupy.uint8))()
    assert [event.kind for event in events] == ["retry"]
    with raises(torch.OutOfMemoryError):
        torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
    del array  # It stays in the pool's cache, which goes without being asked.
    assert torch.ones(600 * MIB, dtype=torch.uint8, device="cuda")[-1].item() == 1


@needs("jax")
@isolated(on="gpu", timeout=150, env=dict.fromkeys(JAX_VARIABLES))
def test_a_jax_standby_gets_a_workers_share_of_a_services_limit_when_it_takes_over():
    def load(device):
        import jax.numpy as jnp

        def work(mebibytes):
            if not mebibytes:
                os._exit(1)
            return jnp.ones((mebibytes, MIB), jnp.uint8).block_until_ready().device.platform

        return work

    with oakum.Service(load, standby=1, limit="2GiB", warmup=(64,), retry=False) as service:
        service.wait_ready(90)
        with raises(oakum.WorkerDied):
            service(0)
        assert service(1024) == "gpu"
        with raises(oakum.OutOfMemory):
            service(2100)


@pytest.mark.parametrize("when", ["in time", "late"])
@isolated(on="gpu")
def test_expandable_segments_survive_a_raised_limit(when):
    if when == "in time":
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    oakum.install(limit="512MiB")
    import torch

    torch.ones(1 << 22, device="cuda")
    oakum.configure(limit="4GiB")
    if when == "in time":
        assert torch.ones(1 << 29, device="cuda")[-1].item() == 1
    else:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1 << 29, device="cuda")


@isolated(on="gpu", env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
def test_a_standby_with_expandable_segments_grows_once_it_has_taken_over():
    def load(device):
        import torch

        return lambda size: torch.ones(size, device="cuda")[-1].item() if size else os.abort()

    with oakum.Service(load, standby=1, limit="4GiB", warmup=(1,)) as service:
        assert list(service.wait_ready().map([0, 1 << 29], return_exceptions=True))[1] == 1
