"""The driver under the soak, real or simulated, and the few calls on it that Oakum does not offer."""

import contextlib
import ctypes
import functools
import gc
import importlib.util

import oakum
from oakum.testing import simulator
from oakum.testing.driver import Gpu

KIB, MIB = 1 << 10, 1 << 20
ABSURD = 1 << 39
"""More bytes than any card has, so that running out takes nothing from the card's other users."""

_NON_BLOCKING = 1


@functools.cache
def is_simulated():
    try:
        simulator.calls()
    except oakum.Unavailable:
        return False
    return True


def has(module):
    return importlib.util.find_spec(module) is not None


def drop_caches():
    """Leaves only what this process could not give back."""
    gc.collect()
    oakum.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def new_stream(device):
    gpu = Gpu(device.index)
    stream = gpu.get("cuStreamCreate", _NON_BLOCKING)
    try:
        yield stream
    finally:
        gpu.call("cuStreamDestroy_v2", stream)


def queue_fill(buffer, byte, stream):
    Gpu(buffer.device.index).call("cuMemsetD8Async", buffer.ptr, byte, buffer.size, stream)


def read_at(device, address, size):
    data = ctypes.create_string_buffer(size)
    Gpu(device.index).call("cuMemcpyDtoH_v2", data, address, size)
    return data.raw
