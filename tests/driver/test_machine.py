"""The simulated machine: its kinds of driver, its visible GPUs, and processes that share its cards."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys

import pytest

from support import driver, isolated, run_python
from support.driver import PAGE, get, refusal

MIB = 1 << 20

HOLDER = """
import socket, sys
from support import driver
driver.use()
driver.allocate(10 << 20)
pages = driver.create_pages(20 << 20, shareable=True)
driver.write(driver.map_pages(pages, 20 << 20), b"weights")
parent = socket.socket(fileno=0)
socket.send_fds(parent, [b"."], [driver.get("cuMemExportToShareableHandle", ..., pages, 1, 0)])
parent.recv(1)
"""


@contextlib.contextmanager
def holder():
    """Another process, with 10 MiB of its own and 20 MiB that it has exported. It is killed afterwards."""
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen([sys.executable, "-c", HOLDER], stdin=theirs) as process:
        theirs.close()
        try:
            yield process.pid, socket.recv_fds(ours, 1, 1)[1][0]
        finally:
            process.kill()


@isolated(memory="64MiB")
def test_a_killed_process_gives_back_all_but_what_it_exported():
    driver.use()
    with holder() as (_, descriptor):
        assert driver.free_memory() == 34 * MIB
        assert refusal("cuMemAlloc_v2", ..., 36 * MIB) == 2
    assert driver.free_memory() == 44 * MIB

    pages = get("cuMemImportFromShareableHandle", ..., descriptor, 1)
    os.close(descriptor)
    address = driver.map_pages(pages, 20 * MIB)
    driver.call("cuMemRelease", pages)
    assert (driver.read(address, 7), driver.free_memory()) == (b"weights", 44 * MIB)
    driver.call("cuMemUnmap", address, 20 * MIB)
    assert driver.free_memory() == 64 * MIB
    assert driver.read(driver.map_pages(driver.create_pages(20 * MIB, shareable=True), 20 * MIB), 7) == bytes(
        7
    )
    assert refusal("cuMemImportFromShareableHandle", ..., sys.stdout.fileno(), 1) == 1


@isolated(gpus=2, memory="64MiB")
def test_nvml_sees_every_process_and_starts_no_driver():
    import pynvml as nvml

    nvml.nvmlInit()
    first, second = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    with holder() as (pid, descriptor):
        users = nvml.nvmlDeviceGetComputeRunningProcesses(first)
        assert [(user.pid, user.usedGpuMemory) for user in users] == [(pid, 30 * MIB)]
        assert nvml.nvmlDeviceGetComputeRunningProcesses(second) == []
    memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(nvml.nvmlDeviceGetUUID(first)))
    assert (memory.used, memory.free, memory.total) == (20 * MIB, 44 * MIB, 64 * MIB)
    os.close(descriptor)
    assert nvml.nvmlDeviceGetMemoryInfo(first, nvml.nvmlMemory_v2).used == 0
    not_initialized = 3
    assert driver.refusal("cuDeviceGetCount", ...) == not_initialized


@isolated(memory="80GiB")
def test_a_large_card_costs_nothing_until_written():
    driver.use()
    blocks = [driver.allocate(40 << 30), driver.map_pages(driver.create_pages(40 << 30), 40 << 30)]
    for block in blocks:
        driver.write(block + (40 << 30) - 3, b"end")
        assert driver.read(block + (40 << 30) - 3, 3) == b"end"
    assert driver.free_memory() == 0
    with open("/proc/self/statm") as pages:
        assert int(pages.read().split()[1]) * resource.getpagesize() < 200 * MIB


@pytest.mark.parametrize(
    ("visible", "answer"),
    [("2,0", [2, 0]), ("1, 2", [1, 2]), ("0,7,1", [0]), ("GPU-a1,GPU-a0", [1, 0]), ("", 100), ("-1", 100)],
)
@isolated(gpus=3)
def test_cuda_visible_devices_picks_and_orders_the_gpus(visible, answer):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    found = refusal("cuInit", 0) or [
        get("cuDeviceGetAttribute", ..., 33, index) - 1 for index in range(get("cuDeviceGetCount", ...))
    ]
    assert found == answer


@isolated
def test_a_child_forked_before_the_start_can_use_the_driver():
    assert refusal("cuDeviceGetCount", ...) == 3
    if (child := os.fork()) == 0:
        os._exit(refusal("cuInit", 0))
    assert os.waitpid(child, 0)[1] == 0


@isolated(driver="old")
def test_the_old_driver_has_no_context_fence():
    assert get("cuDriverGetVersion", ...) == 12020
    assert get("cuGetProcAddress_v2", b"cuCtxRecordEvent", ..., 12020, 0, ...) == (0, 1)
    assert refusal("cuGetProcAddress_v2", b"cuCtxRecordEvent", ..., 12050, 0, ...) == 1


@isolated(driver="no-vmm")
def test_a_driver_without_virtual_memory_says_so_and_still_allocates():
    driver.use()
    assert get("cuDeviceGetAttribute", ..., 102, 0) == 0
    assert refusal("cuMemCreate", ..., PAGE, driver.page_properties(), 0) == 801
    assert refusal("cuMemAddressReserve", ..., PAGE, 0, 0, 0) == 801
    assert driver.allocate(PAGE)


@isolated(driver="broken")
def test_the_broken_driver_loads_and_fails_to_start():
    assert refusal("cuInit", 0) == 803
    assert refusal("cuDeviceGetCount", ...) == 3


@pytest.mark.parametrize(("name", "value"), [("GPUS", "17"), ("MEMORY", "4 apples"), ("DRIVER", "new")])
def test_a_bad_variable_is_named(name, value):
    variable = f"OAKUM_SIMULATOR_{name}"
    done = run_python("from support import driver; driver.use()", gpus=1, env={variable: value}, check=False)
    assert done.returncode == -signal.SIGABRT
    assert f"{variable} must" in done.stderr
    assert f'not "{value}"' in done.stderr


@isolated(driver=("oldest", "old"))
def test_of_two_old_drivers_the_older_counts_and_it_lacks_the_newest_functions():
    cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert (cuda.cuInit(0), cuda.cuDriverGetVersion(ctypes.byref(version)), version.value) == (0, 0, 12000)
    first_gpu = (ctypes.c_int * 2)(1, 0)
    assert cuda.cuMemGetDefaultMemPool(ctypes.byref(ctypes.c_void_p()), first_gpu, 1) == 801
