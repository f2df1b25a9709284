"""What a service must know of frameworks, to import them once and then fork workers that use them."""

import sys
from types import ModuleType

from oakum.frameworks.imports import when_imported

#: Importing these starts neither the driver nor a thread that a fork would miss.
PRELOADABLE = (
    "numpy",
    "scipy",
    "torch",
    "torchvision",
    "torchaudio",
    "timm",
    "transformers",
    "diffusers",
    "accelerate",
    "cupy",
    "cupyx",
    "jax",
    "numba",
    "dlib",
)

#: Without this, a module that calls ``torch.cuda.is_available()`` as it is imported starts the driver.
WHILE_PRELOADING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

#: Unless the user has set it. JAX would take most of the card, and leave none for a standby.
IN_WORKERS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def imported_modules() -> list[str]:
    """Submodules too, since some frameworks put off most of their importing until a model is built."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in PRELOADABLE]


def reseed() -> None:
    """Forked workers would otherwise all draw the same numbers."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def cap_own_allocators(index: int, fraction: float) -> None:
    """Holds the frameworks that do not allocate from Oakum's pool to a fraction of the GPU."""

    def cap(torch: ModuleType) -> None:
        if torch.backends.cuda.is_built():
            torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0), index)

    when_imported("torch", cap)
