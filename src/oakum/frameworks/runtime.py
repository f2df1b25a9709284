"""The CUDA runtime, which frameworks that link it dynamically have in common."""

import os

_LIBRARIES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")


def clear_pending_error() -> None:
    """Clears this thread's last CUDA error, which the next library to check would take for its own."""
    import ctypes

    for name in _LIBRARIES:
        try:
            runtime = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        except OSError:  # Nothing in this process uses it.
            continue
        runtime.cudaGetLastError()
