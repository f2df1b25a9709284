"""One small adapter for each framework. None imports its framework unless the user asks for its arrays."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from oakum.frameworks.adapter import Adapter, Usage
from oakum.frameworks.cupy import CUPY
from oakum.frameworks.jax import JAX
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.runtime import clear_pending_error
from oakum.frameworks.torch import TORCH

__all__ = [
    "GPU_ARRAYS",
    "HOST_ARRAYS",
    "Adapter",
    "Usage",
    "adapter_for",
    "clear_pending_error",
    "device_text",
    "follow",
    "relies_on_a_context",
    "started",
    "thread_modes",
]

HOST_ARRAYS: Adapter = NUMPY
GPU_ARRAYS: Adapter = CUPY

_ADAPTERS = (NUMPY, TORCH, CUPY, JAX)

#: CuPy gives a thread a context once, and its kernels fail there if the thread is later left with none.
#: Every guarded call asks, so this runs no Python.
relies_on_a_context = functools.partial(sys.modules.__contains__, CUPY.module_name)


def adapter_for(value: object) -> Adapter | None:
    """The adapter of the framework whose array this is."""
    for adapter in _ADAPTERS:
        if adapter.loaded() and adapter.owns(value):
            return adapter
    return None


def device_text(spec: object) -> str | None:
    """Text such as ``"cuda:1"``, if ``spec`` is a framework's device object."""
    texts = (adapter.device_text(spec) for adapter in _ADAPTERS if adapter.loaded())
    return next(filter(None, texts), None)


def follow(index: int) -> AbstractContextManager[object] | None:
    """A block that brings along a framework which has not noticed the thread's new CUDA device."""
    return TORCH.follow(index) if TORCH.loaded() else None


def thread_modes() -> list[Callable[[], AbstractContextManager[object]]]:
    """Each makes a block that gives another thread this one's modes, such as ``no_grad``."""
    return [modes for adapter in _ADAPTERS if adapter.loaded() and (modes := adapter.thread_modes())]


def started() -> list[Adapter]:
    """The frameworks that may have state in the contexts of this process."""
    return [adapter for adapter in _ADAPTERS if adapter.loaded() and adapter.started()]
