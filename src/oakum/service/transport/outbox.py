"""The sender's side: packs values, and keeps blocks for reuse."""

import os
import time
import weakref
from collections import defaultdict, deque

from oakum._native import CPU, HostMapping, address_of, copy_bytes
from oakum.core import memfd
from oakum.core.locks import new_lock
from oakum.service.protocol import Block, Parcel
from oakum.service.transport.blocks import ALIGNMENT, INLINE, KEPT_SECONDS, STRETCH, naming_limits
from oakum.service.transport.channel import File
from oakum.service.transport.definitions import FrozenClasses
from oakum.service.transport.pickling import Pickler, require_fit

#: The most memory that waits in idle blocks.
IDLE_BYTES = 256 << 20

_SMALLEST_BLOCK = 64 << 10
# Clearing a pickler takes time in proportion to the most objects it has seen, and each takes a byte or more.
_REUSE_PICKLER_BELOW = 1024


class _Space:
    """Its capacity is a power of two, but only the pages that have been written take memory."""

    def __init__(self, file: File, offset: int, capacity: int) -> None:
        self.offset, self.capacity = offset, capacity
        self.mapping = HostMapping(file.fd, offset, capacity, True)
        self.resident = 0
        self.used_at = 0.0
        self.holder: weakref.ref[object] | None = None


class Outbox:
    """Safe from any thread. A block stays as it is until it is released."""

    def __init__(self, *, replies: bool = False) -> None:
        self.file: File | None = None
        """The arena, from when it is first needed."""
        self.lent_bytes = 0
        self._arena = int.from_bytes(os.urandom(7))
        self._replies = replies
        self._picklers: list[Pickler] = []
        self._classes = FrozenClasses()
        self._lock = new_lock()
        self._end = 0
        self._lent: dict[int, _Space] = {}
        self._released: deque[int] = deque()
        self._idle: list[_Space] = []  # The most recently used is last.
        self._erased: defaultdict[int, list[int]] = defaultdict(list)  # Offsets, by capacity.

    def pack(self, value: object, limit: int, what: str, holder: object = None) -> Parcel:
        """A snapshot of ``value``. ``what`` starts the message of a ``TypeError`` or ``TooLarge``.

        Its block is also released when ``holder`` has gone, since Ctrl-C may lose the parcel.
        """
        try:
            pickler = self._picklers.pop()
        except IndexError:
            pickler = Pickler(self._replies, self._classes)
        parcel: Parcel
        try:
            pickler.run(value, limit, what)
            pieces = pickler.pieces
            size = len(pieces[0])
            if len(pieces) > 1 or pickler.stretches or size > INLINE or size > limit:
                parcel, size = self._fill_block(pickler, limit, what, holder), sum(map(len, pieces))
                pickler.stretches.clear()
            else:
                parcel = pieces[0]
        except BaseException:
            pickler.forget()
            raise
        pickler.reset()
        if size < _REUSE_PICKLER_BELOW:
            self._picklers.append(pickler)
        return parcel

    def release(self, block: Block) -> None:
        """Says, once, that nothing will read it again. It takes no lock, so a finalizer may call it."""
        if block.arena == self._arena:
            self._released.append(block.offset)

    def trim(self, seconds: float = KEPT_SECONDS) -> None:
        """Gives back the memory of blocks that have been idle for so long."""
        if (self._lent or self._idle) and self._lock.acquire(blocking=False):
            try:
                self._released += [at for at, each in self._lent.items() if each.holder and not each.holder()]
                self._collect(seconds)
            finally:
                self._lock.release()

    def _fill_block(self, pickler: Pickler, limit: int, what: str, holder: object) -> Block:
        starts, end = [], 0
        for stretch in pickler.stretches:
            starts.append(end)
            end += stretch.size + -stretch.size % ALIGNMENT
        table = b"".join(
            STRETCH.pack(start, stretch.size, stretch.foreign)
            for start, stretch in zip(starts, pickler.stretches, strict=True)
        )
        pickle_start = end
        table_start = pickle_start + sum(map(len, pickler.pieces))
        size = table_start + len(table)
        require_fit(size, limit, what)

        with naming_limits(what):
            space = self._find_space(size, holder)
        try:
            if size > space.resident:
                space.resident = size
                space.mapping.prefault(size)
            memory = memoryview(space.mapping)
            for start, stretch in zip(starts, pickler.stretches, strict=True):
                stretch.write(memory[start : start + stretch.size])
            for piece in (*pickler.pieces, table):
                view = memoryview(piece)  # So that no other thread resizes it during the copy.
                if end + len(view) > size:
                    raise RuntimeError(f"{what} changed size while being sent.")
                copy_bytes(CPU, space.mapping.ptr + end, CPU, address_of(view), len(view))
                end += len(view)
        except BaseException:
            self._released.append(space.offset)
            raise
        return Block(self._arena, space.offset, pickle_start, table_start, size)

    # Ctrl-C can land after any call, so a space moves from one list to another with none in between.

    def _find_space(self, size: int, holder: object) -> _Space:
        capacity = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        reference = None if holder is None else weakref.ref(holder)
        with self._lock:
            self._collect(KEPT_SECONDS)
            idle = self._idle
            at = next((at for at in reversed(range(len(idle))) if idle[at].capacity == capacity), None)
            if at is not None:
                space = idle[at]
                del idle[at]
            else:
                self.file = self.file or File(
                    memfd.create("oakum-results" if self._replies else "oakum-arguments")
                )
                if not (offsets := self._erased[capacity]):
                    start, end = self._end, self._end + capacity
                    os.ftruncate(self.file.fd, end)
                    self._end = end
                    offsets.append(start)
                space = _Space(self.file, offsets[-1], capacity)
                del offsets[-1]
            space.holder = reference
            self._lent[space.offset] = space
            self.lent_bytes += capacity
            return space

    def _collect(self, seconds: float) -> None:
        now, idle, lent = time.monotonic(), self._idle, self._lent
        while self._released:
            if (offset := self._released[0]) in lent:
                space = lent[offset]
                del lent[offset]
                self.lent_bytes -= space.capacity
                space.used_at = now
                idle += [space]
            del self._released[0]
        excess = sum(space.resident for space in idle) - IDLE_BYTES
        while idle and (excess > 0 or idle[0].used_at + seconds <= now):
            space = idle[0]
            excess -= space.resident
            space.mapping.erase()
            del idle[0]
            self._erased[space.capacity].append(space.offset)
