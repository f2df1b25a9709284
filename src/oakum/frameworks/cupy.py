"""CuPy: its arrays, its memory pool and its FFT plans."""

import contextlib
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from oakum._native import CPU, driver_started
from oakum.core.errors import Unavailable
from oakum.frameworks.adapter import Adapter, Usage


class CuPy(Adapter):
    name = "CuPy"
    module_name = "cupy"

    #: The allocator that ``cupy_hook`` has set, if any.
    hook: object = None

    def load(self) -> Any:
        try:
            return super().load()
        except ImportError as error:
            raise Unavailable(
                f"Arrays on a GPU need CuPy, which could not be imported ({error}). "
                "Run `oakum doctor` to see which package to install."
            ) from error

    def owns(self, value: object) -> bool:
        return isinstance(value, self.module.ndarray)

    def place_of(self, array: Any) -> int:
        return int(array.data.device_id)

    def move(self, array: Any, index: int) -> Any:
        return array.get(order="A") if index == CPU else self.module.asarray(array)

    def thread_modes(self) -> Callable[[], AbstractContextManager[object]] | None:
        stream = self.module.cuda.get_current_stream() if self.started() else None
        return (lambda: stream) if stream is not None and stream.ptr else None

    def device_text(self, spec: Any) -> str | None:
        return f"cuda:{spec.id}" if isinstance(spec, self.module.cuda.Device) else None

    def started(self) -> bool:
        # CuPy keeps no record of having started, and a wrong "no" lets a reset crash the process.
        # So the answer is whether it could have: a build that is too new for the driver cannot.
        runtime = self.module.cuda.runtime
        try:
            return driver_started() and bool(runtime.getDeviceCount())
        except runtime.CUDARuntimeError:
            return False

    def usage(self, index: int) -> Usage:
        pools = self._pools()
        return Usage(sum(pool.used_bytes() for pool in pools), sum(pool.free_bytes() for pool in pools))

    def idle_bytes(self, index: int) -> int:
        return sum(size for _, _, size in _fft_plans(index))

    def uses_pool(self) -> bool:
        return self.module.cuda.get_allocator() is self.hook

    def empty_cache(self, index: int) -> None:
        for cache, key, _ in list(_fft_plans(index)):
            with contextlib.suppress(KeyError):  # Its thread has just evicted it.
                del cache[key]
        for pool in self._pools():
            pool.free_all_blocks()

    def _pools(self) -> list[Any]:
        """The default pool, and the user's own if they have set one."""
        default = self.module.get_default_memory_pool()
        chosen = getattr(self.module.cuda.get_allocator(), "__self__", default)
        is_another = chosen is not default and isinstance(chosen, self.module.cuda.MemoryPool)
        return [default, chosen] if is_another else [default]


def _fft_plans(index: int) -> Iterator[tuple[Any, object, int]]:
    """``(cache, key, bytes)`` for each cached plan on the GPU. A plan's work area is as big as its input."""
    if "cupy.cuda.cufft" not in sys.modules:  # CuPy imports it for the first transform.
        return
    # Each thread has a cache of its own, and CuPy hands out only the caller's.
    for cache in _instances(sys.modules["cupy.fft._cache"].PlanCache):
        for key, node in list(cache):
            area = node.plan.work_area
            if node.gpus is None and area is not None and area.device_id == index:
                yield cache, key, node.memsize


def _instances(kind: type) -> list[Any]:
    # One call with no bytecode inside, so no other thread runs while the list of all objects exists.
    # A thread that is filling a tuple fails if anything else refers to it.
    objects, again = itertools.tee(itertools.chain.from_iterable(map(operator.call, [gc.get_objects])))
    return list(itertools.compress(objects, map(operator.is_, map(type, again), itertools.repeat(kind))))


CUPY = CuPy()
