"""Moves a model into shareable GPU memory without ever holding much more than one copy of it.

New memory is made only as fast as the framework gives the old back. That can lag far behind: one tensor may
be larger than the headroom, and a whole model may lie in one allocation that is freed only with its last
tensor. What has no room on the GPU yet waits on the host.
"""

import contextlib
import mmap

from oakum import _native
from oakum._native import CPU, GpuRange, copy_bytes
from oakum.core.errors import OutOfMemory
from oakum.memory import caches
from oakum.service.weights.share import Share

#: Each chunk costs a descriptor in the supervisor, and processes are often allowed only 1,024.
CHUNK = 256 << 20
#: How far the new memory may run ahead of the old that has been given back.
HEADROOM = 448 << 20

_MAP_NORESERVE = 0x4000  # The mmap module names it from Python 3.13.


class Mover:
    """Call ``add`` in order of offset, drop each source afterwards, and then ``finish``. Always ``close``."""

    def __init__(self, index: int, share: Share) -> None:
        self._index, self._share = index, share
        self._chunks = share.layout.chunks()
        self._range = GpuRange(index, share.layout.gpu_size)
        self._stage: mmap.mmap | None = None  # Sparse, and laid out as the range is.
        self._staged = range(0)
        self._held_at_first = self._tidy()
        self._allowed = HEADROOM
        self._dropped = 0

    def add(self, offset: int, address: int, size: int) -> None:
        self._grow_towards(offset + size)
        self._unstage()
        direct = max(0, min(size, self._range.mapped - offset))
        copy_bytes(self._index, self._range.ptr + offset, self._index, address, direct)
        if direct < size:
            start = offset + direct
            copy_bytes(CPU, self._stage_address() + start, self._index, address + direct, size - direct)
            self._staged = range(self._staged.start if self._staged else start, offset + size)
        self._dropped += size

    def finish(self) -> None:
        self._tidy()
        while self._range.mapped < self._share.layout.gpu_size:
            self._grow(asks=True)
            self._unstage()

    def close(self) -> None:
        self._range.close()
        if self._stage is not None:
            self._stage.close()

    def _tidy(self) -> int:
        """Empties the caches, and returns what the frameworks and the pool still hold."""
        caches.empty_cache(self._index)
        with caches.visiting(self._index) as started:
            held = sum(sum(framework.usage(self._index)) for framework in started)
        return held + sum(_native.pool_memory(self._index)[:2])

    def _grow_towards(self, end: int) -> None:
        if end <= self._range.mapped:
            return
        if self._dropped >= CHUNK // 16:  # Tidying is too slow to do for each of many small arrays.
            self._dropped = 0
            self._allowed = HEADROOM + self._held_at_first - self._tidy()
        try:
            while self._range.mapped < end and sum(self._chunks[len(self._share.chunks)]) <= self._allowed:
                self._grow(asks=False)  # No neighbour need leave for a second copy.
        except OutOfMemory:
            self._allowed = 0  # The card is nearly full. There will be room when more of the old has gone.

    def _grow(self, *, asks: bool) -> None:
        _, size = self._chunks[len(self._share.chunks)]
        self._share.chunks.append(self._range.grow(size, asks))

    def _stage_address(self) -> int:
        if self._stage is None:
            self._stage = mmap.mmap(-1, self._share.layout.gpu_size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
                self._stage.madvise(mmap.MADV_HUGEPAGE)
        return _native.address_of(self._stage)

    def _unstage(self) -> None:
        start, end = self._staged.start, min(self._staged.stop, self._range.mapped)
        if self._stage is None or start >= end:
            return
        copy_bytes(self._index, self._range.ptr + start, CPU, self._stage_address() + start, end - start)
        self._staged = range(end, self._staged.stop)
        self._stage.madvise(mmap.MADV_DONTNEED, 0, end - end % mmap.PAGESIZE)
