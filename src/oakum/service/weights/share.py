"""One shared object, as it passes between processes."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple


class Layout(NamedTuple):
    #: The host file has so many bytes of arrays, then the manifest: the pickle, and where its pieces lie.
    host_size: int
    manifest_size: int
    gpu_size: int
    #: The size of each chunk of GPU memory but the last, or 0 on a GPU that cannot share memory.
    chunk_size: int

    def chunks(self) -> list[tuple[int, int]]:
        """The offset and size of each."""
        starts = range(0, self.gpu_size, self.chunk_size) if self.chunk_size else ()
        return [(start, min(self.chunk_size, self.gpu_size - start)) for start in starts]


@dataclass(eq=False)
class Share:
    """Owns its descriptors. The GPU's part is in ``chunks``, or in the memfd ``parked``, or in both."""

    layout: Layout
    host: int | None = None
    parked: int | None = None
    chunks: list[int] = field(default_factory=list)

    @property
    def asleep(self) -> bool:
        """Whether a worker must put it back on the GPU before any can use it."""
        return len(self.chunks) < len(self.layout.chunks())

    def descriptors(self) -> list[int]:
        return [fd for fd in (self.host, self.parked, *self.chunks) if fd is not None]

    def bytes_on(self, device: str) -> int:
        if device == "cpu":
            return self.layout.host_size
        return self.layout.gpu_size if self.chunks else 0

    def leave_gpu(self) -> None:
        while self.chunks:
            os.close(self.chunks.pop())

    def close(self) -> None:
        descriptors = self.descriptors()
        self.host, self.parked, self.chunks = None, None, []
        for fd in descriptors:
            os.close(fd)
