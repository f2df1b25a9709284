"""What NVML knows of a GPU. It needs no context, and sees other processes. It is absent on some systems."""

import functools
import os
import time
from typing import Any, NamedTuple

from oakum import _native


class Process(NamedTuple):
    """Inside a container ``pid`` may be the host's number for it, and then matches nothing here."""

    pid: int
    size: int


def processes(uuid: str) -> list[Process]:
    """The processes that hold memory on the GPU, as far as NVML tells."""
    import pynvml

    try:
        with _native.Inquiry() as is_present:  # NVML blocks in a process that is away.
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(_card(uuid)) if is_present else []
    except pynvml.NVMLError:
        return []
    return [Process(entry.pid, entry.usedGpuMemory) for entry in listed if entry.usedGpuMemory]


def free_memory(uuid: str) -> int | None:
    if _native.is_away():
        return _free_from_outside(uuid, int(time.monotonic()))
    _native.load_front()  # NVML loads the driver, after which install() would come too late.
    return _native.free_on_card(uuid)


@functools.lru_cache(maxsize=64)
def _free_from_outside(uuid: str, second: int) -> int | None:
    """Each reading takes a process."""
    return _native.free_on_card(uuid)


def find_self(listed: list[Process], pid: int, at_least: int) -> Process | None:
    """Which of ``listed`` is the caller, who has a context and ``at_least`` bytes. None if it is unclear."""
    possible = [process for process in listed if process.size >= at_least]
    candidates = [process for process in possible if process.pid == pid] or possible
    return candidates[0] if len(candidates) == 1 else None


def _card(uuid: str) -> Any:
    import pynvml

    _start(os.getpid())
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)  # NVML's own order is not CUDA's.
    except pynvml.NVMLError_NotFound:  # CUDA gives bare bytes, which may be those of a MIG instance.
        return pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))


@functools.cache
def _start(pid: int) -> None:
    import pynvml

    _native.load_front()
    pynvml.nvmlInit()
