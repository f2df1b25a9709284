"""What the whole process tree holds, and whether that is flat."""

import contextlib
import ctypes
import os
import statistics
from pathlib import Path

import psutil

import oakum
from benchmarks.soak.machine import MIB, drop_caches, is_simulated
from oakum.devices import machine, nvml

IN_BYTES = ("gpu_memory", "pool_memory", "host_memory", "shared_memory")
FEWEST_CHECKPOINTS = 4

_M_MMAP_THRESHOLD, _SMALLEST_MAPPED = -3, 128 << 10


def tolerances():
    return {
        "gpu_memory": 0 if is_simulated() else 8 * MIB,
        "pool_memory": 0,
        "host_memory": 24 * MIB,
        "shared_memory": 96 * MIB,  # Idle message blocks, which are trimmed only after two seconds.
        "descriptors": 0,
        "threads": 4,  # A process has one more while it is holding back lines of its log.
        "processes": 0,
    }


class Gauges:
    def __init__(self):
        # Left alone, glibc raises this threshold and then keeps megabytes of freed memory for each thread.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(_SMALLEST_MAPPED)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or a template has more threads until its first fork.
        # By card, since NVML may know our processes by other pids, and lays shared weights on none of them.
        self._cards = [card.uuid for card in machine.describe().cards]
        self._free_at_first = self._free()

    def read(self):
        drop_caches()
        pools = [device.memory() for device in oakum.gpus()]
        reading = dict.fromkeys(tolerances(), 0)
        reading["gpu_memory"] = self._free_at_first - self._free()
        reading["pool_memory"] = sum(pool.used + pool.cached for pool in pools)
        shared, held, in_use = {}, [], set()
        for process in [psutil.Process(), *descendants()]:
            with contextlib.suppress(psutil.Error, OSError):  # It has just ended.
                # It comes and goes by the clock, and so does its supervisor's socket to it.
                if process.name() == "oakum-prefork":
                    reading["descriptors"] -= 1
                    continue
                reading["processes"] += 1
                memory = process.memory_info()
                reading["host_memory"] += memory.rss - memory.shared
                reading["descriptors"] += process.num_fds()
                reading["threads"] += process.num_threads()
                sizes, arenas = _memory_files(process.pid)
                shared |= sizes
                held += arenas
                if arenas and process.name() == "oakum-worker":
                    in_use.add(min(arenas))
        # A worker opens its one arena at its first large result. Only one that outlives it is a leak.
        reading["descriptors"] -= sum(arena in in_use for arena in held)
        return reading | {"shared_memory": sum(shared.values())}

    def _free(self):
        return sum(map(nvml.free_memory, self._cards))


def descendants():
    """The soak adopts orphans so that none escapes the count, and so it must reap them as init would."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if child.name() in ("oakum-worker", "oakum-template", "oakum-prefork", "oakum-probe"):
                os.waitpid(child.pid, os.WNOHANG)
    return psutil.Process().children(recursive=True)


def has_grown(before, reading):
    return any(reading[name] - before[name] > tolerance for name, tolerance in tolerances().items())


def after_warm_up(readings):
    return readings[max(1, len(readings) // 5) :]


def summarize(readings):
    """A gauge's growth is from the median of the first third after warm-up to that of the last third."""
    summary = {}
    for name, tolerance in tolerances().items():
        values = [reading[name] for reading in after_warm_up(readings)]
        third = max(1, len(values) // 3)
        first, last = statistics.median_low(values[:third]), statistics.median_low(values[-third:])
        summary[name] = {
            "first": first,
            "last": last,
            "peak": max(values),
            "tolerance": tolerance,
            "flat": last - first <= tolerance,
        }
    return summary


def _memory_files(pid):
    """The size of each by inode, and those of them that are arenas for results."""
    sizes, arenas = {}, set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:" in (name := os.readlink(path)):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
                if "memfd:oakum-results" in name:
                    arenas.add(status.st_ino)
    return sizes, arenas
