"""The memory that the pool and the frameworks hold on a device, and giving back what is idle.

Nothing here starts the driver or makes a context.
"""

import contextlib
from collections.abc import Iterator

from oakum import _native, frameworks
from oakum.frameworks import Adapter
from oakum.memory import counted


def is_running(index: int) -> bool:
    """Whether this is a GPU with a healthy context."""
    return index in _native.active_gpus() and _native.context_fault(index) is None


@contextlib.contextmanager
def visiting(index: int) -> Iterator[list[Adapter]]:
    """Makes a running GPU the thread's CUDA device for a block, and gives the frameworks that may use it.

    Libraries act on the thread's device, and would make a context on GPU 0 if the thread had none.
    The block does not count as work, and gives no frameworks while the process is away.
    """
    with _native.Inquiry() as is_present:
        if not (is_present and is_running(index)):
            yield []
            return
        binding = _native.bind_thread(index)
        try:
            yield frameworks.started()
        finally:
            _native.restore_thread(binding, frameworks.relies_on_a_context())


def empty_cache(index: int) -> int:
    """Gives back to the driver what the frameworks and the pool are not using, and returns the bytes."""
    released = 0
    # The frameworks go first, since what they let go of may be the pool's.
    with visiting(index) as started:
        for framework in started:
            before = sum(framework.usage(index)) - counted.adopted(index)
            framework.empty_cache(index)
            after = sum(framework.usage(index)) - counted.adopted(index)
            released += max(0, before - after)  # Other threads may be allocating.
    return released + _native.empty_cache(index)


def live_bytes(index: int) -> int:
    """Bytes in use from the pool, from the frameworks' own allocators, and by libraries that are counted."""
    held = counted.by_library(index)
    with visiting(index) as started:
        for framework in started:
            usage = framework.usage(index)
            held[framework.name] = max(usage.live, held[framework.name] - usage.cached)
    return max(0, _native.pool_memory(index)[0] - counted.adopted(index)) + held.total()


def footprint(index: int) -> int:
    """About the most that this process has needed: what the caches hold, and other libraries' peaks."""
    peaks = counted.peaks(index)
    with visiting(index) as started:
        held = counted.held_by_libraries(index, started)
    for framework in started:
        del peaks[framework.name]
    return sum(_native.pool_memory(index)[:2]) - counted.adopted(index) + (held | peaks).total()


def held_bytes(index: int) -> int:
    """Bytes of a GPU that are neither free nor in a known cache, whichever library or process has them."""
    if not is_running(index):
        return 0
    with visiting(index) as started:
        cached = _native.pool_memory(index)[1] + sum(framework.usage(index).cached for framework in started)
    free, total = _native.device_memory(index)
    return max(0, total - free - cached)
