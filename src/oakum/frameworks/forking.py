"""What a service must know of frameworks, to import them once and then fork workers that use them."""

import os
import sys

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

#: Importing the package alone would leave seconds of importing to each of the first workers.
BULK = {"transformers": "transformers.modeling_utils"}

#: Without this, a module that calls ``torch.cuda.is_available()`` as it is imported starts the driver.
WHILE_PRELOADING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

#: Unless the user has set it. JAX would take most of the card, and leave none for a standby.
IN_WORKERS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

_chosen_fraction: str | None = None


def imported_modules() -> list[str]:
    """Submodules too, since some frameworks put off most of their importing until a model is built."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in PRELOADABLE]


def reseed() -> None:
    """Forked workers would otherwise all draw the same numbers."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def leave_room_to_grow(factor: float) -> None:
    """JAX sizes its allocator once, from the limit of that moment, and a standby's limit is raised later."""
    global _chosen_fraction
    fraction = os.environ.get("XLA_CLIENT_MEM_FRACTION", os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"))
    if fraction in (None, _chosen_fraction) and os.environ.items() >= IN_WORKERS.items():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = _chosen_fraction = str(factor)
