"""Trouble on demand. The same calls go to the real driver and to the simulated one."""

import contextlib
import ctypes
import numbers
import sys
from collections.abc import Iterator
from typing import NoReturn

from oakum import _native
from oakum.core.errors import Unavailable
from oakum.core.sizes import parse_size
from oakum.testing.driver import OUT_OF_MEMORY, Gpu, current_gpu, status

PAGE = 2 << 20
MAX_STALL = 24 * 60 * 60

# The simulator runs no PTX. It knows these kernels by their names and parameters.
KERNELS = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry oakum_store(.param .u64 target, .param .u32 word)
{
    .reg .u64 %address;
    .reg .u32 %value;
    ld.param.u64 %address, [target];
    ld.param.u32 %value, [word];
    st.global.u32 [%address], %value;
    ret;
}

.visible .entry oakum_spin(.param .u64 nanoseconds)
{
    .reg .u64 %now, %deadline;
    .reg .pred %early;
    ld.param.u64 %deadline, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %deadline, %now;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %deadline;
    @%early bra AGAIN;
    ret;
}
"""


@contextlib.contextmanager
def hog(leave: int | str = 0) -> Iterator[None]:
    """Takes the current GPU's memory for a block, outside the pool, until only ``leave`` is free.

    It takes whole 2 MiB pages, so up to a page more stays free, and takes nothing if less is free already.
    Memory that a pool has cached is not free: call ``empty_cache()`` first to squeeze that too.
    """
    gpu = current_gpu("hog")
    gpu.call("cuInit", 0)
    spared = parse_size("leave", leave, gpu.get("cuDeviceTotalMem_v2", gpu.index))
    taken: list[int] = []
    with gpu.retained() as context:
        try:
            with gpu.entered(context):
                _take_memory(gpu, spared, taken)
            yield
        finally:
            # A context that faulted in the block refuses these calls, and that must not hide the fault.
            with gpu.entered(context):
                for address in taken:
                    status("cuMemFree_v2", address)


def _take_memory(gpu: Gpu, spared: int, taken: list[int]) -> None:
    total, address = ctypes.c_uint64(), ctypes.c_uint64()
    most = sys.maxsize
    while True:
        free = gpu.get("cuMemGetInfo_v2", ctypes.byref(total))
        pages = min((free - spared) // PAGE, most)
        if pages <= 0:
            return
        code = status("cuMemAlloc_v2", ctypes.byref(address), pages * PAGE)
        if code == OUT_OF_MEMORY:  # A real driver cannot hand out all that it calls free.
            most = pages // 2
        elif code:
            raise gpu.error("cuMemAlloc", code)
        else:
            taken.append(address.value)


def fault() -> NoReturn:
    """Kills the current GPU's context with a store to address 0, and raises ``ContextLost``.

    Nothing can repair the context, so call this in a process that you can throw away.
    """
    gpu = current_gpu("fault")
    with gpu.entered(gpu.retain()):  # Never released, so that the dead context stays for others to find.
        _run_kernel(gpu, b"oakum_store", 0, 1)
    raise Unavailable(f"{gpu} let a store to address 0 pass.", device=gpu)


def stall(seconds: float) -> None:
    """Occupies the current GPU's default stream with a kernel, and waits for it. Ctrl-C waits too."""
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= seconds <= MAX_STALL:
        raise ValueError(f"seconds must be a number from 0 to {MAX_STALL}, not {seconds!r}.")
    gpu = current_gpu("stall")
    with gpu.retained() as context, gpu.entered(context):
        _run_kernel(gpu, b"oakum_spin", round(float(seconds) * 1e9))


def _run_kernel(gpu: Gpu, name: bytes, *values: int) -> None:
    module = gpu.get("cuModuleLoadData", KERNELS)
    try:
        kernel = gpu.get("cuModuleGetFunction", module, name)
        cells = [ctypes.c_uint64(value) for value in values]
        parameters = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        gpu.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        gpu.call("cuStreamSynchronize", None)
    finally:
        status("cuModuleUnload", module)


def contexts() -> list[int]:
    """The indexes of the GPUs on which this process has a context, whoever made it. Starts nothing."""
    if not _native.driver_started():
        return []
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    Gpu(0).call("cuDeviceGetCount", ctypes.byref(count))
    found = []
    for index in range(count.value):
        Gpu(index).call("cuDevicePrimaryCtxGetState", index, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            found.append(index)
    return found
