"""The environment that puts a process, and its children, on the simulated driver."""

import contextlib
import fcntl
import glob
import os
import shutil
from collections.abc import Iterable, Iterator

import oakum
from oakum.core import memfd
from oakum.core.errors import Unavailable
from oakum.core.sizes import format_size, parse_size

__all__ = ["simulated_environment"]

DRIVERS = {
    "old": "CUDA 12.2, no context fence or checkpoints",
    "oldest": "CUDA 12.0, no host pages either",
    "no-vmm": "no virtual memory management",
    "no-pools": "no stream-ordered memory",
    "wsl": "no host pages, no export, no sizes of processes",
    "mig": "MIG instances",
    "integrated": "half of the free memory is file cache, and NVML knows no memory",
    "broken": "fails to start",
}
MAX_GPUS = 16
MIN_MEMORY = 2 << 20
MAX_MEMORY = 1 << 40

# Each simulated machine has neighbours of its own.
_FOLDERS = "/dev/shm/oakum-simulator-"


def simulator_folder() -> str:
    """Where the simulated ``libcuda.so.1`` is. An editable install spreads the package over two folders."""
    for package in oakum.__path__:
        folder = os.path.join(package, "simulator")
        if os.path.exists(os.path.join(folder, "libcuda.so.1")):
            return folder
    raise Unavailable("This copy of Oakum was built without its simulated driver. Install it again with pip.")


@contextlib.contextmanager
def simulated_environment(
    gpus: int = 1, memory: int | str = "256MiB", driver: str | Iterable[str] = ()
) -> Iterator[dict[str, str]]:
    """The variables to add to a new process's environment, for ``gpus`` simulated cards of ``memory`` each.

    Processes that start the driver inside the block share those cards. ``driver`` holds any of ``DRIVERS``.
    """
    if isinstance(gpus, bool) or not isinstance(gpus, int) or not 0 <= gpus <= MAX_GPUS:
        raise ValueError(f"gpus must be a whole number from 0 to {MAX_GPUS}, not {gpus!r}.")
    size = parse_size("memory", memory)
    if not MIN_MEMORY <= size <= MAX_MEMORY:
        bounds = f"{format_size(MIN_MEMORY)} to {format_size(MAX_MEMORY)}"
        raise ValueError(f"memory must be from {bounds}, not {format_size(size)}.")
    flags = [flag.strip().lower() for flag in (driver.split(",") if isinstance(driver, str) else driver)]
    for flag in flags:
        if flag not in DRIVERS:
            raise ValueError(f"driver must be any of {', '.join(DRIVERS)}, not {flag!r}.")
    libraries = os.pathsep.join(filter(None, [simulator_folder(), os.environ.get("LD_LIBRARY_PATH")]))

    # The ledger has no name to clean up. Its descriptor is high, clear of those that shell scripts redirect.
    with open(memfd.create("oakum-simulator"), "rb") as file:
        ledger = fcntl.fcntl(file, fcntl.F_DUPFD, 100)
    neighbours = f"{_FOLDERS}{os.getuid()}-{os.getpid()}-{ledger}"
    _sweep_folders()
    try:
        yield {
            "OAKUM_NEIGHBOURS": neighbours,
            "LD_LIBRARY_PATH": libraries,
            "OAKUM_SIMULATOR_GPUS": str(gpus),
            "OAKUM_SIMULATOR_MEMORY": str(size),
            "OAKUM_SIMULATOR_DRIVER": ",".join(flags),
            "OAKUM_SIMULATOR_LEDGER": f"/proc/{os.getpid()}/fd/{ledger}",
        }
    finally:
        os.close(ledger)
        shutil.rmtree(neighbours, ignore_errors=True)


def _sweep_folders() -> None:
    """The launcher becomes its command, and so cannot clean up after it."""
    for folder in glob.glob(f"{_FOLDERS}{os.getuid()}-*-*"):
        _, pid, ledger = folder.rsplit("-", 2)
        if not os.path.exists(f"/proc/{pid}/fd/{ledger}"):
            shutil.rmtree(folder, ignore_errors=True)
