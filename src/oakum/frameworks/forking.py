"""What a service must know of frameworks, to import them once and then fork workers that use them."""

import os
from functools import partial
from pathlib import Path

from oakum.frameworks import onnxruntime
from oakum.frameworks.imports import when_imported
from oakum.frameworks.jax import JAX
from oakum.frameworks.switches import Switches

#: Importing these starts neither the driver nor a thread that a fork would miss.
PRELOADABLE = (
    "numpy",
    "scipy",
    "sklearn",
    "torch",
    "torchvision",
    "torchaudio",
    "timm",
    "transformers",
    "sentence_transformers",
    "diffusers",
    "accelerate",
    "cupy",
    "cupyx",
    "jax",
    "numba",
    "dlib",
)

#: These patch the frameworks, and must be imported before them.
PATCHERS = ("unsloth", "comet_ml", "gevent", "eventlet")

#: Without this, a module that calls ``torch.cuda.is_available()`` as it is imported starts the driver.
WHILE_PRELOADING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

#: Unless the user has set it. JAX would take most of the card, and leave none for a standby.
IN_WORKERS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# Most numerical libraries follow the first, and the others have a variable each.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "PJRT_NPROC",
    "ORT_INTRA_OP_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def thread_counts(workers: int) -> dict[str, str]:
    """The variables that make so many workers share the cores, less those that the user has set."""
    if workers == 1 or os.environ.get(_THREAD_COUNTS[0], "").strip():
        return {}
    share = max(1, min(physical_cores(), len(os.sched_getaffinity(0))) // workers)
    return {name: str(share) for name in _THREAD_COUNTS if name not in os.environ}


def physical_cores() -> int:
    """Of those that this process may run on. It is how many threads PyTorch starts unless it is told."""
    allowed = os.sched_getaffinity(0)
    try:
        return len(
            {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus_list").read_text() for cpu in allowed}
        )
    except OSError:  # A sandbox may not say.
        return len(allowed)


def leave_threads_to_the_service(switches: Switches) -> None:
    """Drops PyTorch's thread count if the user has not changed it."""
    if switches.get("torch", {}).get("threads") == physical_cores():
        del switches["torch"]["threads"]


def keep_to(index: int, *, is_one_of_many: bool) -> None:
    """Brings along the frameworks that do not follow the thread's device."""
    if index or is_one_of_many:
        when_imported(JAX.module_name, partial(JAX.keep_to, index))
    if index:
        when_imported("onnxruntime", partial(onnxruntime.prefer_gpu, index))
