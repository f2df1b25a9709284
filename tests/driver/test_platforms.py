"""Each kind of driver and machine gets a working Oakum, or a message that names what it lacks."""

import contextlib
import ctypes
import logging
import os
import subprocess
import sys

import pytest

import oakum
from front.common import MIB, OUT_OF_MEMORY, foreign, has_mark, holders, marked, ok, take
from oakum.testing import hog, simulator
from support import driver, isolated, run_python

KINDS = ["old", "oldest", "no-vmm", "no-pools", "wsl", "mig", "integrated"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def on(kind, check, **machine):
    """Runs ``check(kind)`` in a new process, on that kind of simulated machine."""
    code = f"import runpy; runpy.run_path({__file__!r})[{check.__name__!r}]({kind!r})"
    run_python(code, gpus=1, driver=kind, **machine)


def check_in_process(kind):
    oakum.install(adopt=True, limit="200MiB")
    cuda, gpu = foreign(), oakum.gpu()

    @oakum.guard(fallback={"out_of_memory"})
    def work():
        return oakum.allocate(64 * MIB).device

    with hog(leave="16MiB"):
        assert work() == oakum.cpu()
    assert work() == gpu

    for _ in range(4):  # Each stream takes over the memory of the one before.
        oakum.allocate(150 * MIB, stream=driver.create_stream()).write(b"mark")
    assert take(cuda, "plain", 202 * MIB)[0] == OUT_OF_MEMORY
    assert take(cuda, "ordered", MIB)[0] == (801 if kind == "no-pools" else 0)
    with oakum.handle("cublas") as handle:
        assert handle

    address = marked(cuda, 8 * MIB, b"kept")
    slept = oakum.sleep()
    assert (slept.parked >= 8 * MIB, slept.left >= 8 * MIB) == (kind != "no-vmm", kind == "no-vmm")
    oakum.wake()
    assert has_mark(address, 8 * MIB, b"kept")

    with hog(leave="100MiB"):
        held = holders()
        assert ("Other libraries and processes" if kind == "wsl" else "Rest of this process") in held
        assert sum(held.values()) + gpu.memory().cached + gpu.memory().free == 256 * MIB

    if kind in ("oldest", "no-vmm", "wsl"):
        with pytest.raises(ValueError, match="spill must be 0 on cuda:0"):
            oakum.configure(spill="200MiB")
        with pytest.raises(oakum.OutOfMemory):
            oakum.allocate(198 * MIB)
    else:
        oakum.configure(spill="200MiB")
        buffer = oakum.allocate(220 * MIB)
        buffer.write(b"end", buffer.size - 3)
        assert (buffer.read(3, buffer.size - 3), gpu.memory().spilled > 0) == (b"end", True)

    from oakum.cli.doctor import examine

    (card,) = examine()["gpus"]
    assert card["free"] == (None if kind == "integrated" else gpu.memory().free)


@each_kind
def test_the_guard_the_pool_the_front_sleep_spill_and_the_reports_work_or_say_why_not(kind):
    on(kind, check_in_process)


def check_service(kind):
    def load(device):
        import cupy

        def build():
            buffer = oakum.allocate(3 * MIB)
            buffer.write(b"%8d" % os.getpid())
            memory = cupy.cuda.UnownedMemory(buffer.ptr, buffer.size, buffer, 0)
            return cupy.ndarray((buffer.size,), "u1", cupy.cuda.MemoryPointer(memory, 0))

        weights = oakum.shared_weights(build)
        return lambda: (int(driver.read(weights.data.ptr, 8)), os.getpid())

    logged = []
    logging.getLogger("oakum").addFilter(lambda record: logged.append(record.getMessage()))
    with oakum.Service(load, limit="100MiB", preload=["cupy"]) as service:
        builder, first = service()
        service.restart()
        still_builder, second = service()
    assert still_builder == builder == first != second
    assert any("each worker gets a copy" in line for line in logged) == (kind in ("no-vmm", "wsl")), logged


@pytest.mark.parametrize("kind", ["oldest,no-pools,mig,integrated", "no-vmm", "wsl"])
def test_weights_outlive_a_worker_whether_or_not_the_gpu_can_share_them(kind):
    on(kind, check_service, env={"OPENBLAS_NUM_THREADS": 1})


@pytest.mark.parametrize(
    "step", ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle"]
)
@isolated
def test_sharing_is_tried_rather_than_taken_on_trust(step):
    from oakum import _native

    for error, page in ((801, 0), (999, 0), (OUT_OF_MEMORY, driver.PAGE)):
        simulator.fail(step, error=error)
        assert _native.shareable_page(0) == page
    oakum.gpu().memory()
    descriptors = os.listdir("/proc/self/fd")
    assert _native.shareable_page(0) == driver.PAGE
    assert (oakum.gpu().memory().free, os.listdir("/proc/self/fd")) == (256 * MIB, descriptors)


@isolated(on=("simulator", "gpu"))
def test_a_full_driver_passes_the_trials_of_spilling_and_sharing():
    from oakum import _native

    oakum.configure(spill="64MiB")
    assert oakum.allocate(MIB).size == MIB
    assert _native.shareable_page(0) == driver.PAGE


@pytest.mark.parametrize(("code", "is_refused"), [(OUT_OF_MEMORY, False), (304, True), (999, True)])
@isolated
def test_spilling_is_refused_whatever_error_its_trial_meets_but_a_lack_of_memory(code, is_refused):
    oakum.allocate(MIB)
    simulator.fail("cuMemCreate", error=code)
    with pytest.raises(ValueError, match="spill must be 0") if is_refused else contextlib.nullcontext():
        oakum.configure(spill="64MiB")
    assert simulator.clear_failures() == 0


@isolated(driver="wsl")
def test_a_service_that_is_to_spill_where_it_cannot_fails_to_load():
    with (
        oakum.Service(lambda device: print, limit="32MiB", spill="64MiB") as service,
        pytest.raises(oakum.Unavailable, match="spill must be 0 on cuda:0"),
    ):
        service.wait_ready()


PROGRAM = "from support import driver; driver.use(); driver.allocate(8 << 20); driver.allocate(64 << 20)"


@pytest.mark.parametrize(
    ("option", "words"), [("--adopt", "cuMemAlloc_v2 returned 2"), ("--spill=1GiB", "spill must be 0")]
)
def test_oakum_run_holds_its_limit_on_the_poorest_machine_and_refuses_to_spill(option, words):
    command = ["-m", "oakum", "run", "--limit=32MiB", option, "--", sys.executable, "-c", PROGRAM]
    done = run_python(command, gpus=1, driver=KINDS[1:], check=False)
    assert words in done.stderr


def fake_driver(folder, *functions):
    """A ``libcuda.so.1`` whose functions all return 34, as those of the toolkit's stub do."""
    source = "".join(f"int {name}(void) {{ return 34; }}" for name in functions)
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": folder}


def test_a_driver_before_cuda_12_is_named_and_no_limit_is_pretended(tmp_path):
    env = fake_driver(tmp_path, "cuInit", "cuGetProcAddress")
    code = "import oakum; print(oakum.current()); oakum.install(limit='1GiB')"
    done = run_python(code, env=env, check=False)
    assert done.stdout == "cpu\n"
    assert "Unavailable: The NVIDIA driver is too old" in done.stderr
    code = "import oakum; oakum.Service(lambda device: print, limit='1GiB').wait_ready()"
    assert "driver is too old" in run_python(code, env=env, check=False).stderr.rpartition("Unavailable")[2]
    done = run_python(["-m", "oakum", "run", "--limit=1GiB", "--", "echo", "ran"], env=env, check=False)
    assert (done.returncode, done.stdout, "needs version 525" in done.stderr) == (125, "", True)


def test_the_toolkits_stub_is_not_taken_for_an_old_driver(tmp_path):
    env = fake_driver(tmp_path, "cuInit", "cuGetProcAddress_v2")
    done = run_python("import oakum; print(oakum.current())", env=env)
    assert done.stdout == "cpu\n"
    assert f'"{tmp_path}/libcuda.so.1" is the CUDA toolkit\'s stub' in done.stderr


@pytest.mark.parametrize("code", [214, 220, 999])
@isolated
def test_a_failure_of_the_hardware_is_a_lost_context(code):
    @oakum.guard(fallback={"context_lost"})
    def work():
        if oakum.current() == oakum.gpu():
            simulator.kill_context(error=code)
            raise RuntimeError("CUDA error: the hardware has failed")
        return "answered"

    assert work() == "answered"
    with pytest.raises(oakum.ContextLost, match=f"[(]{code}[)]"):
        oakum.allocate(MIB)


@isolated
def test_a_service_replaces_a_worker_whose_hardware_has_failed():
    def work(code=0):
        if code:
            simulator.kill_context(error=code)
        return os.getpid()

    with oakum.Service(lambda device: work) as service:
        for code in (214, 999):
            worker = service()
            with pytest.raises(oakum.ContextLost):
                service(code)
            assert service() != worker


@isolated
def test_a_gpu_that_cannot_even_tell_its_state_is_lost():
    from oakum import _native

    oakum.allocate(MIB)
    for function in ("cuDevicePrimaryCtxGetState", "cuMemGetInfo"):
        simulator.fail(function, error=999)
    assert "(999)" in _native.context_fault(0)


@isolated
def test_python_and_the_core_agree_on_which_errors_are_fatal():
    from oakum.core.classification_signs import FATAL_CODES

    def is_fatal_to_the_core(code):
        if not (child := os.fork()):
            oakum.allocate(MIB)
            simulator.fail("cuMemGetInfo", error=code)
            try:
                oakum.gpu().memory()
            except oakum.OakumError as error:
                os._exit("has faulted" in str(error))
            os._exit(2)
        return {0: False, 1: True}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]

    codes = {*range(200, 230), *range(700, 730), *range(800, 815), *range(900, 920), *FATAL_CODES}
    assert set(filter(is_fatal_to_the_core, codes)) == FATAL_CODES


