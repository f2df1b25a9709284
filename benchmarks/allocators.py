"""The allocators that are compared, and how to compile the adapter of each."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

NATIVE = Path(__file__).parent / "native"


class BuildError(Exception):
    pass


def _package(name: str) -> Path:
    """A package's folder, without the seconds that importing it takes."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise BuildError(f"{name} is not installed")
    return Path(spec.submodule_search_locations[0])


def _toolkit() -> Path:
    nvcc = shutil.which("nvcc")
    for home in (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"):
        if home and Path(home, "include/cuda_runtime_api.h").exists():
            return Path(home)
    raise BuildError("no CUDA toolkit was found: set CUDA_HOME")


def _link(folder: Path, pattern: str) -> list[str]:
    library = min(folder.glob(pattern), default=None)
    if library is None:
        raise BuildError(f"there is no {pattern} in {folder}")
    return [str(library), f"-Wl,-rpath,{library.parent}"]


def _oakum_flags() -> list[str]:
    import oakum

    library = Path(oakum.get_library())
    return [f"-I{oakum.get_include()}", *_link(library.parent, library.name)]


def _pytorch_flags() -> list[str]:
    torch = _package("torch")
    libraries = [*_link(torch, "lib/libc10_cuda.so"), *_link(torch, "lib/libc10.so")]
    return [f"-I{torch}/include", f"-I{_toolkit()}/include", *libraries]


def _runtime_flags() -> list[str]:
    return [f"-I{_toolkit()}/include", *_link(_toolkit(), "lib*/libcudart.so*")]


def _rmm_flags() -> list[str]:
    rmm, logger = _package("librmm"), _package("rapids_logger")
    includes = [f"-I{rmm}/include", f"-I{rmm}/include/rapids", f"-I{logger}/include"]
    libraries = [*_link(rmm, "lib64/librmm.so"), *_link(logger, "lib64/librapids_logger.so")]
    # librmm cannot find its logger alone, so the adapter must depend on both.
    return [*includes, "-Wl,--no-as-needed", *libraries, *_runtime_flags()]


def _pytorch_settings(expandable: bool) -> dict[str, str]:
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    return dict.fromkeys(names, f"expandable_segments:{expandable}")


@dataclass(frozen=True)
class Allocator:
    label: str
    source: str | None = None  # None: it can be driven from Python only.
    flags: Callable[[], list[str]] = list
    define: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


ALLOCATORS = {
    "oakum": Allocator("Oakum", "oakum.cpp", _oakum_flags, "OPENED_STREAM=0"),
    "oakum-opened": Allocator("Oakum opened", "oakum.cpp", _oakum_flags, "OPENED_STREAM=1"),
    "pytorch": Allocator("PyTorch", "pytorch.cpp", _pytorch_flags, "EXPANDABLE=0", _pytorch_settings(False)),
    "pytorch-expandable": Allocator(
        "PyTorch expandable", "pytorch.cpp", _pytorch_flags, "EXPANDABLE=1", _pytorch_settings(True)
    ),
    "cupy": Allocator("CuPy"),
    "malloc-async": Allocator("cudaMallocAsync", "malloc_async.cpp", _runtime_flags),
    "rmm-pool": Allocator("RMM pool", "rmm.cpp", _rmm_flags, "ARENA=0"),
    "rmm-arena": Allocator("RMM arena", "rmm.cpp", _rmm_flags, "ARENA=1"),
}
OURS = ("oakum", "oakum-opened")


def build(name: str, folder: Path) -> None:
    """Compiles the adapter to ``folder/NAME.so``."""
    allocator = ALLOCATORS[name]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-pthread"]
    command += ["-Wl,--no-undefined"]  # A missing symbol should fail here, not in the middle of a run.
    command += [f"-D{allocator.define}"] if allocator.define else []
    command += [f"{NATIVE}/{allocator.source}", "-o", f"{folder}/{name}.so", *allocator.flags()]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line or "ld:" in line]
        raise BuildError("\n".join(errors[:5]) or result.stderr)
