"""Maps a ``Share`` read-only and puts its object together again. Also parks it on the host, and wakes it."""

import io
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from oakum import _native
from oakum._native import CPU, Buffer, GpuRange, HostMapping
from oakum.core import memfd
from oakum.core.errors import OutOfMemory
from oakum.core.sizes import format_size
from oakum.frameworks.sharing import Span
from oakum.service import ledgers
from oakum.service.weights import effects, files
from oakum.service.weights.share import Share

# Setting up host pages takes longer than the copy itself, and threads share that work.
_COPY_THREADS = 4
_COPY_BYTES = 32 << 20


class Mapped:
    """A share in this process. Arrays keep alive what they lie in."""

    def __init__(self, share: Share, index: int) -> None:
        assert share.host is not None
        self.index, self.layout = index, share.layout
        self.has_host_copy = share.parked is not None
        self.host = HostMapping(share.host, 0, self.layout.host_size + self.layout.manifest_size, False)
        self.gpu: GpuRange | Buffer | None = None
        self._build = os.fstat(share.host).st_ino
        self._host_copy: HostMapping | None = None
        if share.chunks:
            self.gpu = GpuRange(index, self.layout.gpu_size)
            self._attach(self.gpu, share)
        elif self.layout.gpu_size:
            self.gpu = _native.allocate_at(self.layout.gpu_size, index, 0)
            _native.transfer(index, self.gpu.ptr, (copy := _map_host_copy(share)).ptr, copy.size, False)

    def map_again(self, memory: GpuRange, share: Share) -> bool:
        """At the addresses that it had. False if ``share`` has been built anew since."""
        if share.host is None or os.fstat(share.host).st_ino != self._build:
            return False
        if share.asleep:
            # Kept, since mapping the pages again would take as long as the copy.
            self._host_copy = self._host_copy or _map_host_copy(share)
            wake(share, self.index, self._host_copy)
        self._attach(memory, share)
        self.has_host_copy = share.parked is not None
        return True

    def _attach(self, memory: GpuRange, share: Share) -> None:
        for fd, (_, size) in zip(share.chunks, self.layout.chunks(), strict=True):
            memory.attach(fd, size)

    def unpickle(self, skipped: Callable[[], object] | None) -> object:
        """``skipped`` is the build, if another worker ran it."""
        host = memoryview(self.host)
        table, pickled, settings = pickle.loads(host[self.layout.host_size :])
        if skipped:
            settings.apply()
        spans = [self._span(host, *row) for row in table]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Span:
                return spans[number]

        try:
            value, variables = Unpickler(io.BytesIO(pickled)).load()
        finally:
            spans.clear()
        if skipped:
            effects.apply(settings, variables, skipped)
        return value

    def copy_to_host(self) -> Share:
        """A share that has only ``parked``."""
        assert self.gpu is not None
        fd, start = files.create(self.layout.gpu_size), self.gpu.ptr
        copy = Share(self.layout, parked=fd)
        try:
            _in_parallel(
                self.layout.gpu_size, lambda at, size: files.write(fd, at, self.index, start + at, size)
            )
            memfd.seal(fd)
        except BaseException:
            copy.close()
            raise
        return copy

    def _span(self, host: memoryview, place: int, offset: int, size: int, private: bool) -> Span:
        if place == CPU or private:
            return Span(place, size, private, host[offset : offset + size])
        return Span(place, size, address=self.gpu.ptr + offset if self.gpu and size else 0, owner=self.gpu)


def wake(share: Share, index: int, host_copy: HostMapping | None = None) -> None:
    """Gives a share that is asleep new chunks, with its parked contents."""
    if (room := _native.room(index)) < share.layout.gpu_size and ledgers.of_innermost_run():
        raise OutOfMemory(
            f"Shared weights of {format_size(share.layout.gpu_size)} cannot go back on cuda:{index}: "
            f"{format_size(room)} is left under the limit of `oakum run`.",
            device=f"cuda:{index}",
        )
    memory = GpuRange(index, share.layout.gpu_size)
    try:
        for _, size in share.layout.chunks():
            share.chunks.append(memory.grow(size))
        host_copy = host_copy or _map_host_copy(share)
        _native.transfer(index, memory.ptr, host_copy.ptr, share.layout.gpu_size, False)
    finally:
        memory.close()


def _map_host_copy(share: Share) -> HostMapping:
    assert share.parked is not None
    return HostMapping(share.parked, 0, share.layout.gpu_size, False)


def _in_parallel(total: int, copy: Callable[[int, int], None]) -> None:
    with ThreadPoolExecutor(_COPY_THREADS, "oakum-weights") as threads:
        list(threads.map(lambda at: copy(at, min(_COPY_BYTES, total - at)), range(0, total, _COPY_BYTES)))