@isolated
def test_one_unknown_error_does_not_condemn_a_context():
    from oakum import _native

    simulator.fail("cuMemCreate", error=999)
    with pytest.raises(oakum.OakumError, match="CUDA_ERROR_UNKNOWN"):
        oakum.allocate(MIB)
    assert _native.context_fault(0) is None
    assert oakum.allocate(MIB).size == MIB


@isolated
def test_a_gpu_that_another_process_has_to_itself_says_what_that_rules_out():
    oakum.empty_cache()
    simulator.fail("cuDevicePrimaryCtxRetain", error=46)
    with pytest.raises(oakum.OakumError, match="exclusive compute mode"):
        oakum.allocate(MIB)


@isolated(driver="old")
def test_a_library_that_is_newer_than_the_driver_is_named():
    simulator.fail("cublasCreate", error=1)
    with pytest.raises(oakum.Unavailable, match=r"libcublas\.so\.13 needs a driver for CUDA 13"):
        oakum.handle("cublas").__enter__()


MODES = [
    ("cublas", "libcublas.so.13", "cublas{}PointerMode_v2", 0, 1),
    ("cublas", "libcublas.so.13", "cublas{}MathMode", 0, 3),
    ("cublas", "libcublas.so.13", "cublas{}AtomicsMode", 0, 1),
    ("cublas", "libcublas.so.13", "cublas{}SmCountTarget", 0, 2),
    ("cusolver", "libcusolver.so.12", "cusolverDn{}DeterministicMode", 1, 2),
    ("cusparse", "libcusparse.so.12", "cusparse{}PointerMode", 0, 1),
]


