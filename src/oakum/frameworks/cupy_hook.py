"""Routes CuPy's allocations to a pool."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from oakum._native import Buffer
from oakum.core.errors import OutOfMemory, TooLarge
from oakum.core.sizes import format_size
from oakum.frameworks.cupy import CUPY
from oakum.frameworks.imports import when_imported

Allocate = Callable[[int, int, int], Buffer]
BeginCapture = Callable[[int, int, Callable[[], None]], None]


def route_cupy(allocate: Allocate, used: Callable[[int], int], release: Callable[[int], object]) -> None:
    """From now on, or from its import, CuPy gets its memory from ``allocate(size, index, stream)``.

    ``used(index)`` is what counts towards CuPy's own limit. ``release(index)`` gives back what CuPy's own
    pool has cached.
    """

    def attach(cupy: Any) -> None:
        if CUPY.hook is None:
            CUPY.hook = _allocator(cupy, allocate, used, release)
        cupy.cuda.set_allocator(CUPY.hook)

    when_imported(CUPY.module_name, attach)


def announce_captures(begin_capture: BeginCapture) -> None:
    """Has CuPy start its graph captures through ``begin_capture(index, stream, begin)``."""
    when_imported(CUPY.module_name, functools.partial(_announce_captures, begin_capture=begin_capture))


def _allocator(
    cupy: Any, allocate: Allocate, used: Callable[[int], int], release: Callable[[int], object]
) -> Callable[[int], Any]:
    # Every array passes through here, so each name is looked up once. The Buffer is the memory's owner,
    # and frees it without running any Python.
    get_device, get_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
    pointer, memory = cupy.cuda.MemoryPointer, cupy.cuda.UnownedMemory
    translate = _error_translator(cupy)
    former = getattr(cupy.cuda.get_allocator(), "__self__", None)
    own_pool = former if isinstance(former, cupy.cuda.MemoryPool) else cupy.get_default_memory_pool()
    get_limit = own_pool.get_limit  # CUPY_GPU_MEMORY_LIMIT, or what set_limit was given.

    def oakum_allocator(size: int) -> Any:
        index = get_device()
        if not size:
            return pointer(memory(0, 0, None, index), 0)
        if limit := get_limit():
            require_room(size, index, limit)
        try:
            buffer = allocate(size, index, get_stream(index).ptr)
        except TooLarge as error:
            raise translate(error) from None
        except OutOfMemory:
            buffer = allocate_after_tidying(size, index)
        return pointer(memory(buffer.ptr, size, buffer, index), 0)

    def require_room(size: int, index: int, limit: int) -> None:
        if used(index) + own_pool.used_bytes() + size > limit:
            gc.collect()
            if (held := used(index) + own_pool.used_bytes()) + size > limit:
                kind = TooLarge if size > limit else OutOfMemory
                text = (
                    f"Cannot allocate {format_size(size)} on cuda:{index}: {format_size(held)} is in use "
                    f"under CuPy's own limit of {format_size(limit)}. Free some memory, or raise that limit."
                )
                raise translate(kind(text, device=f"cuda:{index}"))

    def allocate_after_tidying(size: int, index: int) -> Buffer:
        gc.collect()  # CuPy's own pool collects before it gives up, and programs count on that.
        release(index)
        try:
            return allocate(size, index, get_stream(index).ptr)
        except OutOfMemory as error:
            raise translate(error) from None

    return oakum_allocator


def _error_translator(cupy: Any) -> Callable[[OutOfMemory], OutOfMemory]:
    """Makes errors that handlers written for CuPy catch too."""

    def also_cupys(base: type[OutOfMemory]) -> type[OutOfMemory]:
        members = {
            "__module__": base.__module__,
            "__init__": MemoryError.__init__,
            # It unpickles as Oakum's own class, so that the receiver needs no CuPy.
            "__reduce__": lambda self: (base, self.args, self.__dict__),
        }
        return type(base.__name__, (base, cupy.cuda.memory.OutOfMemoryError), members)

    too_large, out_of_memory = also_cupys(TooLarge), also_cupys(OutOfMemory)

    def translate(error: OutOfMemory) -> OutOfMemory:
        translated = (too_large if isinstance(error, TooLarge) else out_of_memory)(*error.args)
        translated.__dict__.update(error.__dict__)
        return translated

    return translate


def _announce_captures(cupy: Any, begin_capture: BeginCapture) -> None:
    """The pool must hear of a capture before it starts, since the pool's fence would invalidate it."""
    streams = next(kind for kind in cupy.cuda.Stream.__mro__ if "begin_capture" in vars(kind))
    original = streams.begin_capture
    if hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def begin(self: Any, *args: Any, **kwargs: Any) -> None:
        index = self.device_id if self.device_id >= 0 else cupy.cuda.runtime.getDevice()
        begin_capture(index, self.ptr, functools.partial(original, self, *args, **kwargs))

    streams.begin_capture = begin