@isolated(on=("simulator", "gpu"))
def test_no_borrower_inherits_the_modes_of_the_last():
    driver.use()
    for library, file, pattern, initial, other in MODES * 2:
        with oakum.handle(library) as address:
            handle, mode, calls = ctypes.c_void_p(address), ctypes.c_int(-1), ctypes.CDLL(file)
            assert calls[pattern.format("Get")](handle, ctypes.byref(mode)) == 0
            assert mode.value == initial, pattern
            assert calls[pattern.format("Set")](handle, other) == 0


@pytest.mark.parametrize("function", ["cuMemGetDefaultMemPool", "cuMemGetMemPool"])
@isolated(gpus=2)
def test_a_pool_that_was_found_by_its_location_counts_there(function):
    oakum.install()
    cuda = foreign(0)
    location = cuda.CUmemLocation()
    location.type, location.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 1
    oakum.configure(0, limit="2MiB")
    oakum.configure(1, limit="40MiB")
    pool = ok(getattr(cuda, function)(location, cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED))
    assert [cuda.cuMemAllocFromPoolAsync(30 * MIB, pool, 0)[0] for _ in range(2)] == [0, OUT_OF_MEMORY]


@isolated
def test_a_managed_pool_that_prefers_no_gpu_counts_on_its_streams():
    oakum.install(limit="40MiB")
    cuda = foreign()
    managed = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_MANAGED
    pool = ok(cuda.cuMemGetDefaultMemPool(cuda.CUmemLocation(), managed))
    assert [cuda.cuMemAllocFromPoolAsync(30 * MIB, pool, 0)[0] for _ in range(2)] == [0, OUT_OF_MEMORY]
